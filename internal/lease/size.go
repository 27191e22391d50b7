package lease

// How a Pool grows and shrinks.

import (
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/store"
	"github.com/etcdlock/etcdlock/internal/task"
)

const (
	// maxCreating bounds the lease grants under way. In a burst most callers are then served by leases that come back.
	maxCreating = 4
	// In a Pool with more than fewLeases, one that took over slowGrant keeps its place among those for restAfter more. That
	// is well under hedge.Timeout, after which a queue that has not moved gives up.
	fewLeases, slowGrant, restAfter = 8, 500 * time.Millisecond, 3 * time.Second
	// One idle lease is let go each trimEvery, and the last after idleLife. Too many for that go faster, up to one each
	// fastestTrim.
	trimEvery, idleLife, fastestTrim = 30 * time.Second, 10 * time.Minute, 100 * time.Millisecond
)

// grow starts the lease grants that the waiters need. It starts none while renewals are behind, so that an etcd that
// cannot carry more leases fails the newcomers rather than the holders. The caller holds p.mu.
func (p *Pool) grow() {
	wanted := p.loners.Len() + min(p.sharers.Len(), maxShared-len(p.shared))
	for ; p.creating < min(wanted, maxCreating-p.resting) && p.overdue == 0 && p.cfg.Life.Err() == nil; p.creating++ {
		id := p.newID()
		if n := len(p.unanswered); n > 0 { // However long the outage, its retries leave no leases behind to lapse.
			id, p.unanswered = p.unanswered[n-1], p.unanswered[:n-1]
		}
		p.cfg.Tasks.Go(func() { p.create(id) })
	}
}

func (p *Pool) create(id clientv3.LeaseID) {
	began := time.Now()
	term, err := p.grant(p.cfg.Life, id)
	if unavailable(err) {
		task.Sleep(p.cfg.Life, task.Jitter(p.cfg.Hedger.Delay/10))
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.creating--
	if p.failure = nil; err == nil {
		if len(p.leases) >= fewLeases && time.Since(began) > slowGrant {
			p.resting++
			p.cfg.Tasks.Go(p.rest)
		}
		p.file(p.newLease(id, term))
		return
	}
	if !errors.Is(err, ErrEnded) { // The ID may be taken in a stray cluster, whose error has no header to give it away.
		p.unanswered = append(p.unanswered, id)
	}
	if unavailable(err) {
		p.failure = err
		p.dispatch()
	} else {
		p.refuse(err)
	}
}

// rest slows the Pool's growth when etcd is slow. Calls then pile up, and with a lease for each, their renewals would keep
// etcd slow until the holders' ran out.
func (p *Pool) rest() {
	task.Sleep(p.cfg.Life, restAfter)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.resting--
	p.grow()
}

func (p *Pool) grant(ctx context.Context, id clientv3.LeaseID) (Term, error) {
	sent := time.Now()
	ttl, err := p.cfg.Store.GrantLease(ctx, id, p.cfg.TTL)
	if term := (Term{From: sent, TTL: ttl}); err == nil && !term.Over(time.Now()) {
		return term, nil
	} else if err != nil && !errors.Is(err, rpctypes.ErrLeaseExist) {
		return Term{}, err
	}
	// An earlier attempt made it, or the answer took too long. Either way only a renewal tells how long it has left.
	term, err := p.renew(ctx, id, []string{p.guardKey(id)}, func([]store.Read) {})
	if errors.Is(err, ErrGone) || err == nil && term.Over(time.Now()) {
		return Term{}, ErrEnded
	}
	return term, err
}

// trimIdle is the trim timer's.
func (p *Pool) trimIdle() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.idle) > 0 {
		if idle := time.Since(p.idle[0].idleSince); idle >= idleLife || len(p.idle) > 1 && idle >= trimEvery/2 {
			p.idle[0].stop()
		}
	}
	if p.trim = nil; len(p.idle) > 0 {
		share := (idleLife - time.Since(p.idle[0].idleSince)) / time.Duration(len(p.idle))
		p.trim = time.AfterFunc(min(task.Jitter(trimEvery), max(share, fastestTrim)), p.trimIdle)
	}
}
