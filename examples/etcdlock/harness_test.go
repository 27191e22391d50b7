//go:build linux || darwin

package main

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/etcdtest"
)

var oneLine = regexp.MustCompile(`\Aetcdlock: [^\n]+\n\z`)

var names atomic.Int64

func unique(stem string) string { return fmt.Sprintf("%s-%d", stem, names.Add(1)) }

// invocation is a running etcdlock.
type invocation struct {
	t      *testing.T
	cmd    *exec.Cmd
	stdout *os.File
	lines  *bufio.Reader
	errors string // the file that is its stderr
	exited chan struct{}
	pulse  *os.File // its other end is descriptor 3 of the wrapper, the guard and every process of the job
}

func start(t *testing.T, endpoints []string, args ...string) *invocation {
	t.Helper()
	return startCommand(t, environment(endpoints), binary, args...)
}

func startCommand(t *testing.T, env []string, path string, args ...string) *invocation {
	t.Helper()
	stdout, stdoutEnd, err := os.Pipe()
	check(t, err)
	defer stdoutEnd.Close()
	pulse, pulseEnd, err := os.Pipe()
	check(t, err)
	defer pulseEnd.Close()
	// With a pipe, the wrapper's exit could be seen only after the job's, or after a timeout that may cut the text short.
	stderr, err := os.Create(filepath.Join(t.TempDir(), "stderr"))
	check(t, err)
	defer stderr.Close()

	p := &invocation{t: t, cmd: exec.Command(path, args...), stdout: stdout, lines: bufio.NewReader(stdout),
		errors: stderr.Name(), exited: make(chan struct{}), pulse: pulse}
	p.cmd.Env, p.cmd.Stdout, p.cmd.Stderr, p.cmd.ExtraFiles = env, stdoutEnd, stderr, []*os.File{pulseEnd}
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true} // away from the developer's terminal
	check(t, p.cmd.Start())
	go func() {
		defer close(p.exited)
		_ = p.cmd.Wait()
	}()
	t.Cleanup(func() {
		_ = p.cmd.Process.Kill()
		<-p.exited
		stdout.Close()
		pulse.Close()
	})
	return p
}

func (p *invocation) signal(sig syscall.Signal) {
	p.t.Helper()
	check(p.t, p.cmd.Process.Signal(sig))
}

func (p *invocation) line() string {
	p.t.Helper()
	check(p.t, p.stdout.SetReadDeadline(time.Now().Add(patient)))
	line, err := p.lines.ReadString('\n')
	if err != nil {
		p.t.Fatalf("no line from the job: %v; exit %d with %q", err, p.wait(), p.stderr())
	}
	return strings.TrimSuffix(line, "\n")
}

func (p *invocation) wantLine(want string) {
	p.t.Helper()
	if got := p.line(); got != want {
		p.t.Fatalf("the job printed %q; want %q", got, want)
	}
}

func (p *invocation) pid() int {
	p.t.Helper()
	pid, err := strconv.Atoi(p.line())
	check(p.t, err)
	return pid
}

func (p *invocation) wait() int {
	p.t.Helper()
	select {
	case <-p.exited:
	case <-time.After(patient):
		p.t.Fatal("etcdlock did not exit")
	}
	return p.cmd.ProcessState.ExitCode()
}

func (p *invocation) stderr() string {
	p.t.Helper()
	text, err := os.ReadFile(p.errors)
	check(p.t, err)
	return string(text)
}

// wantExit wants one line on stderr that matches the pattern, or no line if the pattern is empty.
func (p *invocation) wantExit(code int, pattern string) {
	p.t.Helper()
	got, stderr := p.wait(), p.stderr()
	if got != code || pattern == "" && stderr != "" ||
		pattern != "" && (!oneLine.MatchString(stderr) || !regexp.MustCompile(pattern).MatchString(stderr)) {
		p.t.Fatalf("exit %d with %q; want %d with %q", got, stderr, code, pattern)
	}
}

// kill signals a process, or a group if target is negative. One that is gone already is no failure.
func kill(target int, sig syscall.Signal) { _ = syscall.Kill(target, sig) }

// running reports whether the process exists and is no zombie. Signal 0 could not tell those apart.
func running(pid int) bool {
	state := processState(pid)
	return state != "" && state[0] != 'Z' && state[0] != 'X' // X: it is being reaped
}

func stopped(pid int) bool { return strings.HasPrefix(processState(pid), "T") }

func processState(pid int) string {
	if stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid)); err == nil {
		return string(stat[bytes.LastIndexByte(stat, ')')+2:])
	}
	state, _ := exec.Command("ps", "-o", "stat=", "-p", strconv.Itoa(pid)).Output()
	return strings.TrimSpace(string(state))
}

// allGone reports, without waiting, whether every process of the run has ended.
func (p *invocation) allGone() bool {
	n, err := unix.Poll([]unix.PollFd{{Fd: int32(p.pulse.Fd()), Events: unix.POLLIN}}, 0)
	return err == nil && n == 1
}

// answerSlowly heals a link once a release that is stuck in it has been sent several times. A release that finds no
// record reports a loss only if its other copies are answered within as long again as the first took. That is now over a
// second, and they need a moment. Under Link.Delay the last of them may have only 300 ms to spare.
func answerSlowly(link *etcdtest.Link) {
	time.Sleep(1200 * time.Millisecond)
	link.Heal()
}

func newClient(t *testing.T) *etcdlock.Client {
	client, err := etcdlock.New(cluster.Client(), etcdlock.Config{Holder: "rival"})
	check(t, err)
	t.Cleanup(func() { client.Close() })
	return client
}

// rival waits for the lock, and wants none of the given processes to be running once it has it.
func rival(t *testing.T, name string, pids ...int) *etcdlock.Lock {
	t.Helper()
	lock, err := newClient(t).Acquire(patiently(t), name)
	check(t, err)
	for _, pid := range pids {
		if running(pid) {
			t.Errorf("process %d runs beside the next holder", pid)
		}
	}
	return lock
}

func isHeld(t *testing.T, name string) bool {
	t.Helper()
	_, err := newClient(t).Inspect(patiently(t), name)
	if !errors.Is(err, etcdlock.ErrNotHeld) {
		check(t, err)
	}
	return err == nil
}
