//go:build linux || darwin

package supervise

import (
	"context"
	"encoding/gob"
	"errors"
	"os"
	"os/exec"
	"strconv"
	"syscall"
	"time"
)

// forwardedSignals are passed on to the job's process group. A job may take any of the endingSignals as an order to end.
var (
	endingSignals    = append([]os.Signal{syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGALRM}, shutdownSignals...)
	forwardedSignals = append([]os.Signal{syscall.SIGWINCH}, endingSignals...)
)

// Guard is the wrapper's handle on the guard. It runs one job.
type Guard struct {
	shutdown context.Context
	signals  chan os.Signal
	cmd      *exec.Cmd
	socket   *os.File
	orders   *gob.Encoder
	reports  <-chan report
	heir     bool // if the guard dies, the wrapper's descendants in other groups are all the job's
}

// Start starts a guard, which waits for its job. No job starts once shutdown, from [ShutdownContext], has ended.
func Start(shutdown context.Context) (*Guard, error) {
	g := &Guard{shutdown: shutdown, signals: make(chan os.Signal, 32)}
	notify(g.signals, shutdownSignals...)
	if g.heir = len(survivors(syscall.Getpgrp(), true).strays) == 0; g.heir { // An exec can hand children down.
		adoptOrphans()
	}
	path, err := ownExecutable()
	if err != nil {
		return nil, err
	}
	ends, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	if err != nil {
		return nil, err
	}
	// The guard inherits its end under the number that it has here. ExtraFiles would put it at 3, on top of a
	// descriptor that the caller may have opened for the job.
	syscall.CloseOnExec(ends[0])
	_ = syscall.SetNonblock(ends[0], true) // so that Close ends a Read
	g.socket = os.NewFile(uintptr(ends[0]), "guard")
	g.cmd = &exec.Cmd{
		Path: path, Args: []string{guardName, strconv.Itoa(ends[1])},
		Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr,
		SysProcAttr: &syscall.SysProcAttr{Setpgid: true},
	}
	if err := errors.Join(g.cmd.Start(), syscall.Close(ends[1])); err != nil {
		return nil, err
	}
	g.orders, g.reports = gob.NewEncoder(g.socket), receive[report](g.socket)
	if _, ready := <-g.reports; !ready {
		return nil, errors.Join(errors.New("it died"), g.cmd.Wait())
	}
	return g, nil
}

// Run has the guard run the job, forwards signals to it, and returns when all of it is gone. The lease's deadline is
// read again whenever renewed is ready. After an error, nobody has seen the job die.
func (g *Guard) Run(job Job, lease Lease, renewed <-chan struct{}) (Result, error) {
	notify(g.signals, forwardedSignals...)
	notify(g.signals, syscall.SIGTSTP, syscall.SIGCONT)
	if sig, ok := errors.AsType[Shutdown](context.Cause(g.shutdown)); ok {
		return Result{Code: KilledBy(sig.Signal)}, nil
	}
	g.send(order{Deadline: deadline(lease), Start: &job})

	group, ended := 0, lease.Context().Done()
	for {
		select {
		case <-renewed:
			g.send(order{Deadline: deadline(lease)})
		case <-ended:
			ended = nil
			g.send(order{Stop: true})
		case sig := <-g.signals:
			g.send(order{Signal: sig.(syscall.Signal)})
			if sig == syscall.SIGTSTP {
				suspend()
				g.send(order{Signal: syscall.SIGCONT})
			}
		case r, ok := <-g.reports:
			if !ok {
				g.killOrphans(group)
				return Result{}, errors.New("the job's guard died, so the job was killed")
			}
			if r.Done {
				return r.Result, nil
			}
			group = r.Group
		}
	}
}

// killOrphans kills the job of a guard that has died.
func (g *Guard) killOrphans(group int) {
	if group != 0 {
		kill(-group, syscall.SIGKILL)
	}
	for ; g.heir; time.Sleep(10 * time.Millisecond) {
		orphans := survivors(syscall.Getpgrp(), true).strays
		if len(orphans) == 0 {
			return
		}
		for _, pid := range orphans {
			kill(pid, syscall.SIGKILL)
		}
	}
}

// Linger waits after Run until the given time, a shutdown or the lease's end. Ctrl-Z still works meanwhile.
func (g *Guard) Linger(lease Lease, until time.Time) {
	for over := time.After(time.Until(until)); ; {
		select {
		case sig := <-g.signals:
			if sig == syscall.SIGTSTP {
				suspend()
			}
			continue
		case <-g.shutdown.Done():
		case <-over:
		case <-lease.Context().Done():
		}
		return
	}
}

// Close ends a guard that has no job, or has one no more.
func (g *Guard) Close() {
	_ = g.cmd.Process.Kill()
	_ = g.cmd.Wait()
	g.socket.Close()
}

// send also wakes a guard that someone has stopped. It ignores errors: a dead guard shows as the end of its reports.
func (g *Guard) send(o order) {
	_ = g.cmd.Process.Signal(syscall.SIGCONT)
	_ = g.orders.Encode(o)
}

// deadline is the lease's ValidUntil on the clock that the guard shares, or zero once the lease has ended. Whatever
// pause falls between these lines makes it earlier, and never later.
func deadline(lease Lease) time.Duration {
	now, until := sharedClock(), lease.ValidUntil()
	if lease.Err() != nil {
		return 0
	}
	return now + time.Until(until)
}
