// Package supervise runs a command for no longer than a lease lasts, whatever happens to the process that holds the
// lease. It knows nothing of etcd, and runs jobs on Linux and macOS only.
//
// A run is three process groups, each the parent of the next:
//
//	wrapper  holds the lease
//	guard    the same program again, which calls [ServeIfGuard] first
//	job
//
// The wrapper cannot be trusted to stop the job: it can be killed or suspended, alone or with its group. So the
// guard keeps the job alive only for as long as the wrapper keeps sending later deadlines, and stops it when their
// socket closes. Because it is the guard that forks the job, there is no instant at which a job has no guard.
package supervise

import (
	"context"
	"os"
	"syscall"
	"time"
)

// The shell's exit codes for a job that could not start.
const (
	exitCannotRun = 126
	exitNotFound  = 127
)

// Job is a command to run.
type Job struct {
	Command   []string
	Env       map[string]string // added to the wrapper's own
	KillAfter time.Duration     // from TERM to KILL
}

// Lease is the right to run. Its Context ends, and Err is set, when the right does.
type Lease interface {
	ValidUntil() time.Time // brought forward by the time that the machine has slept
	Err() error
	Context() context.Context
}

// Result is how a job ended.
type Result struct {
	Started   bool
	Expired   bool   // the guard stopped the job because the deadline drew near
	Leftovers bool   // the command exited unasked, and what it left behind was stopped
	Code      int    // for [Exit]
	Problem   string // why the job could not start
}

// KilledBy is the code for an end by a signal. It is negative until [Exit], so that a job's own "exit 130" is not
// taken for Ctrl-C.
func KilledBy(sig syscall.Signal) int { return -int(sig) }

// Exit ends the program with a code, as a shell would report it.
func Exit(code int) {
	if code == KilledBy(syscall.SIGINT) {
		dieOfInterrupt()
	}
	if code < 0 {
		code = 128 - code
	}
	os.Exit(code)
}
