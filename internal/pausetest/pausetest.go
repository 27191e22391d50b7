//go:build unix

// Package pausetest runs a lock holder as a real process, which a test can stop with SIGSTOP.
package pausetest

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
)

const argumentsVariable = "ETCDLOCK_TEST_PAUSED_HOLDER"

// Main runs holder, prints its result and exits, if [Start] started this process. Call it from an init function.
func Main(holder func(args []string) string) {
	if args, ok := os.LookupEnv(argumentsVariable); ok {
		fmt.Print(holder(strings.Split(args, "\n")))
		os.Exit(0)
	}
}

// AwaitResume blocks the holder until the test has called [Holder.Resume].
func AwaitResume() { _, _ = io.Copy(io.Discard, os.Stdin) }

// A Holder is a process of the test binary. It is killed when the test ends.
type Holder struct {
	t      *testing.T
	cmd    *exec.Cmd
	stdin  io.Closer
	output bytes.Buffer
}

// Start runs the function that the test binary gave to [Main].
func Start(t *testing.T, args ...string) *Holder {
	self, err := os.Executable()
	h := &Holder{t: t, cmd: exec.CommandContext(t.Context(), self)}
	h.must(err)
	h.cmd.Env = append(os.Environ(), argumentsVariable+"="+strings.Join(args, "\n"), "GORACE=atexit_sleep_ms=0")
	h.cmd.Stdout, h.cmd.Stderr = &h.output, &h.output
	h.stdin, err = h.cmd.StdinPipe()
	h.must(err)
	h.must(h.cmd.Start())
	t.Cleanup(func() { _ = h.cmd.Wait() })
	return h
}

// Stop sends SIGSTOP, and waits until the process has stopped.
func (h *Holder) Stop() {
	h.must(h.cmd.Process.Signal(syscall.SIGSTOP))
	var status syscall.WaitStatus
	_, err := syscall.Wait4(h.cmd.Process.Pid, &status, syscall.WUNTRACED, nil)
	h.must(err)
	if status.Exited() {
		h.t.Fatal("the holder exited before it could be stopped")
	}
}

// Resume lets the process run to its end, and returns its result.
func (h *Holder) Resume() string {
	h.must(h.cmd.Process.Signal(syscall.SIGCONT))
	h.must(h.stdin.Close())
	if err := h.cmd.Wait(); err != nil {
		h.t.Fatalf("the holder failed: %v: %s", err, &h.output)
	}
	return h.output.String()
}

func (h *Holder) must(err error) {
	h.t.Helper()
	if err != nil {
		h.t.Fatal(err)
	}
}
