package etcdlock

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// A claim is one call's wish for a lock.
type claim struct {
	name, holder string
	key          string
	began        time.Time
	refusedBy    Token // the latest grant that stood in its way
	refusedAt    int64 // the latest revision at which that grant was seen
}

// TryAcquire asks for the lock once. If it is held, by this Client or any other, the error is a [*HeldError]. If etcd
// is silent for about 5 s, the error matches [ErrUnavailable]. In a burst the call can wait longer, for its turn.
//
// ctx bounds the call alone: the lock is renewed until it is released, detached or lost.
func (c *Client) TryAcquire(ctx context.Context, name string, opts ...Option) (*Lock, error) {
	return c.acquire(ctx, name, opts, c.try)
}

// Acquire waits for the lock, through outages too, until ctx ends. Its error then wraps the context's error and the
// latest outcome: a [*HeldError] or [ErrUnavailable]. What no retry can mend, such as a missing permission, comes back
// at once.
//
// Callers of one Client are served in order. Between Clients there is no order.
func (c *Client) Acquire(ctx context.Context, name string, opts ...Option) (*Lock, error) {
	return c.acquire(ctx, name, opts, func(bound context.Context, cl *claim) (*Lock, error) {
		lock, err := c.await(bound, cl)
		if errors.Is(err, ErrHeld) { // The wait was cut short: by the caller, or else by Close.
			if ctx.Err() == nil {
				return nil, ErrClosed
			}
			return nil, fmt.Errorf("%w: %w", ctx.Err(), err)
		}
		return lock, err
	})
}

// Do waits for the lock as [Client.Acquire] does, runs work, and releases the lock, on a panic too. The context of work
// ends with ctx or with the lock, but the lock is renewed until work returns.
//
// If the lock ended under work, the error says why ([ErrLost] or [ErrClosed]), even if work returned nil. If only the
// release fails, Do returns what work did, so that finished work is not repeated; the record goes with its lease.
func (c *Client) Do(ctx context.Context, name string, work func(context.Context, Token) error, opts ...Option) (err error) {
	if work == nil {
		return invalid("work is nil; want a function")
	}
	lock, err := c.Acquire(ctx, name, opts...)
	if err != nil {
		return err
	}
	defer func() {
		ended := lock.Err()
		if failure := lock.Release(context.WithoutCancel(ctx)); ended == nil && errors.Is(failure, ErrLost) {
			ended = failure
		}
		switch {
		case ended == nil || errors.Is(err, ended):
		case err == nil:
			err = ended
		case errors.Is(err, context.Canceled) && ctx.Err() == nil: // That was our doing, and must not match.
			err = fmt.Errorf("%w; the work returned: %s", ended, err.Error())
		default:
			err = fmt.Errorf("%w; the work returned: %w", ended, err)
		}
	}()
	workCtx, cancel := context.WithCancelCause(ctx)
	defer cancel(ErrReleased)
	defer context.AfterFunc(lock.ctx, func() { cancel(context.Cause(lock.ctx)) })()
	return work(workCtx, lock.Token())
}

func (c *Client) acquire(ctx context.Context, name string, opts []Option,
	get func(context.Context, *claim) (*Lock, error),
) (lock *Lock, err error) {
	cl := &claim{name: name, holder: c.cfg.Holder, began: time.Now()}
	for _, opt := range opts {
		if opt == nil {
			return nil, invalid("an Option is nil")
		}
		opt(cl)
	}
	if err := cmp.Or(checkName(name), checkHolder(cl.holder)); err != nil {
		return nil, err
	}
	if c.etcd.ActiveConnection() == nil {
		return nil, invalid("the etcd client has no connection to renew on; want one from clientv3.New")
	}
	cl.key = recordKey(c.cfg.Prefix, name)
	err = c.call(ctx, "acquire", name, func(ctx context.Context) error {
		lock, err = get(ctx, cl)
		return err
	})
	return lock, err
}

// try asks etcd for the lock once, on a spare lease if that turns out to be alive, and otherwise on a new one.
func (c *Client) try(ctx context.Context, cl *claim) (*Lock, error) {
	for reuse := true; ; reuse = false {
		l, err := c.takeLease(ctx, reuse)
		if err != nil {
			return nil, err
		}
		if lock, err := c.tryOn(ctx, cl, l); !errors.Is(err, rpctypes.ErrLeaseNotFound) {
			return lock, err
		}
		if !l.used {
			return nil, errTooLate
		}
	}
}

var errTooLate = fmt.Errorf("%w: the lease ended before the grant was answered", ErrUnavailable)

// tryOn sends the grant. All its attempts share the lease, by which a later one knows the record of an earlier one.
func (c *Client) tryOn(ctx context.Context, cl *claim, l lease) (*Lock, error) {
	floor := c.revision.Load()
	out, doubt, err := c.grants.do(ctx, putIfAbsent(cl.key, cl.holder, l.id))
	l.doubt = doubt
	if err != nil {
		if !errors.Is(err, rpctypes.ErrLeaseNotFound) {
			c.returnLease(l)
		}
		return nil, err
	}

	token := Token(out.revision)
	if !out.wrote {
		token = Token(out.record.ModRevision)
		mine := clientv3.LeaseID(out.record.Lease) == l.id
		l.doubt = l.doubt || mine // Somebody resent a grant, and may again.
		if holder := string(out.record.Value); !mine || holder != cl.holder {
			c.returnLease(l)
			return nil, c.refuse(cl, holder, token, out.revision)
		}
	}

	var lock *Lock
	switch {
	case int64(token) <= floor:
		err = fmt.Errorf("%w: token %d is not above revision %d, which this client had seen; "+
			"restore etcd again with --bump-revision and --mark-compacted", ErrRewound, token, floor)
	case l.expired(time.Now()):
		err = errTooLate
	default:
		lock, err = c.newLock(ctx, cl, token, l)
	}
	if err != nil {
		c.revoke(l)
	}
	return lock, err
}

// refuse notes that a grant stood in the claim's way at a revision.
func (c *Client) refuse(cl *claim, holder string, token Token, revision int64) *HeldError {
	held := c.heldError(Grant{Name: cl.name, Holder: holder, Token: token})
	if token != cl.refusedBy {
		c.events.add(Event{
			Kind: EventRefused, Grant: Grant{Name: cl.name, Holder: cl.holder}, Waited: time.Since(cl.began), Err: new(*held),
		})
	}
	cl.refusedBy, cl.refusedAt = token, revision
	return held
}

func (c *Client) heldError(g Grant) *HeldError {
	return &HeldError{Name: g.Name, Holder: g.Holder, Token: g.Token, RetryAfter: jitter(c.cfg.TTL / 10)}
}
