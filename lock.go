package etcdlock

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/lease"
	"github.com/etcdlock/etcdlock/internal/note"
	"github.com/etcdlock/etcdlock/internal/store"
)

// Lock is one acquisition of a name. The Client renews the lock until it ends: by a release, a detach, a loss or
// [Client.Close]. A lock that has ended stays ended. Its methods are safe for concurrent use.
type Lock struct {
	client      *Client
	names       []string      // several only for DoAll, whose Lock no caller sees
	records     []string      // the names' keys
	keys        []string      // all that the grant puts: the records, and then any notes
	entries     []store.Entry // those keys with their values
	holder      string
	ttl         time.Duration
	token       atomic.Int64 // changed by Detach
	reservation *lease.Reservation
	granted     time.Time
	takenUntil  time.Time // the end of its minimum hold
	ctx         context.Context
	cancel      context.CancelCauseFunc

	mu         sync.Mutex
	validUntil time.Time   // the last deadline; set when the lock ends
	movingTo   *lease.Term // the term of the lease that Detach is moving the record to
	startWatch *time.Timer
	unwatch    []func()
	cancelWork context.CancelCauseFunc

	release release
}

func (c *Client) newLock(req *acquireRequest, t target) *Lock {
	l := &Lock{client: c, names: t.names, records: t.records(), holder: req.holder, ttl: req.ttl}
	l.keys = slices.Clip(l.records)
	for _, key := range l.records {
		l.entries = append(l.entries, store.Entry{Key: key, Value: l.holder})
	}
	if req.note != nil {
		value := note.Value(*req.note, time.Now())
		for _, name := range l.names {
			key := note.Key(c.cfg.Prefix, name)
			l.keys, l.entries = append(l.keys, key), append(l.entries, store.Entry{Key: key, Value: value})
		}
	}
	return l
}

// begin starts the life of a lock whose records have been put.
func (l *Lock) begin(ctx context.Context, req *acquireRequest, sent time.Time, token int64) error {
	c, values := l.client, context.WithoutCancel(ctx)
	if ctx.Value(workKey{}) != nil { // LockContext must not find the lock of an enclosing Do in this lock's context.
		values = context.WithValue(values, workKey{}, nil)
	}
	l.ctx, l.cancel = context.WithCancelCause(values)
	l.token.Store(token)
	l.release.running = make(chan struct{}, 1)
	l.mu.Lock()
	defer l.mu.Unlock()
	err := l.reservation.Own(ctx, sent, token, (*leaseHolder)(l))
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.life.Err() != nil {
		err = ErrClosed
	}
	if err != nil {
		l.cancel(err)
		return err
	}
	l.granted = time.Now()
	l.takenUntil = l.granted.Add(req.minHold)
	l.startWatch = time.AfterFunc(watchAfter, l.watch)
	c.locks[l] = struct{}{}
	c.stats.Held += len(l.names)
	c.stats.Granted += int64(len(l.names))
	for _, name := range l.names {
		c.events.add(Event{Kind: EventGranted, Grant: l.grantOf(name), Waited: l.granted.Sub(req.began)})
	}
	return nil
}

// Token returns the fencing token, to be sent with every access to the resource. [Lock.Detach] changes it.
func (l *Lock) Token() Token { return Token(l.token.Load()) }

// Grant returns what another process needs to renew or release the lock. See [Lock.Detach].
func (l *Lock) Grant() Grant { return l.grantOf(l.names[0]) }

func (l *Lock) grantOf(name string) Grant {
	return Grant{Name: name, Holder: l.holder, Token: l.Token()}
}

// Context returns a context that ends when the lock ends, and before the lock's lease can run out in etcd. Its
// [context.Cause] then matches [ErrLost], [ErrReleased], [ErrDetached] or [ErrClosed]. It has the values of the context
// that the lock was acquired with, but is not cancelled with that context.
func (l *Lock) Context() context.Context { return l.ctx }

// Err returns nil while the lock is held, and afterwards the reason that it ended. Err reads the clocks itself, so it
// is right even just after a process pause or a machine suspend, before any timer has fired. The process can still
// pause just after Err returns nil, so only a fence keeps the resource safe.
func (l *Lock) Err() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.errLocked()
}

// ValidUntil returns when the lock will end unless a renewal succeeds first. If the lock ends sooner, ValidUntil goes
// on returning the last deadline, so use [Lock.Err] to learn whether the lock is held.
func (l *Lock) ValidUntil() time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.errLocked() != nil {
		return l.validUntil
	}
	return l.deadline()
}

// deadline returns when the lock stops being valid. During a Detach the record may be on either of two leases, so the
// earlier deadline counts. The caller holds l.mu.
func (l *Lock) deadline() time.Time {
	term, _ := l.reservation.Term()
	if l.movingTo != nil && l.movingTo.ValidUntil().Before(term.ValidUntil()) {
		term = *l.movingTo
	}
	return term.ValidUntil()
}

// Cmp returns a comparison that is true only while this grant's record exists. Put it in the If of a transaction on the
// same etcd client.
func (l *Lock) Cmp() clientv3.Cmp { return l.client.Cmp(l.names[0], l.Token()) }

// onEnd registers the cancel function of the work's context. endLocked calls that function under l.mu, so that the work
// is cancelled before anyone else can learn of the end.
func (l *Lock) onEnd(cancel context.CancelCauseFunc) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.cancelWork = cancel
	if l.ctx.Err() != nil {
		cancel(context.Cause(l.ctx))
	}
}

// end ends the lock, unless it has ended.
func (l *Lock) end(cause error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.errLocked() == nil {
		l.endLocked(cause)
	}
}

// errLocked looks at the clocks first, so that nothing acts on a lock that is past its deadline.
func (l *Lock) errLocked() error {
	if l.ctx.Err() == nil {
		if _, why := l.reservation.Term(); why != nil {
			l.endLocked(lost(why))
		} else if l.movingTo != nil && l.movingTo.Over() {
			l.endLocked(errMoveUnanswered)
		}
	}
	return context.Cause(l.ctx)
}

func lost(why error) error { return fmt.Errorf("%w: %w", ErrLost, why) }

func (l *Lock) endLocked(cause error) {
	c := l.client
	l.validUntil, cause = l.deadline(), &endedError{names: l.names, cause: cause}
	l.cancel(cause)
	if l.cancelWork != nil {
		l.cancelWork(cause)
	}
	l.startWatch.Stop()
	for _, stop := range l.unwatch {
		stop()
	}
	c.mu.Lock()
	delete(c.locks, l)
	c.stats.Held -= len(l.names)
	c.mu.Unlock()
	if errors.Is(cause, ErrLost) {
		l.report(EventLost, cause)
	}
}

// endedError names the lock in a cause. Every lock ends with such an error, so the message is formatted only on demand.
type endedError struct {
	names []string
	cause error
}

func (e *endedError) Error() string { return fmt.Sprintf("etcdlock: %q: %v", label(e.names), e.cause) }
func (e *endedError) Unwrap() error { return e.cause }

// report counts and queues an event for each name.
func (l *Lock) report(kind EventKind, err error) {
	switch n := int64(len(l.names)); kind {
	case EventLost:
		l.client.count(func(s *Stats) { s.Lost += n })
	case EventRenewalFailed:
		l.client.count(func(s *Stats) { s.RenewalFailures += n })
	}
	if l.client.cfg.OnEvent != nil {
		for _, name := range l.names {
			l.client.events.add(Event{Kind: kind, Grant: l.grantOf(name), Held: time.Since(l.granted), Err: err})
		}
	}
}
