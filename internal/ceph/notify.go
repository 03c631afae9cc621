package ceph

import (
	"sync"
	"syscall"
	"time"
)

const watchCheckInterval = 5 * time.Second

// Ask sends a message to the listeners on an object, and returns the answers that came in time.
func (p *Pool) Ask(object string, message []byte, timeout time.Duration) (answers [][]byte, err error) {
	err = p.call("notify the watchers of "+object, func() error {
		acks, timeouts, err := p.io.NotifyWithTimeout(object, message, timeout)
		for _, ack := range acks {
			answers = append(answers, ack.Response)
		}
		if len(timeouts) > 0 {
			return ignore(err, syscall.ETIMEDOUT)
		}
		return ignore(err, syscall.ENOENT)
	})
	return answers, err
}

// Listen answers the messages on an object, side by side. It returns when the session ends, or
// when the watch or the connection must be made anew.
func (p *Pool) Listen(object string, answer func(message []byte) []byte) error {
	if err := p.Table(object).Create(); err != nil {
		return err
	}
	return p.call("watch "+p.Name+"/"+object, func() error {
		watch, err := p.io.Watch(object)
		if err != nil {
			return err
		}
		var answering sync.WaitGroup
		defer func() {
			answering.Wait()
			_ = watch.Delete() // it lapses by itself otherwise
			_ = p.rados.WatcherFlush()
		}()
		for check := time.Tick(watchCheckInterval); ; {
			select {
			case event := <-watch.Events():
				answering.Go(func() { _ = event.Ack(answer(event.Data)) }) // the asker times out otherwise
			case err := <-watch.Errors():
				return err
			case <-check:
				if _, err := watch.Check(); err != nil || p.session.client.isRetired(p.sharedConn) {
					return err
				}
			case <-p.session.ctx.Done():
				return nil
			}
		}
	})
}
