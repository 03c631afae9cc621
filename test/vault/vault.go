// Package vault runs a real Vault for a test, in its development mode.
package vault

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"
)

// RootToken can do anything.
const RootToken = "root-token-of-the-test"

// Server is a running Vault. It has a transit engine with the key "volumes", and a policy of that name for using it.
type Server struct {
	// URL is where it listens.
	URL string
	// Process is the server's.
	Process *os.Process

	t         testing.TB
	command   Command
	unsealKey string
}

// Command returns a command that runs in the network which the server is to be in.
type Command func(ctx context.Context, argv ...string) *exec.Cmd

const policy = `path "transit/encrypt/volumes*" { capabilities = ["update"] }
path "transit/decrypt/volumes*" { capabilities = ["update"] }`

// Start starts the program in $PALISADE_TEST_VAULT on port 8200 of a host, until the test ends.
func Start(t testing.TB, command Command, host string) *Server {
	t.Helper()
	if os.Getenv("PALISADE_TEST_VAULT") == "" {
		t.Fatal(`PALISADE_TEST_VAULT is not set: use the suite's make target, which installs Vault`)
	}
	s := &Server{URL: "http://" + host + ":8200", t: t, command: command}
	logPath := filepath.Join(t.TempDir(), "vault.log")
	log, err := os.Create(logPath)
	s.must(err)
	defer log.Close()
	server := s.vault(context.Background(), "server", "-dev", "-dev-no-store-token", "-dev-root-token-id="+RootToken,
		"-dev-listen-address="+host+":8200")
	server.Stdout, server.Stderr = log, log
	server.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	s.must(server.Start())
	s.Process = server.Process
	t.Cleanup(func() { _, _ = server.Process.Kill(), server.Wait() })

	for deadline := time.Now().Add(2 * time.Minute); s.unsealKey == ""; time.Sleep(100 * time.Millisecond) {
		text, err := os.ReadFile(logPath)
		if found := regexp.MustCompile(`Unseal Key: (\S+)\s`).FindSubmatch(text); found != nil {
			s.unsealKey = string(found[1])
		} else if err != nil || time.Now().After(deadline) {
			s.must(errors.Join(fmt.Errorf("the Vault did not start: %s", text), err))
		}
	}
	s.Run("secrets", "enable", "transit")
	s.Run("write", "-f", "transit/keys/volumes")
	s.Run("write", "sys/policies/acl/volumes", "policy="+policy)
	return s
}

func (s *Server) vault(ctx context.Context, arguments ...string) *exec.Cmd {
	program := []string{"env", "VAULT_ADDR=" + s.URL, "VAULT_TOKEN=" + RootToken, os.Getenv("PALISADE_TEST_VAULT")}
	return s.command(ctx, append(program, arguments...)...)
}

func (s *Server) must(err error) {
	if s.t.Helper(); err != nil {
		s.t.Fatal(err)
	}
}

// Run runs a command of the program vault as the root, and returns its output.
func (s *Server) Run(arguments ...string) string {
	s.t.Helper()
	cmd := s.vault(s.t.Context(), arguments...)
	cmd.Stderr = s.t.Output()
	output, err := cmd.Output()
	s.must(err)
	return strings.TrimSpace(string(output))
}

// NewToken returns a token that has only the policy "volumes".
func (s *Server) NewToken() string {
	return s.Run("token", "create", "-policy=volumes", "-field=token")
}

// Unseal undoes "vault operator seal".
func (s *Server) Unseal() { s.Run("operator", "unseal", s.unsealKey) }
