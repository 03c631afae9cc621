// Command writer is the Kubernetes suite's workload. It appends numbered records to a file or a block device, and
// reports each one in a journal outside the volume once fsync has acknowledged it.
//
// A journal line is "EVENT NUMBER NODE UNIX_MILLISECONDS". The events are "found" (the intact records at start),
// "ack" and "error". The writer keeps trying after an error, as the worst kind of application would.
//
// With "lock" as its last argument it reports "waiting", and starts only once it has the file's lock.
package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"syscall"
	"time"
)

const (
	recordSize = 4096
	interval   = 200 * time.Millisecond
)

func main() {
	lock := len(os.Args) == 5 && os.Args[4] == "lock"
	if len(os.Args) != 4 && !lock {
		log.Fatal("usage: writer TARGET JOURNAL NODE [lock]")
	}
	log.Fatal(run(os.Args[1], os.Args[2], os.Args[3], lock))
}

func run(targetPath, journalPath, node string, lock bool) error {
	target, err := os.OpenFile(targetPath, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	journal, err := os.OpenFile(journalPath, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	report := func(event string, number int64) {
		if _, err := fmt.Fprintln(journal, event, number, node, time.Now().UnixMilli()); err != nil {
			log.Fatal(err)
		}
	}

	if lock {
		report("waiting", 0)
		if err := takeLock(target); err != nil {
			return err
		}
	}

	last, err := countRecords(target)
	if err != nil {
		return err
	}
	report("found", last)
	for ; ; time.Sleep(interval) {
		if err := writeRecord(target, last+1); err != nil {
			log.Print(err)
			report("error", last+1)
			continue
		}
		last++
		report("ack", last)
	}
}

func takeLock(target *os.File) error {
	for {
		if err := syscall.Flock(int(target.Fd()), syscall.LOCK_EX); !errors.Is(err, syscall.EINTR) {
			return err
		}
	}
}

func record(number int64) []byte {
	return bytes.Repeat(fmt.Appendf(nil, "%015d\n", number), recordSize/16)
}

func writeRecord(target *os.File, number int64) error {
	if _, err := target.WriteAt(record(number), (number-1)*recordSize); err != nil {
		return err
	}
	// Not fsync: the kernel's CephFS client loses the error of a write there, as docs/shared-filesystems.md says.
	return syscall.Fdatasync(int(target.Fd()))
}

func countRecords(target io.Reader) (int64, error) {
	buffer := make([]byte, recordSize)
	for count := int64(0); ; count++ {
		_, err := io.ReadFull(target, buffer)
		if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) {
			return 0, err
		}
		if err != nil || !bytes.Equal(buffer, record(count+1)) {
			return count, nil
		}
	}
}
