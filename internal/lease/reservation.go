package lease

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/store"
	"github.com/etcdlock/etcdlock/internal/task"
)

var errTooLate = fmt.Errorf("%w: the lease ended before the grant was answered", hedge.ErrUnavailable)

// A Holder hears how the lease under its records fares. Its methods must not block, and may be called after it has let go.
type Holder interface {
	// Renewed reports a renewal, or the failure of one that will be tried again.
	Renewed(err error)
	// Lost says why the records can no longer be trusted.
	Lost(why error)
}

// A Reservation is the sole right to some keys on one lease. It lasts until no request of its own can put them there any
// more, and none of them is there. So a key on a lease is always the work of the one Reservation that has it.
type Reservation struct {
	lease *lease
	keys  []string

	// Guarded by the Pool's mutex. The first five do not change once Hold has returned.
	epoch     *epoch    // of its request
	sent      time.Time // of its request
	holder    Holder
	records   []string
	token     int64
	unknown   bool // a request of its own may be applied yet
	dropped   <-chan struct{}
	abandoned bool // its clean-up was given up
}

// ID is the lease's.
func (r *Reservation) ID() clientv3.LeaseID { return r.lease.id }

// Owns reports whether a key is on the lease, and was put at this revision.
func (r *Reservation) Owns(kv *mvccpb.KeyValue, token int64) bool {
	return kv != nil && kv.ModRevision == token && clientv3.LeaseID(kv.Lease) == r.lease.id
}

// Term returns the lease's latest term, and why it was lost, if it was. It reads the clocks.
func (r *Reservation) Term() (Term, error) {
	r.lease.pool.mu.Lock()
	defer r.lease.pool.mu.Unlock()
	err := r.lease.check()
	return *r.lease.term.Load(), err
}

// Over reports whether the lease's latest term is over. Unlike Term, it takes no mutex.
func (r *Reservation) Over() bool { return r.lease.term.Load().Over(time.Now()) }

// Put sends the Reservation's one request: a change that puts its keys if they are absent, and otherwise reads them. It
// adds the lease, and the guard by which it voids every attempt that goes unanswered.
func (r *Reservation) Put(ctx context.Context, began time.Time, ch *store.Change) (store.Outcome, error) {
	l, p := r.lease, r.lease.pool
	p.mu.Lock()
	if _ = l.check(); l.ctx.Err() != nil {
		p.mu.Unlock()
		return store.Outcome{}, ErrEnded
	}
	r.epoch, r.sent = l.epoch, time.Now()
	r.epoch.requests.Add(1)
	p.mu.Unlock()

	ch.If, ch.Lease = append(ch.If, l.guardBelow(r.epoch.bound)), l.id
	out, unknown, err := l.put(ctx, began, ch)
	for _, kv := range out.Found { // Somebody resent a request, and may again.
		unknown = unknown || kv != nil && clientv3.LeaseID(kv.Lease) == l.id
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	if unknown {
		if r.void(); err != nil {
			r.deleteBeforeRaise()
		}
	}
	r.epoch.requests.Done()
	if err == nil && !out.Wrote && out.Empty() { // Only the guard was in the way, so somebody else has written it.
		l.retire()
		return out, ErrEnded
	}
	return out, err
}

// put sends a change with a put on the lease. An error has no header, and "lease not found" is also what a stray cluster
// says. So that is believed only if an answer from the right cluster bears it out.
func (l *lease) put(ctx context.Context, began time.Time, ch *store.Change) (out store.Outcome, unknown bool, err error) {
	s := l.pool.cfg.Store
	for try := range 8 {
		var lost bool
		out, lost, err = s.Write(ctx, began, ch)
		if unknown = unknown || lost; !errors.Is(err, rpctypes.ErrLeaseNotFound) {
			return out, unknown, err
		}
		if try%2 == 1 { // Otherwise, with two endpoints, the change would meet the same one each time.
			continue
		}
		if l.ctx.Err() != nil {
			return out, false, ErrEnded
		}
		if state, err := s.Lease(ctx, l.id); err != nil {
			return out, unknown, err
		} else if !state.Known {
			l.gone()
			return out, false, ErrEnded
		}
	}
	return out, unknown, fmt.Errorf("%w: its members disagree on whether the lease exists", hedge.ErrUnavailable)
}

// Hold has the records, which were put at the revision token, checked by each renewal. If the lease is late for one, Hold
// first waits for it, so that no lock begins with less than its usual margin.
func (r *Reservation) Hold(ctx context.Context, records []string, token int64, holder Holder) error {
	l, p := r.lease, r.lease.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	for began := time.Now(); ; {
		if _ = l.check(); l.ctx.Err() != nil {
			return errTooLate
		}
		// On a link so slow that no term is ever fresh, the best there is began after the request and has just arrived.
		if now, term := time.Now(), l.term.Load(); elapsed(term.From, now) <= max(p.cfg.RenewEvery, term.TTL/10*3) ||
			!term.From.Before(r.sent) && elapsed(l.extendedAt, now) <= p.cfg.Hedger.Delay {
			r.records, r.token, r.holder = records, token, holder
			l.held[r] = struct{}{}
			return nil
		}
		if l.failure != nil && !unavailable(l.failure) {
			return l.failure
		}
		left := hedge.Timeout - time.Since(began)
		if left <= 0 || ctx.Err() != nil {
			return hedge.ErrNoAnswer
		}
		if l.renewal.Stop() { // After a suspend, its timer is behind the wall clock.
			l.startRenewal()
		}
		if l.renewed == nil {
			l.renewed = make(chan struct{})
		}
		renewed := l.renewed
		p.mu.Unlock()
		task.Await(ctx, renewed, min(left, p.cfg.Hedger.Delay))
		p.mu.Lock()
	}
}

// nothingToClear is what Drop returns when it needs no request.
var nothingToClear = func() <-chan struct{} { c := make(chan struct{}); close(c); return c }()

// Drop ends the Reservation. A token other than 0 says that the keys, as put at that revision, may still be there. They
// are deleted in the background, but not before notBefore, and so is whatever an unanswered request has put or will. The
// channel is closed when that has been done or given up. Only the first call counts.
func (r *Reservation) Drop(token int64, notBefore time.Time) <-chan struct{} {
	return r.end(token != 0, func(ctx context.Context) {
		if token != 0 && !r.lease.awaitTime(ctx, notBefore) {
			return
		}
		r.clear(ctx, token)
	})
}

// Settle waits until a Reservation that was dropped has no key in etcd, and can get none.
func (r *Reservation) Settle(ctx context.Context) error {
	if !task.Await(ctx, r.Drop(0, time.Time{}), hedge.Timeout) {
		return hedge.ErrNoAnswer
	}
	if !r.abandoned {
		return nil
	}
	state, err := r.lease.pool.cfg.Store.Lease(ctx, r.lease.id) // An election may have extended it.
	if err == nil && state.Known {
		return fmt.Errorf("%w: the lease of an earlier request has yet to end", hedge.ErrUnavailable)
	}
	return err
}

// Detach ends the Reservation of a lease that it has to itself, and the renewals with it, but leaves its records. It
// fails if the lease has been lost.
func (r *Reservation) Detach() error {
	l, p := r.lease, r.lease.pool
	p.mu.Lock()
	if err := l.check(); err != nil {
		p.mu.Unlock()
		return err
	}
	if !l.droppedAt.IsZero() { // An earlier Reservation's request may have been resent unseen.
		r.void()
	}
	l.stop()
	p.mu.Unlock()
	r.end(false, r.clearCopies)
	return nil
}

func (r *Reservation) end(dirty bool, clean func(context.Context)) <-chan struct{} {
	l, p := r.lease, r.lease.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	if r.dropped != nil {
		return r.dropped
	}
	l.owned--
	delete(l.held, r)
	l.noteDrop()
	if !dirty && !r.unknown || errors.Is(l.err, ErrGone) {
		r.dropped = nothingToClear
		r.unreserve()
		return r.dropped
	}
	done := make(chan struct{})
	r.dropped = done
	l.cleanUp(func(ctx context.Context) {
		clean(ctx)
		p.mu.Lock()
		defer p.mu.Unlock()
		r.abandoned = ctx.Err() != nil
		r.unreserve()
		close(done)
	})
	if l.retired {
		p.file(l)
	}
	return done
}

// unreserve's caller holds the Pool's mutex.
func (r *Reservation) unreserve() {
	for _, key := range r.keys {
		delete(r.lease.keys, key)
	}
	r.lease.pool.file(r.lease)
}
