package workload

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/campaign/history"
	"github.com/etcdlock/etcdlock/testbed/campaign/observer"
)

func (a *actor) inspect(c *client) {
	ctx, cancel := a.context()
	defer cancel()
	name := a.pickName()
	call := a.call(ctx, history.OpInspect, history.Grant{Name: name})
	record, err := c.Inspect(ctx, name)
	call.ret.Grant, call.ret.Note = history.Grant(record.Grant), record.Note
	if !record.Since.IsZero() {
		call.ret.Start = a.log.TimeOf(record.Since)
	}
	call.end(err)
}

func (a *actor) list(c *client) {
	ctx, cancel := context.WithTimeout(context.Background(), 4*a.timeout()) // it reads twenty shards
	defer cancel()
	e, grants := history.Event{Op: history.OpList}, c.List(ctx)
	if a.rng.IntN(2) == 0 {
		name := a.pickName()
		e = history.Event{Op: history.OpListPrefix, Prefix: name[:len(name)-a.rng.IntN(2)]}
		grants = c.ListPrefix(ctx, e.Prefix)
	}
	call := a.begin(ctx, e)
	for g, err := range grants {
		if err != nil {
			call.end(err)
			return
		}
		if slices.ContainsFunc(call.ret.Listed, func(seen history.Grant) bool { return seen.Name == g.Name }) {
			a.bugf("%s gave %s twice", e.Op, g.Name)
		}
		call.ret.Listed = append(call.ret.Listed, history.Grant(g))
	}
	call.end(nil)
}

// compare has etcd judge a grant by Client.Cmp.
func (a *actor) compare(c *client, g history.Grant) {
	if a.rng.IntN(8) == 0 {
		g.Token = 0
	}
	a.judge(g, c.Cmp(g.Name, g.Token))
}

func (a *actor) judge(g history.Grant, held clientv3.Cmp) {
	ctx, cancel := a.context()
	defer cancel()
	call := a.call(ctx, history.OpCmp, g)
	get := clientv3.OpGet(observer.RecordKey(g.Name)) // without an operation, the read would not be linearizable
	resp, err := a.cfg.Etcd.Txn(ctx).If(held).Then(get).Else(get).Commit()
	switch {
	case err != nil: // etcd's own, of which the library promises nothing
		err = fmt.Errorf("%w: %s", etcdlock.ErrUnavailable, err.Error())
	case isStray(resp.Header, a.cfg.RightCluster):
		err = etcdlock.ErrUnavailable
	case !resp.Succeeded:
		err = etcdlock.ErrLost
	}
	call.end(err)
}

// follow observes one name after another, and is now and then a slow reader.
func (a *actor) follow(ctx context.Context) {
	for sleep(ctx, 100*time.Millisecond) {
		observing, cancel := context.WithTimeout(ctx, between(a.rng, a.cfg.TTL/2, 3*a.cfg.TTL))
		a.observe(observing, a.client.Load(), a.pickName())
		cancel()
	}
}

func (a *actor) observe(ctx context.Context, c *client, name string) {
	call := a.call(ctx, history.OpObserve, history.Grant{Name: name})
	var last error
	for g, err := range c.Observe(ctx, name) {
		if last != nil && (!isOutage(last) || isOutage(err)) {
			a.bugf("Observe of %s yielded %v, %v after the error %v", name, g, err, last)
		}
		if last = err; err != nil {
			continue
		}
		e, nap := history.Event{Kind: history.Observed, ID: call.ret.ID, Grant: history.Grant(g)}, time.Duration(0)
		if a.rng.IntN(20) == 0 {
			nap = between(a.rng, 0, time.Second)
			e.Until = a.log.Now().Add(nap)
		}
		a.log.Add(e)
		sleep(ctx, nap)
	}
	if ctx.Err() != nil {
		last = nil
	} else if last == nil || isOutage(last) {
		a.bugf("Observe of %s ended by itself, after %v", name, last)
	}
	call.end(last)
}

func isOutage(err error) bool {
	return errors.Is(err, etcdlock.ErrUnavailable) && !outOfTime(err) && !errors.Is(err, etcdlock.ErrClosed)
}
