package etcdlock

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// watchAfter spares short holds the cost of a watch. With etcd's 100 ms catch-up loop, a holder still hears of a
// removed record within 250 ms.
const watchAfter = 50 * time.Millisecond

var errRemoved = fmt.Errorf("%w: its record was removed or replaced", ErrLost)

// Lock is one acquisition, which its Client renews until it ends. A lock that has ended stays ended. Its methods are
// safe for concurrent use.
type Lock struct {
	client  *Client
	grant   Grant
	key     string
	granted time.Time
	ctx     context.Context
	cancel  context.CancelCauseFunc

	mu      sync.Mutex
	lease   lease
	expiry  *time.Timer // ends the lock at its deadline, whatever the renewals are stuck in
	upkeep  *time.Timer // starts the watch, and then each renewal
	unwatch func()
	failure error // of the latest renewal

	releasing chan struct{} // full while a Release is running; guards the rest
	attempted bool
	released  bool
	result    error
}

func (c *Client) newLock(ctx context.Context, cl *claim, token Token, ls lease) (*Lock, error) {
	l := &Lock{
		client: c, grant: Grant{Name: cl.name, Holder: cl.holder, Token: token}, key: cl.key, granted: time.Now(),
		lease: ls, releasing: make(chan struct{}, 1),
	}
	l.ctx, l.cancel = context.WithCancelCause(context.WithoutCancel(ctx))
	l.mu.Lock()
	defer l.mu.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.life.Err() != nil {
		return nil, ErrClosed
	}
	c.locks[l] = struct{}{}
	c.events.add(Event{Kind: EventGranted, Grant: l.grant, Waited: l.granted.Sub(cl.began)})
	l.expiry = time.AfterFunc(time.Until(ls.validUntil()), l.expire)
	l.upkeep = time.AfterFunc(watchAfter, func() { c.spawn(l.watch) })
	return l, nil
}

// Token returns the fencing token, to be sent with every access to the resource.
func (l *Lock) Token() Token { return l.grant.Token }

// Grant returns what another process needs to renew or release the lock. See [Lock.Detach].
func (l *Lock) Grant() Grant { return l.grant }

// Context ends when the lock does, and before its lease can run out. Its [context.Cause] then matches [ErrLost],
// [ErrReleased], [ErrDetached] or [ErrClosed]. It has the values of the acquire's context, but not its cancellation.
func (l *Lock) Context() context.Context { return l.ctx }

// Err returns nil while the lock is held, and then why it ended. It reads the clocks, so it is right even just after a
// pause or a suspend, before any timer has fired. The process can still pause right after it: only a fence is safe.
func (l *Lock) Err() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.errLocked()
}

// ValidUntil returns when the lock will end unless a renewal succeeds first.
func (l *Lock) ValidUntil() time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.lease.validUntil()
}

// Cmp holds only while this grant's record exists. Put it in the If of a transaction on the same etcd client.
func (l *Lock) Cmp() clientv3.Cmp { return hasToken(l.key, l.grant.Token) }

// Detach stops renewing and ends the lock's context, but leaves the record. Its [Grant] is now the caller's, to renew
// before validUntil with [Client.Renew] and to release with [Client.Release], from any process. If the lock has already
// ended, Detach says why.
//
// Nothing revokes a detached lease. If a sick member held back a copy of the acquire, that copy can take the name again
// after the release, for the rest of the lease.
func (l *Lock) Detach() (validUntil time.Time, err error) {
	if !l.end(ErrDetached) {
		return time.Time{}, l.Err()
	}
	return l.ValidUntil(), nil
}

// Release ends the lock's context, and then frees the lock. It returns [ErrLost] if the lock had been lost. It may be
// called again, works after [Client.Close], and does nothing after [Lock.Detach].
//
// A ctx that has already ended is ignored, so that a deferred Release works. One that ends during the call ends the
// wait. After any failure the Client goes on trying in the background, and at worst the record goes with its lease.
func (l *Lock) Release(ctx context.Context) error {
	l.end(ErrReleased)
	if ctx.Err() != nil { // Asked only now, since ctx may be the lock's own.
		ctx = context.WithoutCancel(ctx)
	}
	cause := l.Err()
	if errors.Is(cause, ErrDetached) {
		return nil
	}
	select {
	case l.releasing <- struct{}{}:
	default: // Only another call's work is given up on, so some call always sees to the record.
		select {
		case l.releasing <- struct{}{}:
		case <-ctx.Done():
			return explain(ctx, "release", l.grant.Name, errNoAnswer)
		}
	}
	defer func() { <-l.releasing }()
	if l.released {
		return l.result
	}

	// The lock has ended, so no renewal changes the lease any more.
	c, ls := l.client, l.lease
	if errors.Is(cause, ErrLost) {
		l.released, l.result = true, cause
		c.revoke(ls) // The record may have outlived the deadline.
		return cause
	}
	// The lease tells this grant from one with the same token and holder, which a restored etcd could issue.
	onLease := clientv3.Compare(clientv3.LeaseValue(l.key), "=", ls.id)
	began := time.Now()
	doubt, err := c.remove(ctx, l.key, l.grant.Token, onLease)
	if err == nil {
		c.tellLine(l.grant.Name, began.Sub(l.granted), time.Since(began))
	}
	// A missing record is no loss if an earlier call may have deleted it, or if the lease may have run out since the
	// hold ended.
	if errors.Is(err, ErrLost) && (l.attempted || errors.Is(cause, ErrReleased) && ls.expired(time.Now())) {
		err = nil
	}
	l.released = err == nil || errors.Is(err, ErrLost)
	l.result = explain(ctx, "release", l.grant.Name, err)
	if !l.attempted {
		c.events.add(l.event(releaseKind(err), l.result))
	}
	ls.doubt = ls.doubt || doubt || l.attempted || err != nil
	l.attempted = true
	c.returnLease(ls)
	return l.result
}

// end ends the lock, and reports whether it was held until then.
func (l *Lock) end(cause error) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.errLocked() != nil {
		return false
	}
	l.endLocked(cause)
	return true
}

// expire is the expiry timer's. If a renewal moved the deadline just as it fired, it does nothing.
func (l *Lock) expire() { _ = l.Err() }

// errLocked looks at the clocks first, so that nothing acts on a lock that is past its deadline.
func (l *Lock) errLocked() error {
	if l.ctx.Err() == nil && l.lease.expired(time.Now()) {
		why := fmt.Sprintf("no renewal succeeded for %v", elapsed(l.lease.confirmed, time.Now()).Round(time.Millisecond))
		if l.failure != nil {
			why += ": " + l.failure.Error()
		}
		l.endLocked(fmt.Errorf("%w: %s", ErrLost, why))
	}
	return context.Cause(l.ctx)
}

func (l *Lock) endLocked(cause error) {
	cause = &endedError{name: l.grant.Name, cause: cause}
	l.cancel(cause)
	l.expiry.Stop()
	l.upkeep.Stop()
	if l.unwatch != nil {
		l.unwatch()
	}
	c := l.client
	if errors.Is(cause, ErrLost) {
		c.events.add(l.event(EventLost, cause))
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.locks, l)
}

// endedError names the lock in a cause. Every lock ends, so it is formatted only on demand.
type endedError struct {
	name  string
	cause error
}

func (e *endedError) Error() string { return fmt.Sprintf("etcdlock: %q: %v", e.name, e.cause) }
func (e *endedError) Unwrap() error { return e.cause }

func (l *Lock) event(kind EventKind, err error) Event {
	return Event{Kind: kind, Grant: l.grant, Held: time.Since(l.granted), Err: err}
}
