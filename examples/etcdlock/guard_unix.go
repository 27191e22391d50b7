//go:build linux || darwin

package main

import (
	"encoding/gob"
	"errors"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A run is three process groups, each the parent of the next:
//
//	wrapper  holds the lock
//	guard    this program again, with no connection to etcd
//	job
//
// The wrapper cannot be trusted to stop the job: it can be killed or suspended, alone or with its group. So the
// guard keeps the job alive only for as long as the wrapper keeps sending later deadlines, and stops it when their
// socket closes. Because it is the guard that forks the job, there is no instant at which a job has no guard.

// guardName is the guard's whole command line, but for a number. It must not match "pkill -f etcdlock".
const guardName = "lock-guard"

// order is a message to the guard.
type order struct {
	Start    *jobSpec
	Deadline time.Duration // on sharedClock, not from now: an order may be read long after it was made
	Signal   syscall.Signal
	Stop     bool
}

// report is a message from the guard: an empty one when it is ready, the Group once there is one, and then the rest.
type report struct {
	Group   int
	Done    bool
	Started bool
	Expired bool // the guard stopped the job because the deadline drew near
	Code    int
	Problem string // why the job could not start
}

func sharedClock() time.Duration {
	var now unix.Timespec
	if err := unix.ClockGettime(clockThroughSleep, &now); err != nil {
		panic(err)
	}
	return time.Duration(now.Nano())
}

// receive decodes messages, and closes its channel when the other process has gone.
func receive[T order | report](socket *os.File) <-chan T {
	messages := make(chan T, 8)
	go func() {
		defer close(messages)
		for decoder := gob.NewDecoder(socket); ; {
			var message T
			if decoder.Decode(&message) != nil {
				return
			}
			messages <- message
		}
	}()
	return messages
}

// guard is the wrapper's handle on the guard.
type guard struct {
	cmd     *exec.Cmd
	socket  *os.File
	orders  *gob.Encoder
	reports <-chan report
}

func startGuard() (*guard, error) {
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
	g := &guard{socket: os.NewFile(uintptr(ends[0]), "guard"), cmd: &exec.Cmd{
		Path: path, Args: []string{guardName, strconv.Itoa(ends[1])},
		Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr,
		SysProcAttr: &syscall.SysProcAttr{Setpgid: true},
	}}
	if err := errors.Join(g.cmd.Start(), syscall.Close(ends[1])); err != nil {
		return nil, err
	}
	g.orders, g.reports = gob.NewEncoder(g.socket), receive[report](g.socket)
	if _, ready := <-g.reports; !ready {
		return nil, errors.Join(errors.New("it died"), g.cmd.Wait())
	}
	return g, nil
}

// send also wakes a guard that someone has stopped. It ignores errors: a dead guard shows as the end of its reports.
func (g *guard) send(o order) {
	_ = g.cmd.Process.Signal(syscall.SIGCONT)
	_ = g.orders.Encode(o)
}

// close is for a guard that has no job, or has one no more.
func (g *guard) close() {
	_ = g.cmd.Process.Kill()
	_ = g.cmd.Wait()
	g.socket.Close()
}

// serveIfGuard does not return in a guard.
func serveIfGuard() {
	if len(os.Args) != 2 || os.Args[0] != guardName {
		return
	}
	fd, err := strconv.Atoi(os.Args[1])
	if err != nil {
		return
	}
	syscall.CloseOnExec(fd)
	runtime.LockOSThread() // Linux ties the job's life to the thread that forks it
	// A signal that is sent to everything, as at a shutdown, must not end the guard. These are caught and dropped,
	// since the job would inherit their being ignored.
	notify(make(chan os.Signal, 1), forwardedSignals...)
	serve(os.NewFile(uintptr(fd), "wrapper"))
	os.Exit(0)
}

func serve(socket *os.File) {
	children := make(chan os.Signal, 1)
	notify(children, syscall.SIGCHLD)
	j := newJob()
	orders, reports := receive[order](socket), gob.NewEncoder(socket)
	tell := func(r report) { _ = reports.Encode(r) } // a dead wrapper shows as the end of its orders
	tell(report{})

	for {
		var wake <-chan time.Time
		if j.group != 0 {
			wake = time.After(j.untilNextStep())
		}
		o, open := order{}, true
		select {
		case o, open = <-orders:
		case <-children:
		case <-wake:
		}
		if !open {
			orders, o.Stop = nil, true
		}
		started := j.group != 0
		if j.step(o) {
			j.result.Done = true
			tell(j.result)
			return
		}
		if !started && j.group != 0 {
			tell(report{Group: j.group})
		}
	}
}
