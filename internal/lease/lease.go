package lease

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// A Term is the time for which etcd has promised to keep a lease.
type Term struct {
	From time.Time     // read before sending the grant or renewal
	TTL  time.Duration // as etcd granted it, which may be more than was asked
}

// ValidUntil keeps a tenth of the TTL in hand, for clocks that run at different rates and timers that fire late.
func (t Term) ValidUntil() time.Time { return t.From.Add(t.TTL / 10 * 9) }

// Over reports whether ValidUntil has come.
func (t Term) Over(now time.Time) bool { return elapsed(t.ValidUntil(), now) >= 0 }

// elapsed believes whichever clock shows more: the monotonic one stops while the machine is suspended, and the wall
// clock can be set back.
func elapsed(from, to time.Time) time.Duration {
	return max(to.Sub(from), to.Round(0).Sub(from.Round(0)))
}

// A lease is renewed until its context ends. The fields below that are guarded by the Pool's mutex, which the callers of
// the methods in this file hold.
type lease struct {
	pool   *Pool
	id     clientv3.LeaseID
	guard  string
	ctx    context.Context
	cancel context.CancelFunc

	term            atomic.Pointer[Term] // may also be read without the mutex
	extendedAt      time.Time            // when the term was learnt
	expiry, renewal *time.Timer
	renewed         chan struct{} // if not nil, closed by the next renewal
	failure         error         // of the latest renewal
	err             error         // why its holders lost it
	auditing        bool          // records that did not fit in a renewal are being read

	keys      map[string]struct{} // those that are reserved
	owned     int                 // reservations that their callers have yet to end
	held      map[*Reservation]struct{}
	idleSince time.Time // zero unless it is among the Pool's idle leases
	retired   bool      // it takes no more reservations, and ends with the last that is owned

	epoch   *epoch
	raising bool

	droppedAt, sweepAt time.Time // the latest end of a reservation, and the next sweep; zero until the first
}

func (p *Pool) guardKey(id clientv3.LeaseID) string {
	return fmt.Sprintf("%s%016x", p.cfg.GuardDir, id)
}

func (p *Pool) newLease(id clientv3.LeaseID, term Term) *lease {
	l := &lease{
		pool: p, id: id, guard: p.guardKey(id), extendedAt: time.Now(),
		keys: map[string]struct{}{}, held: map[*Reservation]struct{}{}, epoch: newEpoch(1),
	}
	l.term.Store(&term)
	l.ctx, l.cancel = context.WithCancel(p.cfg.Life)
	if l.ctx.Err() == nil {
		p.leases[l] = struct{}{}
		l.expiry = time.AfterFunc(time.Until(term.ValidUntil()), l.expire)
		l.renewal = time.AfterFunc(l.untilRenewal(), l.startRenewal)
	}
	return l
}

// check ends the lease if it is past its deadline, and says why it can no longer be trusted, if so. That holds for one whose
// renewals have stopped too: its holders may not have heard of that yet.
func (l *lease) check() error {
	now, term := time.Now(), l.term.Load()
	if l.err != nil || !term.Over(now) {
		return l.err
	}
	why := fmt.Sprintf("no renewal succeeded for %v", elapsed(term.From, now).Round(time.Millisecond))
	if l.failure != nil {
		why += ": " + l.failure.Error()
	}
	l.lose(lossError(why))
	return lossError(why)
}

// A lossError is text alone, so that a loss matches none of the failures that led to it.
type lossError string

func (e lossError) Error() string { return string(e) }

// lose ends the lease and tells its holders, from a goroutine that holds none of their mutexes.
func (l *lease) lose(err error) {
	if l.ctx.Err() != nil {
		return
	}
	holders := l.holders()
	l.err = err
	l.stop()
	l.pool.cfg.Tasks.Go(func() {
		for _, h := range holders {
			h.Lost(err)
		}
	})
}

func (l *lease) holders() []Holder {
	holders := make([]Holder, 0, len(l.held))
	for r := range l.held {
		holders = append(holders, r.holder)
	}
	return holders
}

// stop ends the renewals for good, and so leaves the lease to lapse.
func (l *lease) stop() {
	p := l.pool
	l.cancel()
	l.expiry.Stop()
	l.renewal.Stop()
	delete(p.leases, l)
	p.withdraw(l)
	l.setFailure(nil)
	p.grow()
}

// retire ends a lease that cannot be kept clean, but not under the locks that it carries.
func (l *lease) retire() {
	l.retired = true
	l.pool.withdraw(l)
	l.pool.file(l)
}

func (l *lease) setFailure(err error) {
	if unavailable(l.failure) {
		l.pool.overdue--
	}
	if l.failure = err; unavailable(err) {
		l.pool.overdue++
	}
}

func (l *lease) reservesAny(keys []string) bool {
	return slices.ContainsFunc(keys, func(key string) bool { _, reserved := l.keys[key]; return reserved })
}

func (l *lease) reserve(keys []string) *Reservation {
	for _, key := range keys {
		l.keys[key] = struct{}{}
	}
	l.owned++
	return &Reservation{lease: l, keys: keys}
}
