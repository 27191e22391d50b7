package etcdlock

import (
	"context"
	"errors"
)

// Do waits for the lock as [Client.Acquire] does, runs work, and releases the lock, on a panic too. The context of work
// ends with ctx or with the lock, but the lock is renewed until work returns.
//
// If the lock ended under work, the error is an [*InterruptedError], even if work returned nil. If only the release
// fails, Do returns what work did, so that finished work is not repeated; the Client goes on deleting the record.
// Once ctx has ended, Do waits at most 250 ms for that release.
func (c *Client) Do(ctx context.Context, name string, work func(context.Context, Token) error, opts ...Option) error {
	return c.DoAll(ctx, []string{name}, work, opts...)
}

// DoAll is [Client.Do] for 1 to 32 names, whose order and repeats make no difference. It takes all of them in one
// transaction, with one token that fences each. It holds none while it waits, so it cannot deadlock, and it gets its
// turn as other waiters do. Losing one name ends the work's context, and frees the rest when work returns.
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

// DoAny is [Client.Do] for any one of 1 to 1,024 names, which work learns from its Grant. That makes a semaphore with a
// token for each slot, or a claim on a free partition. A refusal names one of the holders. Callers of one Client with
// the same names take their turns one at a time, at two round trips each. If ctx ends before a caller's turn, with no
// refusal so far, its error matches the context's alone.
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
	return work(workContext{workCtx, lock}, lock.Grant())
}

// LockContext takes the context of the work of [Client.Do], [Client.DoAll] or [Client.DoAny], or one derived from it. It
// returns a context with the same values that ends with the lock alone, and not with the caller's context. Work that is
// shutting down uses it to hear of a loss. Any other context is returned as it is.
func LockContext(ctx context.Context) context.Context {
	lock, _ := ctx.Value(workKey{}).(*Lock)
	if lock == nil {
		return ctx
	}
	return workContext{withValues{lock.ctx, context.WithoutCancel(ctx)}, lock}
}

// workKey is the key of a context's Lock.
type workKey struct{}

// withValues adds the values of another context.
type withValues struct {
	context.Context
	values context.Context
}

func (c withValues) Value(key any) any {
	if value := c.values.Value(key); value != nil {
		return value
	}
	return c.Context.Value(key)
}

// A workContext reads the clocks when it is asked, so that it is right just after a pause, before any timer has fired.
type workContext struct {
	context.Context
	lock *Lock
}

func (c workContext) Done() <-chan struct{} { c.catchUp(); return c.Context.Done() }
func (c workContext) Err() error            { c.catchUp(); return c.Context.Err() }

func (c workContext) Value(key any) any {
	if key == (workKey{}) {
		return c.lock
	}
	return c.Context.Value(key)
}

func (c workContext) catchUp() {
	if c.lock.reservation.Over() {
		_ = c.lock.Err()
	}
}
