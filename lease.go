package etcdlock

import (
	"context"
	"errors"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	maxSpareLeases = 512
	// maxLeaseTTLs retires a lease from reuse. That bounds the life of a stray record, which a resend inside the etcd
	// client could attach to it unseen.
	maxLeaseTTLs = 3
	// maxLeaseRequests bounds the lease grants and revocations under way, which etcd cannot combine. It also
	// bounds the logins, at 66 ms of etcd's CPU each, when a burst meets an expired auth token.
	maxLeaseRequests = 32
	// revokeWait is how long a call stays to see its revocation through, even after its context has ended.
	revokeWait = 100 * time.Millisecond
)

// A lease carries one lock at a time, and has one owner at a time: an acquire, a Lock or the pool.
type lease struct {
	id        clientv3.LeaseID
	ttl       time.Duration // as etcd granted it, which may be more than was asked
	born      time.Time
	confirmed time.Time // read before sending the latest grant or renewal that counted
	used      bool      // it has been a spare
	doubt     bool      // it was in an unanswered request, which may put a record on it at any time
}

// validUntil keeps a tenth of the TTL in hand, for clocks that run at different rates and timers that fire late.
func (l lease) validUntil() time.Time { return l.confirmed.Add(l.ttl / 10 * 9) }

func (l lease) expired(now time.Time) bool { return elapsed(l.validUntil(), now) >= 0 }

func (l lease) reusable(now time.Time, renewEvery time.Duration) bool {
	return !l.doubt && elapsed(l.confirmed, now) < renewEvery && elapsed(l.born, now)/maxLeaseTTLs < l.ttl
}

// elapsed believes whichever clock shows more: the monotonic one stops while the machine is suspended, and the wall
// clock can be set back.
func elapsed(from, to time.Time) time.Duration {
	return max(to.Sub(from), to.Round(0).Sub(from.Round(0)))
}

// leasePool keeps the leases of clean releases and refusals for the next grants. Nobody renews them, so they lapse
// when the Client is idle.
type leasePool struct {
	slots chan struct{}

	mu     sync.Mutex
	spares []lease
}

// spareLease takes a lease from the pool, if one is wanted and the pool has one that is fit.
func (c *Client) spareLease(wanted bool) (lease, bool) {
	p := &c.leases
	p.mu.Lock()
	defer p.mu.Unlock()
	for now := time.Now(); wanted && len(p.spares) > 0; {
		l := p.spares[len(p.spares)-1]
		p.spares = p.spares[:len(p.spares)-1]
		if l.reusable(now, c.cfg.RenewEvery) {
			l.used = true
			return l, true
		}
	}
	return lease{}, false
}

// takeLease returns a spare lease, if reuse allows and there is one, and otherwise a new one.
func (c *Client) takeLease(ctx context.Context, reuse bool) (lease, error) {
	if l, ok := c.spareLease(reuse); ok {
		return l, nil
	}
	return inLeaseSlot(ctx, c, func(began int64) (lease, error) {
		// In a burst, earlier callers have finished with theirs by now. In an outage, a spare would start the wait anew.
		if l, ok := c.spareLease(reuse && c.silence(began) < c.patience()); ok {
			return l, nil
		}
		// The copies of a slow request leave empty leases, which lapse. Choosing the ID here would avoid them, but a late
		// attempt could then bring a revoked lease back to life.
		return ask(ctx, c, began, c.sendLeaseGrant)
	})
}

func (c *Client) sendLeaseGrant(ctx context.Context) (lease, error) {
	sent := time.Now()
	resp, err := c.etcd.Grant(ctx, int64(c.cfg.TTL/time.Second))
	if err != nil {
		return lease{}, err
	}
	return lease{id: resp.ID, ttl: time.Duration(resp.TTL) * time.Second, born: sent, confirmed: sent}, nil
}

// returnLease takes back a lease that no lock needs any more.
func (c *Client) returnLease(l lease) {
	p := &c.leases
	p.mu.Lock()
	keep := !l.doubt && len(p.spares) < maxSpareLeases
	if keep {
		p.spares = append(p.spares, l)
	}
	p.mu.Unlock()
	if !keep {
		c.revoke(l)
	}
}

// revoke removes any record on the lease, and voids any request that is still on its way with it. If etcd is slow to
// answer, it goes on in the background until the lease would have lapsed anyway, or shortly after Close.
func (c *Client) revoke(l lease) {
	ctx, done := context.WithTimeout(context.Background(), l.ttl)
	stop := context.AfterFunc(c.life, func() {
		if sleep(ctx, closeGrace) {
			done()
		}
	})
	c.spawn(func() {
		defer done()
		defer stop()
		for err := errNoAnswer; errors.Is(err, ErrUnavailable) && ctx.Err() == nil; {
			_, err = inLeaseSlot(ctx, c, func(began int64) (*clientv3.LeaseRevokeResponse, error) {
				return ask(ctx, c, began, func(ctx context.Context) (*clientv3.LeaseRevokeResponse, error) {
					return c.etcd.Revoke(ctx, l.id)
				})
			})
		}
	})
	sleep(ctx, revokeWait)
}

// inLeaseSlot runs request within maxLeaseRequests, and tells it when the wait began. That wait needs no timer: those
// ahead give up first.
func inLeaseSlot[T any](ctx context.Context, c *Client, request func(began int64) (T, error)) (T, error) {
	began := c.clock()
	select {
	case c.leases.slots <- struct{}{}:
		defer func() { <-c.leases.slots }()
		return request(began)
	case <-ctx.Done():
		var none T
		return none, errNoAnswer
	}
}
