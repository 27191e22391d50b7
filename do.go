package etcdlock

import (
	"context"
	"errors"
)

// Do waits for the lock as [Client.Acquire] does, runs work, and releases the lock, even if work panics. The context
// passed to work ends when ctx ends or the lock ends. Even after ctx has ended, the lock is renewed until work returns.
//
// If the lock ended while work was running, the error is an [*InterruptedError], even if work returned nil. If only the
// release fails, Do returns work's own result, so that the caller does not repeat finished work, and the Client keeps
// trying to delete the record. Once ctx has ended, Do waits at most 250 ms for that release, except during the minimum
// hold of [WithMinHold], when it waits up to 5 s.
func (c *Client) Do(ctx context.Context, name string, work func(context.Context, Token) error, opts ...Option) error {
	return c.DoAll(ctx, []string{name}, work, opts...)
}

// DoAll is [Client.Do] for 1 to 32 names, whose order and repeats make no difference. It takes all of them in one transaction,
// and one token is valid for every name. DoAll holds no name while it waits, so it cannot deadlock, and it gets its turn as
// other waiters do. If one name is lost, the work's context ends, and the other names are released when work returns.
func (c *Client) DoAll(ctx context.Context, names []string, work func(context.Context, Token) error, opts ...Option) error {
	names, err := nameSet(names, maxAllNames)
	if err != nil {
		return err
	}
	if work == nil {
		return errNilWork
	}
	return c.do(ctx, &acquireRequest{names: names}, opts, func(ctx context.Context, g Grant) error { return work(ctx, g.Token) })
}

// DoAny is [Client.Do] for any one of 1 to 1,024 names. The Grant passed to work says which name was taken. Use DoAny as a
// semaphore with a token for each slot, or to claim a free partition. If all names are held, the [*HeldError] reports one
// of the holders. Calls on one Client with the same names ask etcd one at a time, and each needs two round trips. If ctx
// ends before a call's turn, and etcd has refused none of those calls so far, the error matches only the context's error.
func (c *Client) DoAny(ctx context.Context, names []string, work func(context.Context, Grant) error, opts ...Option) error {
	names, err := nameSet(names, maxAnyNames)
	if err != nil {
		return err
	}
	if work == nil {
		return errNilWork
	}
	return c.do(ctx, &acquireRequest{names: names, anyOne: len(names) > 1}, opts, work)
}

var errNilWork = invalid("work is nil; want a function")

func (c *Client) do(ctx context.Context, req *acquireRequest, opts []Option, work func(context.Context, Grant) error) (err error) {
	lock, err := c.acquire(ctx, req, opts)
	if err != nil {
		return err
	}
	defer func() {
		ended := lock.Err()
		if failure := lock.releaseAfterWork(ctx); ended == nil && errors.Is(failure, ErrLost) {
			ended = failure
		}
		if ended != nil {
			err = &InterruptedError{Cause: ended, Work: err, cancelled: ctx.Err() != nil}
		}
	}()
	workCtx, cancel := context.WithCancelCause(ctx)
	lock.onEnd(cancel)
	return work(workContext{workCtx, context.Background(), lock}, lock.Grant())
}

// LockContext returns a context that has the values of ctx, and ends only when the lock ends, not when the caller of Do
// cancels. Work that is shutting down after such a cancellation can use it to learn that the lock was lost. Pass the
// context that [Client.Do], [Client.DoAll] or [Client.DoAny] gave to work, or a context derived from it. Any other
// context is returned unchanged.
func LockContext(ctx context.Context) context.Context {
	lock, _ := ctx.Value(workKey{}).(*Lock)
	if lock == nil {
		return ctx
	}
	return workContext{lock.ctx, context.WithoutCancel(ctx), lock}
}

// workKey is the key of a context's Lock.
type workKey struct{}

// A workContext checks the lock's deadline in Done and Err, so that both are right just after a pause, before any timer
// has fired.
type workContext struct {
	context.Context
	values context.Context // consulted first by Value
	lock   *Lock
}

func (c workContext) Done() <-chan struct{} { c.catchUp(); return c.Context.Done() }
func (c workContext) Err() error            { c.catchUp(); return c.Context.Err() }

func (c workContext) Value(key any) any {
	if key == (workKey{}) {
		return c.lock
	}
	if value := c.values.Value(key); value != nil {
		return value
	}
	return c.Context.Value(key)
}

func (c workContext) catchUp() {
	if c.lock.reservation.Over() {
		_ = c.lock.Err()
	}
}
