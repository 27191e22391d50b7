package lease

import (
	"context"
	"errors"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// A lapsing lease is never renewed.
type lapsing struct {
	id      clientv3.LeaseID
	ends    time.Time // at the earliest
	granted bool      // guarded by the Pool's mutex
}

// Lapsing returns a lease that lasts until a time, or up to 2 s longer, whatever becomes of this process. The slack lets
// those whose times fall in the next second have the same one.
func (p *Pool) Lapsing(ctx context.Context, until time.Time) (clientv3.LeaseID, error) {
	p.mu.Lock()
	now := time.Now()
	p.lapsing = slices.DeleteFunc(p.lapsing, func(l *lapsing) bool { return l.ends.Before(now) })
	i := slices.IndexFunc(p.lapsing, func(l *lapsing) bool { return !l.ends.Before(until) && l.ends.Sub(until) < 2*time.Second })
	if i < 0 {
		ends := now.Add(wholeSeconds(until.Sub(now)) + time.Second)
		i, p.lapsing = len(p.lapsing), append(p.lapsing, &lapsing{id: p.newID(), ends: ends})
	}
	l, granted := p.lapsing[i], p.lapsing[i].granted
	p.mu.Unlock()
	if granted {
		return l.id, nil
	}
	if _, err := p.cfg.Store.GrantLease(ctx, l.id, wholeSeconds(l.ends.Sub(now))); err != nil &&
		!errors.Is(err, rpctypes.ErrLeaseExist) {
		return 0, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	l.granted = true
	return l.id, nil
}

// Lapsed notes that etcd no longer has a lease that Lapsing returned, so that the next call makes it again.
func (p *Pool) Lapsed(id clientv3.LeaseID) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, l := range p.lapsing {
		l.granted = l.granted && l.id != id
	}
}

// wholeSeconds rounds up, to at least a second.
func wholeSeconds(d time.Duration) time.Duration {
	return max(d-1, 0).Truncate(time.Second) + time.Second
}
