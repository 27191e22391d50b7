package etcdlock

import (
	"context"
	"errors"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/lease"
	"github.com/etcdlock/etcdlock/internal/task"
	"github.com/etcdlock/etcdlock/internal/watch"
)

// watchAfter spares short holds the cost of a watch, and leaves two round trips in which to tell of a removal in 250 ms.
const watchAfter = 100 * time.Millisecond

// leaseHolder is a Lock as its lease sees it, with methods that Lock should not export.
type leaseHolder Lock

func (r *leaseHolder) Lost(why error) { (*Lock)(r).end(lost(why)) }

func (r *leaseHolder) Renewed(err error) {
	l := (*Lock)(r)
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ctx.Err() == nil {
		l.report(renewalKind(err), err)
	}
}

// watch ends the lock as soon as a record is removed, which a renewal would find only later.
func (l *Lock) watch() {
	for _, key := range l.records {
		stop := l.client.watches.Subscribe(key, int64(l.token), func(e watch.Event) {
			if e.Gap {
				l.client.tasks.Go(func() { l.recheck(key) })
			} else {
				l.end(lost(lease.ErrRemoved))
			}
		})
		l.mu.Lock()
		if l.ctx.Err() == nil {
			l.unwatch = append(l.unwatch, stop)
		} else {
			stop()
		}
		l.mu.Unlock()
	}
}

// recheck reads a record after a gap in the watch. If the read fails, the next renewal makes up for it.
func (l *Lock) recheck(key string) {
	ctx, cancel := context.WithCancel(l.client.life) // The lock's own context would put the read in the acquire's trace.
	defer cancel()
	defer context.AfterFunc(l.ctx, cancel)()
	reads, err := l.client.store.Read(ctx, key)
	if err == nil && !l.reservation.Owns(reads[0].Found, int64(l.token)) {
		l.end(lost(lease.ErrRemoved))
	}
}

// Renew extends a grant by its lease's TTL, once, and returns until when it can be trusted. It works from any process,
// and only if the name, holder and token all match the record: otherwise the error matches [ErrLost]. It is for
// grants that were detached, since a [Lock] renews itself.
func (c *Client) Renew(ctx context.Context, g Grant) (validUntil time.Time, err error) {
	if err := g.check(); err != nil {
		return time.Time{}, err
	}
	err = c.call(ctx, "renew", g.Name, func(ctx context.Context) error {
		for began := time.Now(); ; {
			validUntil, err = c.renewGrant(ctx, g)
			if !errors.Is(err, lease.ErrOldLeader) || time.Since(began) > hedge.Timeout ||
				!task.Sleep(ctx, task.Jitter(c.store.Hedger.Delay/3)) {
				return err
			}
		}
	})
	c.events.add(Event{Kind: renewalKind(err), Grant: g, Err: err})
	return validUntil, err
}

// renewGrant needs the read first, to learn the lease.
func (c *Client) renewGrant(ctx context.Context, g Grant) (time.Time, error) {
	sent := time.Now()
	reads, err := c.store.Read(ctx, recordKey(c.cfg.Prefix, g.Name))
	if err != nil {
		return time.Time{}, err
	}
	read := reads[0]
	if grantOf(g.Name, read.Found) != g {
		return time.Time{}, errNoSuchGrant
	}
	keepalive, err := c.store.KeepAliveOnce(ctx, clientv3.LeaseID(read.Found.Lease))
	if err != nil {
		return time.Time{}, err
	}
	term := lease.Term{From: sent, TTL: keepalive.TTL}
	switch err := lease.Judge(keepalive, read.Term); {
	case errors.Is(err, lease.ErrGone):
		return time.Time{}, lost(err)
	case err != nil:
		return time.Time{}, err
	case term.Over(time.Now()):
		return time.Time{}, fmt.Errorf("%w: the renewal was answered too late to count", ErrUnavailable)
	}
	return term.ValidUntil(), nil
}
