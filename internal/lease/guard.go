package lease

// A request that went unanswered may be applied at any later time. Revoking its lease would void it, but ending a lease
// is what etcd is slowest at, and would end the other locks on it. So every request that puts a key also compares the
// version of its lease's guard key with a bound, and raising that version to the bound voids it.

import (
	"context"
	"errors"
	"math"
	"slices"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/store"
	"github.com/etcdlock/etcdlock/internal/task"
)

// An epoch is the requests on one lease that have the same bound.
type epoch struct {
	bound    int64
	requests sync.WaitGroup // those that have been neither answered nor given up
	void     bool           // one has an unknown outcome; guarded by the Pool's mutex

	raised   chan struct{} // closed when revision is set
	revision int64         // none of the requests is applied after it, and no later one on their keys before
}

func newEpoch(bound int64) *epoch { return &epoch{bound: bound, raised: make(chan struct{})} }

// guardBelow holds until the guard is raised to bound. An absent key has version 0.
func (l *lease) guardBelow(bound int64) clientv3.Cmp {
	return clientv3.Compare(clientv3.Version(l.guard), "<", bound)
}

// Void treats the Reservation's request, if any, as one with an unknown outcome, though it was answered: the etcd client and
// proxies resend requests unseen. Call it before Drop.
func (r *Reservation) Void() {
	r.lease.pool.mu.Lock()
	defer r.lease.pool.mu.Unlock()
	if r.epoch != nil {
		r.void()
	}
}

// void sees to it that the guard is raised past the Reservation's request. The caller holds the Pool's mutex.
func (r *Reservation) void() {
	l := r.lease
	r.unknown, r.epoch.void = true, true
	if !l.raising {
		l.raising = true
		l.cleanUp(l.raiseGuard)
	}
}

// raiseGuard ends each epoch that is void. New requests get the next bound first, and the guard is raised only when the
// older ones are over, so no live request meets it. One raise serves every unknown outcome of its epoch.
func (l *lease) raiseGuard(ctx context.Context) {
	p := l.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	for l.epoch.void {
		e := l.epoch
		l.epoch = newEpoch(e.bound + 1)
		p.mu.Unlock()
		e.requests.Wait()
		revision, raised := l.raise(ctx, e.bound)
		if p.mu.Lock(); !raised { // Then no later request may come at all.
			revision = math.MaxInt64 - 1
			l.retire()
		}
		e.revision = revision
		close(e.raised)
	}
	l.raising = false
}

// raise compares the version, so that its own late attempts raise nothing.
func (l *lease) raise(ctx context.Context, bound int64) (revision int64, raised bool) {
	ch := &store.Change{
		If:  []clientv3.Cmp{clientv3.Compare(clientv3.Version(l.guard), "=", bound-1)},
		Put: []store.Entry{{Key: l.guard}}, Lease: l.id, Else: []string{l.guard},
	}
	reached := func(guard *mvccpb.KeyValue) bool { return guard != nil && guard.Version >= bound }
	for {
		out, _, err := l.put(ctx, time.Now(), ch)
		switch {
		case err == nil: // A lower version means that somebody has deleted the guard, or restored an older one.
			return out.Revision, out.Wrote || slices.ContainsFunc(out.Found, reached)
		case errors.Is(err, ErrEnded):
			return 0, false
		case !unavailable(err): // Such as no space, which etcd also says of the write that it applied last.
			if reads, err := l.pool.cfg.Store.Read(ctx, l.guard); err == nil && reached(reads[0].Found) {
				return reads[0].Revision, true
			}
			l.pool.mu.Lock() // Each further request on the lease would only add to the wait.
			l.pool.withdraw(l)
			l.pool.dispatch()
			l.pool.mu.Unlock()
		}
		if !l.pauseAfter(ctx, err) {
			return 0, false
		}
	}
}

// clear deletes the keys from the lease: as put at the revision token, or by any attempt if the outcome is unknown. No
// delete may hit the key of a later Reservation, however late it is applied. So each is bounded, by a revision or by the
// guard, and the keys stay reserved until that bound has passed. If that takes over a TTL, the lease's end will have to
// do it.
func (r *Reservation) clear(ctx context.Context, token int64) {
	l, e, cfg := r.lease, r.epoch, &r.lease.pool.cfg
	defer time.AfterFunc(cfg.TTL, l.retireNow).Stop()
	if r.unknown {
		for !task.Await(ctx, e.raised, cfg.RenewEvery) && ctx.Err() == nil {
			r.deleteEarly(ctx)
		}
		if ctx.Err() != nil {
			return
		}
		token = e.revision
	}
	r.persist(ctx, func(key string) clientv3.Cmp { return clientv3.Compare(clientv3.ModRevision(key), "<", token+1) })
}

// deleteEarly frees the names without waiting for the raise, which may need replies or space that etcd does not give. Once
// the guard is raised it does nothing.
func (r *Reservation) deleteEarly(ctx context.Context) {
	_ = r.deleteKeys(ctx, func(string) clientv3.Cmp { return r.lease.guardBelow(r.epoch.bound) })
}

// deleteBeforeRaise makes an early delete one of the epoch's requests, until it is answered or slow. The caller has one of
// its own under way.
func (r *Reservation) deleteBeforeRaise() {
	r.epoch.requests.Add(1)
	over := sync.OnceFunc(r.epoch.requests.Done)
	slow := time.AfterFunc(r.lease.pool.cfg.Hedger.Delay, over)
	r.lease.cleanUp(func(ctx context.Context) {
		r.deleteEarly(ctx)
		slow.Stop()
		over()
	})
}

// clearCopies follows a Detach, after which nobody sweeps the lease, however long another process renews it. Once the guard
// is raised, it deletes what a late attempt put after the grant's release, and any key of an earlier Reservation.
func (r *Reservation) clearCopies(ctx context.Context) {
	select {
	case <-r.epoch.raised:
	case <-ctx.Done():
		return
	}
	newerThan := func(revision int64) func(string) clientv3.Cmp {
		return func(key string) clientv3.Cmp { return clientv3.Compare(clientv3.ModRevision(key), ">", revision) }
	}
	r.persist(ctx, newerThan(r.token))
	strays, err := r.lease.strays(ctx)
	for err != nil && r.lease.pauseAfter(ctx, err) {
		strays, err = r.lease.strays(ctx)
	}
	(&Reservation{lease: r.lease, keys: strays}).persist(ctx, newerThan(0))
}
