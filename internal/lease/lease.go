package lease

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/store"
	"github.com/etcdlock/etcdlock/internal/task"
)

// tickEvery is how often a lease looks at the clocks. A timer alone would not notice a suspend.
const tickEvery = 200 * time.Millisecond

// A lease is renewed until its context ends. The Manager's mutex guards all its fields except the first group.
type lease struct {
	manager *Manager
	ttl     time.Duration // as it was asked for
	ctx     context.Context
	cancel  context.CancelFunc
	made    chan struct{} // closed when the lease has an ID, or has failed
	term    atomic.Pointer[Term]

	id         clientv3.LeaseID
	ticker     *time.Timer
	awake      time.Duration // how much of its term this process was seen to be running
	extendedAt time.Time     // when etcd's answer for the current term arrived
	due        chan struct{} // asks for a renewal now; only run's goroutine replaces it
	extended   signal
	failure    error // of the renewal that is under way
	err        error // why it was lost, or never made

	keys      map[string]*Reservation
	hints     map[string]int // by hint key, how many waiters may have put that hint
	idleSince time.Time
	retired   bool // the lease takes no more keys, and ends when its last key is dropped

	sweeper
}

func (l *lease) size() int { return len(l.keys) + len(l.hints) }

func (l *lease) isMain() bool {
	m := l.manager
	i := slices.IndexFunc(m.leases, func(other *lease) bool { return other.ttl == m.cfg.TTL && !other.retired })
	return i >= 0 && m.leases[i] == l
}

func (l *lease) renewEvery() time.Duration { return min(l.manager.cfg.RenewEvery, l.ttl/10*3) }

// run makes the lease, and renews it until it is lost, has long been idle, or the Client is closed.
func (l *lease) run() {
	m := l.manager
	term := Begin()
	granted, err := m.cfg.Store.GrantLease(l.ctx, l.ttl)
	term.From, term.TTL = granted.Sent, granted.TTL
	m.mu.Lock()
	if l.term.Store(&term); err == nil && l.ctx.Err() == nil {
		l.id, l.extendedAt = granted.ID, time.Now()
		l.ticker = time.AfterFunc(untilTick(&term), l.tick)
	} else {
		l.stop(cmp.Or(err, ErrAgain))
	}
	close(l.made)
	m.mu.Unlock()

	for l.ctx.Err() == nil {
		task.Await(l.ctx, l.due, l.renewEvery()-l.term.Load().age())
		l.renew()
	}
}

// renew extends the lease, and also reads the records that locks own. So a lock's deadline advances only while its
// record can be read, and a removal that a watch has missed is still found.
func (l *lease) renew() {
	m := l.manager
	renewal := store.Renewal{Lease: l.id, TTL: l.ttl, Failed: l.renewalFailed}
	m.mu.Lock()
	defer m.mu.Unlock()
	if l.check() != nil || l.ctx.Err() != nil {
		return
	}
	l.dueSince = cmp.Or(l.dueSince, time.Now()) // A sweep is due from now, although it starts only after this renewal.
	for key, r := range l.keys {
		if r.token != 0 && slices.Contains(r.records, key) {
			renewal.Records, renewal.Newest = append(renewal.Records, key), max(renewal.Newest, r.token)
		}
	}
	m.mu.Unlock()

	term := Begin()
	renewed, err := m.cfg.Store.Renew(l.ctx, renewal)
	if err == nil {
		m.Check(renewal.Records, renewed.Reads)
	}

	m.mu.Lock()
	if errors.Is(err, store.ErrGone) {
		l.stop(err)
	}
	if l.check() != nil || err != nil { // An answer after the deadline must not revive the lease.
		return
	}
	term.From, term.TTL = renewed.Sent, renewed.TTL
	l.term.Store(&term)
	l.extendedAt, l.awake = time.Now(), 0
	l.due = make(chan struct{}, 1) // This renewal has served whoever asked for one.
	l.list = true
	l.startSweep()
	l.announce(nil)
}

func (l *lease) renewalFailed(err error) {
	l.manager.mu.Lock()
	defer l.manager.mu.Unlock()
	l.announce(err)
}

// untilTick returns the time to the next tick, or to the term's deadline if that is sooner. All leases tick at the same
// moments, so that a process with many leases wakes no more often than a process with one.
func untilTick(term *Term) time.Duration {
	return min(tickEvery-time.Duration(time.Now().UnixNano())%tickEvery, time.Until(term.ValidUntil()))
}

// tick ends the lease at its deadline, or once it is no longer needed, even while a renewal is stuck.
func (l *lease) tick() {
	m := l.manager
	began := time.Now()
	m.mu.Lock()
	if m.cfg.Store.Closed() {
		l.failure = hedge.ErrConnClosed
		l.cancel()
	}
	// If sweeps keep failing, only the lease's end can remove the keys that they should have deleted.
	l.retired = l.retired || !l.dueSince.IsZero() && time.Since(l.dueSince) > l.ttl
	idle := time.Since(l.idleSince)
	if l.retired && len(l.keys) == 0 || l.size() == 0 && (idle >= mainIdle || idle >= otherIdle && !l.isMain()) {
		l.stop(ErrAgain)
	}
	if term := l.term.Load(); l.check() == nil && m.cfg.Life.Err() == nil {
		l.ticker.Reset(untilTick(term))
		if term.age() > l.renewEvery() { // After a suspend the renewal's own timer is behind.
			task.Poke(l.due)
		}
	}
	m.mu.Unlock()

	runtime.Gosched() // Timers run first. Yield, so that awake counts only ticks in which a renewal could also get the CPU.
	m.mu.Lock()
	defer m.mu.Unlock()
	if time.Since(began) < tickEvery {
		l.awake += tickEvery
	}
}

// The caller of each of the following holds the Manager's mutex.

// announce tells waiting calls and holders of a renewal, or of its failure. It lets go of the mutex to call the holders.
func (l *lease) announce(failure error) {
	l.failure = failure
	l.extended.fire()
	holders := l.holders()
	l.manager.mu.Unlock()
	defer l.manager.mu.Lock()
	for _, h := range holders {
		h.Renewed(failure)
	}
}

// check ends the lease if it is past its deadline, and says why it can no longer be trusted, if so.
func (l *lease) check() error {
	if term := l.term.Load(); l.err == nil && term != nil && term.Over() {
		why := fmt.Sprintf("no renewal succeeded for %v", term.age().Round(time.Millisecond))
		if l.awake < term.age()/2 {
			why += ": this process was paused or too busy"
		} else if l.failure != nil {
			why += ": " + l.failure.Error()
		}
		l.stop(errors.New(why)) // Not wrapped, so that errors.Is on a loss matches none of the failures that led to it.
	}
	return l.err
}

// stop ends the renewals for good, and so leaves the lease to lapse. Its holders are told from a goroutine that holds
// none of their mutexes. Their reservations remain, but the Manager forgets the lease, so a later call treats those
// records as another Client's.
func (l *lease) stop(why error) {
	m := l.manager
	if l.err != nil {
		return
	}
	l.err = why
	l.halt()
	if m.leases = slices.DeleteFunc(m.leases, func(other *lease) bool { return other == l }); len(m.leases) == 0 {
		m.cfg.Tasks.Go(m.cfg.Store.HangUp)
	}
	for _, r := range l.keys {
		r.changed.fire()
	}
	holders := l.holders()
	m.cfg.Tasks.Go(func() {
		for _, h := range holders {
			h.Lost(why)
		}
	})
}

func (l *lease) halt() {
	l.cancel()
	l.extended.fire()
	if l.ticker != nil {
		l.ticker.Stop()
	}
}

func (l *lease) holders() []Holder {
	holders := make([]Holder, 0, len(l.keys))
	for key, r := range l.keys {
		if r.holder != nil && key == r.records[0] {
			holders = append(holders, r.holder)
		}
	}
	return holders
}
