// Package lease owns a Client's leases: it makes them, renews them, lends them out for keys, and clears up after any
// request whose outcome is unknown.
//
// Each lease that ends costs etcd a disk commit, during which it serves nobody. So a lease lives long, is renewed while
// it is idle, and is never revoked. It ends by lapsing, once the Pool stops renewing it.
package lease

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/store"
	"github.com/etcdlock/etcdlock/internal/task"
)

const (
	// maxShared is how many leases the reservations that may share are spread over.
	maxShared = 4
	// ownerShift splits a lease's ID into bits that all leases of a Pool have in common, and bits of its own.
	ownerShift = 43
)

var (
	// ErrEnded means that a reservation's lease turned out to be of no use, and that the request changed nothing.
	ErrEnded = fmt.Errorf("%w: the lease has ended", hedge.ErrUnavailable)

	errBehind = fmt.Errorf("%w: renewals are behind, so no further lease is taken", hedge.ErrUnavailable)
)

// Store is the part of [store.Store] that a Pool uses.
type Store interface {
	GrantLease(ctx context.Context, id clientv3.LeaseID, ttl time.Duration) (time.Duration, error)
	Lease(ctx context.Context, id clientv3.LeaseID, opts ...clientv3.LeaseOption) (store.LeaseState, error)
	Renew(ctx context.Context, id clientv3.LeaseID, keys []string, read func([]store.Read)) (store.Keepalive, error)
	Read(ctx context.Context, keys ...string) ([]store.Read, error)
	Write(ctx context.Context, began time.Time, ch *store.Change) (out store.Outcome, unknown bool, err error)
	Explain(err error) error
}

// Config sets up a Pool.
type Config struct {
	Prefix     string // what every key that is reserved begins with
	GuardDir   string // what the guard keys begin with
	TTL        time.Duration
	RenewEvery time.Duration
	Store      Store
	Hedger     *hedge.Hedger
	Life       context.Context // its end stops the renewals
	Tasks      *task.Group
}

// A Pool is the leases of one Client.
type Pool struct {
	cfg   Config
	born  time.Time
	owner int64

	mu      sync.Mutex // guards the leases and their reservations too; no Holder is called, and no request made, under it
	leases  map[*lease]struct{}
	idle    []*lease // those with no key reserved, longest idle first
	shared  []*lease // those that take further reservations
	overdue int      // those whose renewals etcd is not answering
	trim    *time.Timer

	sharers, loners list.List // of *waiter, in order; none could be served now
	servedAt        time.Time
	creating        int
	resting         int                // slow lease grants that still count against maxCreating
	unanswered      []clientv3.LeaseID // of lease grants that failed, and may yet be applied
	failure         error              // of the latest lease grant

	lapsing []*lapsing
}

type waiter struct {
	keys  []string
	share bool
	done  chan struct{}
	got   *Reservation
	err   error
}

// NewPool does no I/O.
func NewPool(cfg Config) *Pool {
	return &Pool{cfg: cfg, born: time.Now(), owner: 1 + rand.Int64N(1<<(63-ownerShift)-1), leases: map[*lease]struct{}{}}
}

func (p *Pool) newID() clientv3.LeaseID {
	return clientv3.LeaseID(p.owner<<ownerShift | rand.Int64N(1<<ownerShift))
}

// Rival tells the Pools apart that leases come from, well enough to estimate their number. It is 0 for this Pool.
func (p *Pool) Rival(id int64) int32 { return int32(id>>ownerShift ^ p.owner) }

// Len counts the leases that are being renewed.
func (p *Pool) Len() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.leases)
}

// Close lets go of the leases and their timers, once the Pool's life has ended. Reservations can still be dropped.
func (p *Pool) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.idle = nil
	for l := range p.leases {
		l.stop()
	}
	if p.trim != nil {
		p.trim.Stop()
	}
}

// Shares reports whether one of the keys is reserved on a shared lease.
func (p *Pool) Shares(keys []string) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.ContainsFunc(p.shared, func(l *lease) bool { return l.reservesAny(keys) })
}

// Reserve finds a lease on which nobody else may put these keys. Without share, it has no other keys either. The caller
// must end the reservation, by Drop or Detach.
//
// If there is none to be had, the caller waits its turn for a new lease, or for one that falls idle first.
func (p *Pool) Reserve(ctx context.Context, keys []string, share bool) (*Reservation, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if r := p.place(keys, share); r != nil {
		return r, nil
	}
	w, queue, began := &waiter{keys: keys, share: share, done: make(chan struct{})}, &p.loners, time.Now()
	if share {
		queue = &p.sharers
	}
	defer queue.Remove(queue.PushBack(w))
	p.grow()
	for left := hedge.Timeout; left > 0 && ctx.Err() == nil; left = hedge.Timeout - min(time.Since(began), time.Since(p.servedAt)) {
		p.mu.Unlock()
		task.Await(ctx, w.done, left)
		if p.mu.Lock(); w.got != nil || w.err != nil {
			return w.got, w.err
		}
	}
	switch {
	case p.failure != nil:
		return nil, p.failure
	case p.overdue > 0 && p.cfg.Hedger.Silence(began) < time.Since(began):
		return nil, errBehind
	default:
		return nil, hedge.ErrNoAnswer
	}
}

// The caller of each of the following holds p.mu.

// place reserves the keys if it can do so at once. The lease that was used last is used again, so the others stay idle.
func (p *Pool) place(keys []string, share bool) *Reservation {
	if share && p.doublesUp() {
		var least *lease
		for _, l := range p.shared {
			if !l.reservesAny(keys) && (least == nil || len(l.keys) < len(least.keys)) {
				least = l
			}
		}
		if least == nil {
			return nil
		}
		return least.reserve(keys)
	}
	if len(p.idle) == 0 {
		return nil
	}
	l := p.idle[len(p.idle)-1]
	p.idle, l.idleSince = p.idle[:len(p.idle)-1], time.Time{}
	if share {
		p.shared = append(p.shared, l)
	}
	return l.reserve(keys)
}

// doublesUp reports whether those who may share must: there are enough shared leases, or etcd is giving no more.
func (p *Pool) doublesUp() bool {
	return len(p.shared) == maxShared || len(p.shared) > 0 && len(p.idle) == 0 && (p.overdue+p.resting > 0 || p.failure != nil)
}

// dispatch serves the waiters that can be served.
func (p *Pool) dispatch() {
	for _, queue := range []*list.List{&p.sharers, &p.loners} {
		for next := queue.Front(); next != nil; {
			e, w := next, next.Value.(*waiter)
			next = e.Next()
			if w.got = p.place(w.keys, w.share); w.got != nil {
				p.servedAt = time.Now()
				queue.Remove(e)
				close(w.done)
			} else if !w.share || !p.doublesUp() { // It lacks a lease, and so do those behind it.
				break
			}
		}
	}
	p.grow()
}

// refuse ends every wait with an error that no retry can mend.
func (p *Pool) refuse(err error) {
	for _, queue := range []*list.List{&p.sharers, &p.loners} {
		for queue.Len() > 0 {
			w := queue.Remove(queue.Front()).(*waiter)
			w.err = err
			close(w.done)
		}
	}
}

// file puts a lease where it belongs, after a reservation on it has ended.
func (p *Pool) file(l *lease) {
	switch {
	case l.ctx.Err() != nil:
	case l.retired && l.owned == 0:
		l.stop()
	case len(l.keys) == 0:
		p.withdraw(l)
		p.idle, l.idleSince = append(p.idle, l), time.Now()
		if p.trim == nil {
			p.trim = time.AfterFunc(task.Jitter(trimEvery), p.trimIdle)
		}
	}
	p.dispatch()
}

// withdraw keeps new reservations off a lease, until it is filed as idle.
func (p *Pool) withdraw(l *lease) {
	same := func(other *lease) bool { return other == l }
	if p.shared = slices.DeleteFunc(p.shared, same); !l.idleSince.IsZero() {
		p.idle, l.idleSince = slices.DeleteFunc(p.idle, same), time.Time{}
	}
}

func unavailable(err error) bool { return errors.Is(err, hedge.ErrUnavailable) }
