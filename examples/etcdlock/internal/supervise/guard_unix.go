//go:build linux || darwin

package supervise

import (
	"encoding/gob"
	"os"
	"runtime"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// guardName is the guard's whole command line, but for a number. It must not match "pkill -f etcdlock".
const guardName = "lock-guard"

// order is a message to the guard.
type order struct {
	Start    *Job
	Deadline time.Duration // on sharedClock, not from now: an order may be read long after it was made
	Signal   syscall.Signal
	Stop     bool
}

// report is a message from the guard: an empty one when it is ready, the Group once there is one, and then the rest.
type report struct {
	Group  int
	Done   bool
	Result Result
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

// ServeIfGuard does not return in a guard.
func ServeIfGuard() {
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
			tell(report{Done: true, Result: j.result})
			return
		}
		if !started && j.group != 0 {
			tell(report{Group: j.group})
		}
	}
}
