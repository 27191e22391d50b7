package etcdlock

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/store"
)

// Match these with [errors.Is]. A call's error wraps one of these, and adds the lock's name and the cause.
var (
	// ErrHeld means that another acquisition has the lock. The error is a [*HeldError].
	ErrHeld = errors.New("lock is held")
	// ErrLost means that a grant is over, or can no longer be trusted: stop the work that it covered.
	ErrLost = errors.New("lock was lost")
	// ErrNotHeld is the error of [Client.Inspect] when the lock is free.
	ErrNotHeld = errors.New("lock is not held")
	// ErrStale means that a resource refused a token, because it has seen the token of a later grant. See [StaleError].
	ErrStale = errors.New("stale fencing token")
	// ErrUnavailable means that etcd gave no answer. It says nothing about who holds the lock.
	ErrUnavailable = hedge.ErrUnavailable
	// ErrInvalid means that an argument or a [Config] broke a limit. Nothing was sent to etcd, except that a call may read
	// before it meets the limit on different TTLs: see [WithTTL].
	ErrInvalid = errors.New("invalid argument")
	// ErrRewound means that etcd's revision went backwards, as after a restore, so it would issue tokens that it has issued before.
	ErrRewound = store.ErrRewound
	// ErrWrongCluster means that the endpoints lead to another cluster than [Config.ClusterID], or that the Client cannot
	// tell which endpoints belong to the right cluster.
	ErrWrongCluster = store.ErrWrongCluster
	// ErrReleased is the cause of a lock's context after [Lock.Release].
	ErrReleased = errors.New("lock was released")
	// ErrDetached is the cause of a lock's context after [Lock.Detach].
	ErrDetached = errors.New("lock was detached")
	// ErrClosed is the cause of a lock's context, and the result of new calls, after [Client.Close].
	ErrClosed = hedge.ErrClosed
)

// HeldError says that a lock was refused because another caller has it or is next in line. It matches [ErrHeld].
type HeldError struct {
	Name   string
	Holder string // who has the lock
	Token  Token  // the holder's token; 0, and Holder is empty, if the wait ended while the lock was going to an earlier waiter
	// RetryAfter suggests how long to wait before trying again. It is jittered, above zero and at most one TTL. It is not
	// the time left on the holder's lease: [Client.Inspect] gives that.
	RetryAfter time.Duration
}

func (e *HeldError) Error() string {
	if e.Token == 0 {
		return fmt.Sprintf("etcdlock: %q is going to a waiter that came earlier", e.Name)
	}
	return fmt.Sprintf("etcdlock: %q is held by %q with token %d", e.Name, e.Holder, e.Token)
}

// Is reports whether target is [ErrHeld].
func (e *HeldError) Is(target error) bool { return target == ErrHeld }

// StaleError is a resource's refusal of a token. It matches [ErrStale].
type StaleError struct {
	Token   Token // the token that was refused
	Largest Token // the largest that the resource has seen
}

func (e *StaleError) Error() string {
	return fmt.Sprintf("etcdlock: stale fencing token %d: the resource has accepted %d, so the lock has a newer holder", e.Token, e.Largest)
}

// Is reports whether target is [ErrStale].
func (e *StaleError) Is(target error) bool { return target == ErrStale }

// InterruptedError says that the lock ended while the work function of [Client.Do], [Client.DoAll] or [Client.DoAny] was running.
//
// With [errors.Is] it matches both Cause and Work. The exception is [context.Canceled], which it matches only if the
// caller's context had ended: otherwise it was the library, not the caller, that cancelled the work.
type InterruptedError struct {
	// Cause matches [ErrLost] or [ErrClosed].
	Cause error
	// Work is the error that the work function returned. Nil means that the work finished, and running it again would
	// repeat it. A work function that stops early must therefore return an error.
	Work error

	cancelled bool
}

func (e *InterruptedError) Error() string {
	switch {
	case e.Work == nil:
		return fmt.Sprint(e.Cause)
	case errors.Is(e.Work, e.Cause):
		return e.Work.Error()
	default:
		return fmt.Sprintf("%v; the work returned: %v", e.Cause, e.Work)
	}
}

// Unwrap returns the Cause.
func (e *InterruptedError) Unwrap() error { return e.Cause }

// Is reports whether the work's error matches target.
func (e *InterruptedError) Is(target error) bool {
	return (target != context.Canceled || e.cancelled) && errors.Is(e.Work, target)
}

// As looks for target in the work's error.
func (e *InterruptedError) As(target any) bool { return errors.As(e.Work, target) }
