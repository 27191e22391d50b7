package etcdlock

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/lease"
	"github.com/etcdlock/etcdlock/internal/store"
	"github.com/etcdlock/etcdlock/internal/task"
)

// watchAfter is how long a lock is held before its records are watched. The delay spares short holds the cost of a
// watch, and still leaves time for two round trips, so that a removal is reported within 250 ms.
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
		stop := l.client.watches.Subscribe(key, l.token.Load(), func(bool) { l.client.tasks.Go(func() { l.recheck(key) }) })
		l.mu.Lock()
		if l.ctx.Err() == nil {
			l.unwatch = append(l.unwatch, stop)
		} else {
			stop()
		}
		l.mu.Unlock()
	}
}

// recheck reads a record that may have changed. If the read fails, the next renewal makes up for it.
func (l *Lock) recheck(key string) {
	ctx, cancel := context.WithCancel(l.client.life) // The lock's own context would put the read in the acquire's trace.
	defer cancel()
	defer context.AfterFunc(l.ctx, cancel)()
	if reads, err := l.client.store.Read(ctx, key); err == nil {
		l.client.leases.Check([]string{key}, reads)
	}
}

// Renew extends a grant by its lease's TTL, once, and returns the time until which the grant can be trusted. It works
// from any process, and only if the name, holder and token all match the record: otherwise the error matches [ErrLost].
//
// Renew is meant for grants from [Lock.Detach], since a [Lock] renews itself. A grant that was not detached may share
// its lease with other locks, which Renew must not keep alive. If the lease is shared, Renew extends nothing, and
// returns the time until which the grant can still be trusted.
func (c *Client) Renew(ctx context.Context, g Grant) (validUntil time.Time, err error) {
	if err := g.check(); err != nil {
		return time.Time{}, err
	}
	if c.etcd.ActiveConnection() == nil {
		return time.Time{}, errNoConnection
	}
	err = c.call(ctx, "renew", g.Name, func(ctx context.Context) error {
		for began := time.Now(); ; {
			validUntil, err = c.renewGrant(ctx, g)
			if !errors.Is(err, store.ErrOldLeader) || time.Since(began) > hedge.Timeout ||
				!task.Sleep(ctx, task.Jitter(c.store.Hedger.Delay/3)) {
				return err
			}
		}
	})
	c.events.add(Event{Kind: renewalKind(err), Grant: g, Err: err})
	return validUntil, err
}

// renewGrant makes one attempt. It must read the record before the keepalive, because only the record has the lease's ID.
func (c *Client) renewGrant(ctx context.Context, g Grant) (time.Time, error) {
	term, key := lease.Begin(), c.Key(g.Name)
	reads, err := c.store.Read(ctx, key)
	if err != nil {
		return time.Time{}, err
	}
	read := reads[0]
	if grantOf(g.Name, read.Found) != g {
		return time.Time{}, g.whyLost(read.Found)
	}
	id := clientv3.LeaseID(read.Found.Lease)
	state, err := c.store.Lease(ctx, id)
	if err == nil {
		err = state.Judge(read.Term)
	}
	var shared bool
	if err == nil {
		shared, err = c.carriesAnother(ctx, id, state.Keys, key)
	}
	if err == nil && !shared {
		if state, err = c.store.KeepAlive(ctx, id); err == nil {
			err = state.Judge(read.Term)
		}
	}
	term.From, term.TTL = term.From.Add(min(state.Left-state.TTL, 0)), state.TTL
	switch {
	case errors.Is(err, store.ErrGone):
		return time.Time{}, lost(err)
	case err != nil:
		return time.Time{}, err
	case term.Over() && shared:
		return time.Time{}, fmt.Errorf("%w: its lease is running out, and is not renewed because it carries other locks", ErrUnavailable)
	case term.Over():
		return time.Time{}, fmt.Errorf("%w: the renewal was answered too late to count", ErrUnavailable)
	}
	return term.ValidUntil(), nil
}

// carriesAnother reports whether a lease has a record other than the given record. etcd's list of a lease's keys may be
// out of date, so the listed keys are read.
func (c *Client) carriesAnother(ctx context.Context, id clientv3.LeaseID, listed []string, record string) (bool, error) {
	others := slices.DeleteFunc(listed, func(key string) bool { return key == record || !isRecord(c.cfg.Prefix, key) })
	if len(others) == 0 {
		return false, nil
	}
	reads, err := c.store.Read(ctx, others...)
	return slices.ContainsFunc(reads, func(read store.Read) bool { return read.On(id) }), err
}
