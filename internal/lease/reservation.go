package lease

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/store"
	"github.com/etcdlock/etcdlock/internal/task"
)

var (
	// ErrRemoved is the loss of one record, on a lease that may live on.
	ErrRemoved = errors.New("its record was removed or replaced")

	errTooLate = fmt.Errorf("%w: the lease ended before the grant was answered", hedge.ErrUnavailable)
)

// A Holder is told of the renewals and the loss of the lease that carries its records. Its methods must not block, and
// may be called after its Reservation has been dropped.
type Holder interface {
	// Renewed reports a renewal, or the failure of one that will be tried again.
	Renewed(err error)
	// Lost says why the records can no longer be trusted.
	Lost(why error)
}

// A Reservation is one call's place on a lease. It stops sweeps from deleting its keys, and other calls from putting
// its records, both while a request for them is in flight and while a lock owns them.
type Reservation struct {
	lease *lease
	keys  []string

	// Guarded by the Manager's mutex.
	records []string // the keys that are lock records and have not been lost; none if the keys are hints
	token   int64    // 0 until the records are owned
	holder  Holder
	busy    bool // the owner is moving or deleting the records, so a read that misses them shows no loss
	dropped bool
	changed signal // fires when the records become owned, stop being busy, or are given up
}

// Reserve reserves keys on a lease with this TTL. keys begins with the records, and records is empty if the keys are
// hints. The caller must Drop the Reservation.
//
// If another call has reserved one of the records, Reserve waits until that call has no request in flight, and returns
// [ErrAgain].
func (m *Manager) Reserve(ctx context.Context, began time.Time, ttl time.Duration, keys, records []string) (*Reservation, error) {
	m.mu.Lock()
	if other := m.find(records...); other != nil {
		inFlight, changed := other.token == 0 || other.busy, other.changed.next()
		m.mu.Unlock()
		if inFlight && m.await(ctx, began, changed) != nil {
			return nil, hedge.ErrNoAnswer
		}
		return nil, ErrAgain
	}
	l, err := m.place(ttl, len(keys))
	if err != nil {
		m.mu.Unlock()
		return nil, err
	}
	r := &Reservation{lease: l, keys: keys, records: records}
	for _, key := range keys {
		if len(records) > 0 {
			l.keys[key] = r
		} else {
			l.hints[key]++
		}
	}
	made := l.id != 0
	m.mu.Unlock()

	if !made {
		if err = m.await(ctx, began, l.made); err == nil && l.id == 0 {
			err = l.err
		}
	}
	if err != nil {
		r.Drop()
		return nil, err
	}
	return r, nil
}

// ID returns the lease's ID.
func (r *Reservation) ID() clientv3.LeaseID { return r.lease.id }

// Carries reports whether a key, which is nil if it is absent, is on the lease.
func (r *Reservation) Carries(kv *mvccpb.KeyValue) bool {
	return kv != nil && clientv3.LeaseID(kv.Lease) == r.lease.id
}

// Has reports whether a key is on the lease, and was put at this revision.
func (r *Reservation) Has(kv *mvccpb.KeyValue, token int64) bool {
	return r.Carries(kv) && kv.ModRevision == token
}

// Term returns the lease's latest term, and why the lease was lost, if it was. It reads the clocks.
func (r *Reservation) Term() (Term, error) {
	r.lease.manager.mu.Lock()
	defer r.lease.manager.mu.Unlock()
	err := r.lease.check()
	return *r.lease.term.Load(), err
}

// Over reports whether the lease's latest term is over. Unlike Term, it takes no mutex.
func (r *Reservation) Over() bool { return r.lease.term.Load().Over() }

// Put sends a change that puts keys on the lease, as [store.Store.Write] does. If the lease has ended the error is
// [ErrAgain].
//
// "Lease not found" may come from a stray cluster, one that an endpoint leads to by mistake, and an error has no header
// that would show its cluster. So Put asks for a renewal, which decides whether the lease has really ended.
func (r *Reservation) Put(ctx context.Context, began time.Time, ch *store.Change) (out store.Outcome, unknown bool, err error) {
	l, m := r.lease, r.lease.manager
	m.mu.Lock()
	defer m.mu.Unlock()
	ch.Lease = l.id
	for try := range 16 {
		if l.check() != nil {
			return out, unknown, ErrAgain
		}
		var unanswered bool
		m.mu.Unlock()
		out, unanswered, err = m.cfg.Store.Write(ctx, began, ch)
		m.mu.Lock()
		unknown, l.inFlight = unknown || unanswered, l.inFlight || unanswered && err != nil
		if !errors.Is(err, rpctypes.ErrLeaseNotFound) {
			return out, unknown, err
		}
		// Renew only on every eighth try. gRPC uses the endpoints in turn, so a renewal after each try could send every try
		// to the same stray endpoint.
		if try%8 == 0 && l.check() == nil && !l.awaitExtension(ctx, hedge.Timeout) {
			return out, unknown, hedge.ErrNoAnswer
		}
	}
	return out, unknown, fmt.Errorf("%w: its members disagree on whether the lease exists", hedge.ErrUnavailable)
}

// awaitExtension asks for a renewal, and reports whether any result came in time: a success, a failure or the lease's
// end. The caller holds the Manager's mutex, which is let go meanwhile.
func (l *lease) awaitExtension(ctx context.Context, within time.Duration) bool {
	task.Poke(l.due)
	extended := l.extended.next()
	l.manager.mu.Unlock()
	defer l.manager.mu.Lock()
	return task.Await(ctx, extended, within)
}

// Own makes holder the owner of the records, which a request put at the revision token. sent is when that request was sent.
// If the lease is late for a renewal, Own first waits for the renewal, so that no lock begins with less time left than usual.
func (r *Reservation) Own(ctx context.Context, sent time.Time, token int64, holder Holder) error {
	l, m := r.lease, r.lease.manager
	m.mu.Lock()
	defer m.mu.Unlock()
	for began := time.Now(); ; {
		if l.check() != nil || l.ctx.Err() != nil {
			return errTooLate
		}
		// On a very slow link every term is already old when it arrives. So also accept a term that began after the request
		// was sent and has just arrived, since no later term would be fresher.
		if term := l.term.Load(); term.age() <= term.TTL/10*3 || !term.From.Before(sent) && time.Since(l.extendedAt) <= m.cfg.Hedger.Delay {
			r.token, r.holder = token, holder
			r.changed.fire()
			return nil
		}
		if l.failure != nil && !errors.Is(l.failure, hedge.ErrUnavailable) {
			return l.failure
		}
		if !l.awaitExtension(ctx, hedge.Timeout-time.Since(began)) {
			return hedge.ErrNoAnswer
		}
	}
}

// SetBusy marks the start or the end of a request that moves or deletes the records.
func (r *Reservation) SetBusy(busy bool) {
	r.lease.manager.mu.Lock()
	defer r.lease.manager.mu.Unlock()
	if r.busy = busy; !busy {
		r.changed.fire()
	}
}

// Drop ends a Reservation that has left nothing on the lease. Only the first call of Drop or Abandon counts.
func (r *Reservation) Drop() {
	r.lease.manager.mu.Lock()
	defer r.lease.manager.mu.Unlock()
	r.drop()
}

// Abandon ends a Reservation whose keys may be on the lease, or on the lease movedTo, if that is not 0. A sweep deletes
// the keys, and the returned channel is closed once a sweep has tried.
func (r *Reservation) Abandon(movedTo clientv3.LeaseID) <-chan struct{} {
	l := r.lease
	l.manager.mu.Lock()
	defer l.manager.mu.Unlock()
	r.drop()
	return l.suspect(r.keys, movedTo)
}

// drop's caller holds the Manager's mutex.
func (r *Reservation) drop() {
	l := r.lease
	if r.dropped {
		return
	}
	for _, key := range r.keys {
		if l.keys[key] == r {
			delete(l.keys, key)
		} else if r.records == nil {
			if l.hints[key]--; l.hints[key] == 0 {
				delete(l.hints, key)
			}
		}
	}
	r.dropped, l.idleSince = true, time.Now()
	r.changed.fire()
}

// Released returns nil unless one of these records is owned. The channel is closed when that may have changed.
func (m *Manager) Released(records []string) <-chan struct{} {
	m.mu.Lock()
	defer m.mu.Unlock()
	if r := m.find(records...); r != nil && r.token != 0 {
		return r.changed.next()
	}
	return nil
}

// Unowned reports whether a record is on one of the leases, though no lock owns it. Such a record is left over from an
// earlier request, and is no reason to refuse a call.
func (m *Manager) Unowned(record *mvccpb.KeyValue) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.ContainsFunc(m.leases, func(l *lease) bool {
		if l.id == 0 || int64(l.id) != record.Lease {
			return false
		}
		r := l.keys[string(record.Key)]
		return r == nil || r.token != record.ModRevision
	})
}

// Check takes reads of some records, and ends the locks whose records were gone or had been replaced. Such a lock gives up
// that record, and keeps any others.
func (m *Manager) Check(records []string, reads []store.Read) {
	var lost []Holder
	m.mu.Lock()
	var r *Reservation
	for i, key := range records {
		if r != nil && r.lease.keys[key] != nil { // A renewal's records are all on one lease, which saves a search of the others.
			r = r.lease.keys[key]
		} else {
			r = m.find(key)
		}
		if read := reads[i]; r == nil || r.token == 0 || r.busy || read.Revision < r.token || r.Has(read.Found, r.token) {
			continue
		}
		lost = append(lost, r.holder)
		delete(r.lease.keys, key)
		r.changed.fire()
		if r.records = slices.DeleteFunc(slices.Clone(r.records), func(k string) bool { return k == key }); len(r.records) == 0 {
			r.drop()
		}
	}
	m.mu.Unlock()
	for _, h := range lost {
		h.Lost(ErrRemoved)
	}
}
