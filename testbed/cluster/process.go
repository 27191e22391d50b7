package cluster

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"time"
)

// A Process is a child that can be frozen, and that dies with this process however this process ends.
type Process struct {
	cmd  *exec.Cmd
	done chan struct{}
	err  error
}

// StartProcess starts cmd and waits for it in the background, so cmd must not use StdoutPipe or StderrPipe.
func StartProcess(cmd *exec.Cmd) (*Process, error) { return startProcess(cmd, nil) }

// startProcess calls prepare, if there is one, on the thread that then starts cmd.
func startProcess(cmd *exec.Cmd, prepare func() error) (*Process, error) {
	p := &Process{cmd: cmd, done: make(chan struct{})}
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	started := make(chan error)
	go func() {
		// Linux sends Pdeathsig when the parent thread ends, so this thread is kept from other goroutines.
		runtime.LockOSThread()
		defer close(p.done)
		var err error
		if prepare == nil {
			defer runtime.UnlockOSThread()
		} else {
			err = prepare() // the thread stays locked, so that it ends here with whatever was done to it
		}
		if err == nil {
			err = cmd.Start()
		}
		started <- err
		if err == nil {
			p.err = cmd.Wait()
		}
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	return p, nil
}

// Done is closed when the process has ended.
func (p *Process) Done() <-chan struct{} { return p.done }

// Err returns what exec.Cmd.Wait did, or nil while the process runs.
func (p *Process) Err() error {
	select {
	case <-p.done:
		return p.err
	default:
		return nil
	}
}

// Freeze stops the process with SIGSTOP. The kernel still accepts connections and data for it.
func (p *Process) Freeze() error { return p.cmd.Process.Signal(syscall.SIGSTOP) }

// Resume undoes Freeze.
func (p *Process) Resume() error { return p.cmd.Process.Signal(syscall.SIGCONT) }

// Kill ends the process with SIGKILL, frozen or not, and waits for it. It may be called again.
func (p *Process) Kill() error { return p.end(syscall.SIGKILL) }

// Stop asks the process to end with SIGTERM, and waits for it.
func (p *Process) Stop() error { return p.end(syscall.SIGTERM) }

func (p *Process) end(signal os.Signal) error {
	if err := p.cmd.Process.Signal(signal); err != nil && !errors.Is(err, os.ErrProcessDone) {
		return err
	}
	select {
	case <-p.done:
		return nil
	case <-time.After(patience):
		return fmt.Errorf("process %d still runs %v after being %v", p.cmd.Process.Pid, patience, signal)
	}
}
