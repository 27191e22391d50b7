package lease

// Records move to a lease that the Client does not renew when they must outlast this process: for a minimum hold, or for
// a grant that is detached.

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/store"
)

const (
	// maxDetached is how many detached grants are remembered, so that their leases can be used again.
	maxDetached = 10_000
	// lookAt is how many remembered grants one Detach reads, to find a lease that is empty.
	lookAt = 32
)

// A lapsing lease is for the minimum holds that end in about the same second.
type lapsing struct {
	ends    time.Time   // at the earliest
	missing atomic.Bool // etcd does not have it, so no further call may be given it
	made    chan struct{}
	id      clientv3.LeaseID // these two are set before made is closed
	err     error
}

// Lapsing returns a lease that is never renewed, and that ends at until or up to 2 s later. The slack lets minimum
// holds that end in the next second share the lease. If etcd turns out not to have the lease, the caller must call the
// returned function, so that the next call makes a new lease.
func (m *Manager) Lapsing(ctx context.Context, until time.Time) (clientv3.LeaseID, func(), error) {
	m.mu.Lock()
	now := time.Now()
	m.lapsing = slices.DeleteFunc(m.lapsing, func(l *lapsing) bool { return l.ends.Before(now) || l.missing.Load() })
	i := slices.IndexFunc(m.lapsing, func(l *lapsing) bool { return !l.ends.Before(until) && l.ends.Sub(until) < 2*time.Second })
	if i < 0 {
		ttl := max(until.Sub(now)-1, 0).Truncate(time.Second) + 2*time.Second
		l := &lapsing{ends: now.Add(ttl), made: make(chan struct{})}
		i, m.lapsing = len(m.lapsing), append(m.lapsing, l)
		m.cfg.Tasks.Go(func() { // The lease is shared, so making it must not fail because this caller leaves.
			granted, err := m.cfg.Store.GrantLease(context.WithoutCancel(ctx), ttl)
			l.id, l.err = granted.ID, err
			l.missing.Store(err != nil)
			close(l.made)
		})
	}
	l := m.lapsing[i]
	m.mu.Unlock()

	if err := m.await(ctx, now, l.made); err != nil {
		return 0, nil, err
	}
	return l.id, func() { l.missing.Store(true) }, l.err
}

// Detached is a lease for one detached grant at a time.
type Detached struct {
	ID   clientv3.LeaseID
	Term Term
	If   []clientv3.Cmp // for the move to the lease: its earlier record, if it had one, has not come back

	keys    []string // the record and any note of the grant that it carried last
	ttl     time.Duration
	aliveAt time.Time // when it was last known to exist
	empty   bool      // a read has shown that its record left it
}

// ForDetach returns a lease with a whole TTL and no record, which no other call will be given until it is handed to Reuse.
func (m *Manager) ForDetach(ctx context.Context, ttl time.Duration) (*Detached, error) {
	if d := m.claimEmpty(ctx, ttl); d != nil && m.refresh(ctx, d) {
		d.If = []clientv3.Cmp{clientv3.Compare(clientv3.LeaseValue(d.keys[0]), "!=", d.ID)}
		return d, nil
	}
	d := &Detached{Term: Begin(), ttl: ttl}
	granted, err := m.cfg.Store.GrantLease(ctx, ttl)
	d.ID, d.Term.From, d.Term.TTL = granted.ID, granted.Sent, granted.TTL
	return d, err
}

// Reuse notes that a grant's keys have moved to the lease. ForDetach may return the lease again once those keys have left it.
func (m *Manager) Reuse(d *Detached, keys []string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.detached = append(m.detached, &Detached{ID: d.ID, keys: keys, ttl: d.ttl, aliveAt: d.Term.From})
	m.detached = m.detached[max(len(m.detached)-maxDetached, 0):]
}

// claimEmpty takes a lease whose record has left it. If no lease is known to be empty, it reads the records of the leases
// that were checked longest ago. It must not check with a keepalive, which would keep an abandoned grant alive for ever.
func (m *Manager) claimEmpty(ctx context.Context, ttl time.Duration) *Detached {
	m.mu.Lock()
	defer m.mu.Unlock()
	if d := m.takeEmpty(ttl); d != nil {
		return d
	}
	var looking []*Detached
	var records []string
	m.detached = slices.DeleteFunc(m.detached, func(d *Detached) bool {
		take := d.ttl == ttl && len(looking) < lookAt
		if take {
			looking, records = append(looking, d), append(records, d.keys[0])
		}
		return take
	})
	if len(looking) == 0 {
		return nil
	}
	m.mu.Unlock()
	reads, _ := m.cfg.Store.ReadForSweep(ctx, records...) // A failure gives no reads, so ForDetach makes a new lease.
	m.mu.Lock()
	for i, read := range reads {
		if looking[i].empty = !read.On(looking[i].ID); !looking[i].empty {
			looking[i].aliveAt = time.Now()
		}
	}
	m.detached = append(m.detached, looking...)
	return m.takeEmpty(ttl)
}

// takeEmpty prefers the newest, so that leases which are not needed lapse. The caller holds m.mu.
func (m *Manager) takeEmpty(ttl time.Duration) *Detached {
	m.detached = slices.DeleteFunc(m.detached, func(d *Detached) bool { return d.empty && time.Since(d.aliveAt) > d.ttl/10*9 })
	for i, d := range slices.Backward(m.detached) {
		if d.empty && d.ttl == ttl {
			m.detached = slices.Delete(m.detached, i, i+1)
			return d
		}
	}
	return nil
}

// refresh gives an empty lease a whole TTL, and deletes any note that its last grant left on it. As in a renewal, the
// keepalive counts only if a read shows no newer raft term.
func (m *Manager) refresh(ctx context.Context, d *Detached) bool {
	d.Term = Begin()
	reads, err := m.cfg.Store.ReadForSweep(ctx, d.keys...)
	if err != nil || reads[0].On(d.ID) {
		return false
	}
	keepalive, err := m.cfg.Store.KeepAlive(ctx, d.ID)
	if err != nil || keepalive.Judge(reads[0].Term) != nil {
		return false
	}
	d.Term.TTL = keepalive.TTL
	if i := slices.IndexFunc(reads, func(read store.Read) bool { return read.On(d.ID) }); i >= 0 {
		_, _, err = m.cfg.Store.Write(ctx, time.Now(), Delete(reads[i].Found))
	}
	return err == nil
}
