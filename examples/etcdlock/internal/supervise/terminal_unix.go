//go:build linux || darwin

package supervise

import (
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/term"
)

// terminal makes the job's process group and the wrapper's behave as one job of the user's shell. Only one group can
// be in the foreground, and the shell knows only the wrapper's.
//
// The job gets the terminal from the start when stdin and stdout are both on it. In a pipeline that would take it
// from a pager, so there the job gets it only when it is stopped for using it. Until then the keyboard's signals go
// to the wrapper, which forwards them.
type terminal struct {
	fd      int         // -1 without a controlling terminal, which makes every ioctl fail
	wrapper int         // the wrapper's process group
	target  int         // the same for kill(2), or the wrapper alone if that would be -1, which means everybody
	wanted  bool        // the job is to have the terminal whenever the wrapper would
	modes   *term.State // as they were when the job first got it

	forwarded syscall.Signal // the last shutdown signal that came from the wrapper
}

func openTerminal() *terminal {
	fd, err := unix.Open("/dev/tty", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return &terminal{fd: -1}
	}
	wrapper, _ := unix.Getpgid(os.Getppid())
	t := &terminal{fd: fd, wrapper: wrapper, target: -wrapper, wanted: term.IsTerminal(0) && term.IsTerminal(1)}
	if wrapper <= 1 { // as in a container
		t.target = os.Getppid()
	}
	return t
}

// foreground returns the group that has the terminal, or -1.
func (t *terminal) foreground() int {
	group, err := unix.IoctlGetInt(t.fd, unix.TIOCGPGRP)
	if err != nil || int32(group) <= 0 {
		return -1
	}
	return int(int32(group))
}

// give must not run before the job is forked, which would inherit the ignored signal.
func (t *terminal) give(group int) {
	signal.Ignore(syscall.SIGTTOU) // the guard is in the background
	_ = unix.IoctlSetPointerInt(t.fd, unix.TIOCSPGRP, group)
}

// due reports whether the job should get the terminal now.
func (t *terminal) due() bool {
	if !t.wanted || t.foreground() != t.wrapper {
		return false
	}
	if t.modes == nil {
		t.modes, _ = term.GetState(t.fd)
	}
	return true
}

// offer has the job take the terminal between fork and exec, before it can try to read.
func (t *terminal) offer(attr *syscall.SysProcAttr) {
	if t.due() {
		attr.Foreground, attr.Ctty = true, t.fd
	}
}

// resume is for when the wrapper has been continued, by fg or by bg.
func (t *terminal) resume(job int) {
	if t.due() {
		t.give(job)
	}
}

// stopped deals with a job that a signal has stopped, and reports whether it can go on.
func (t *terminal) stopped(job int, sig syscall.Signal) bool {
	foreground := t.foreground()
	switch {
	case foreground == -1: // nobody is at a terminal: the job keeps its lock until it is continued
	case foreground == job: // Ctrl-Z
		t.give(t.wrapper)
		kill(t.target, syscall.SIGTSTP)
	case sig == syscall.SIGTTIN || sig == syscall.SIGTTOU:
		t.wanted = true
		t.resume(job)
		if t.foreground() == job {
			return true
		}
		kill(t.target, sig) // in the background: the shell will say so
	}
	return false
}

// finish takes the terminal from a job that is gone, unless the shell already has.
func (t *terminal) finish(code int) {
	if foreground := t.foreground(); t.modes == nil || foreground == -1 || !groupIsEmpty(foreground) {
		return
	}
	t.give(t.wrapper)
	if code < 0 {
		_ = term.Restore(t.fd, t.modes) // a killed editor leaves it raw
	}
	// A script that called the wrapper missed the Ctrl-C, and would go on to its next line.
	if code == KilledBy(syscall.SIGINT) && t.forwarded != syscall.SIGINT {
		kill(t.target, syscall.SIGINT)
	}
}

// suspend stops the wrapper until it is continued. Go cannot give TSTP its default action back, and STOP would stop
// even a process that has no shell to continue it, which TTIN does not. The sleep lets the signal take hold.
func suspend() {
	kill(os.Getpid(), syscall.SIGTTIN)
	time.Sleep(100 * time.Millisecond)
}

// dieOfInterrupt ends a wrapper in the foreground of a shell by SIGINT itself. The shell shows 130 either way, but
// takes an exit to mean that Ctrl-C was dealt with, and carries on with its loop.
func dieOfInterrupt() {
	session, _ := unix.Getsid(0)
	signal.Reset(syscall.SIGINT)
	if session != os.Getpid() && openTerminal().foreground() == syscall.Getpgrp() && !signal.Ignored(syscall.SIGINT) {
		kill(os.Getpid(), syscall.SIGINT)
		time.Sleep(time.Second)
	}
}
