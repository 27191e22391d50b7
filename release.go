package etcdlock

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/store"
	"github.com/etcdlock/etcdlock/internal/task"
)

var errNoSuchGrant = fmt.Errorf("%w: it has no record with this holder and token", ErrLost)

// release is how far a Lock's release has got.
type release struct {
	running   chan struct{} // full while a Release is running; guards the rest
	attempted bool
	done      bool
	result    error
}

// Release ends the lock's context, and then frees the lock. It returns [ErrLost] if the lock had been lost. It may be
// called again, works after [Client.Close], and does nothing after [Lock.Detach].
//
// A ctx that has already ended is ignored, so that a deferred Release works. One that ends during the call ends the
// wait. After any failure the Client goes on trying in the background, and at worst the record goes with its lease.
func (l *Lock) Release(ctx context.Context) error {
	l.end(ErrReleased)
	if ctx.Err() != nil { // Asked only now, since ctx may be the lock's own.
		ctx = context.WithoutCancel(ctx)
	}
	c, r, cause := l.client, &l.release, l.Err()
	if errors.Is(cause, ErrDetached) {
		return nil
	}
	select {
	case r.running <- struct{}{}:
	default: // Only another call's work is given up on, so some call always sees to the record.
		select {
		case r.running <- struct{}{}:
		case <-ctx.Done():
			return c.explain(ctx, "release", label(l.names), hedge.ErrNoAnswer)
		}
	}
	defer func() { <-r.running }()
	if r.done {
		return r.result
	}
	if errors.Is(cause, ErrLost) { // A record may have outlived the deadline, or the loss of another.
		r.done, r.result = true, cause
		task.Await(context.Background(), l.reservation.Drop(int64(l.token), l.takenUntil), clearWait)
		return cause
	}

	revision, err := l.free(ctx)
	var left Token
	if err != nil {
		left = l.token
	}
	cleared := l.reservation.Drop(int64(left), l.takenUntil)
	// A missing record is no loss if an earlier call may have deleted it, or if the lease may have run out since the
	// hold ended.
	if errors.Is(err, ErrLost) {
		if term, _ := l.reservation.Term(); r.attempted || errors.Is(cause, ErrReleased) && term.Over(time.Now()) {
			err = nil
		}
	}
	r.done, r.result = err == nil || errors.Is(err, ErrLost), c.explain(ctx, "release", label(l.names), err)
	if !r.attempted {
		if l.report(releaseKind(err), r.result); errors.Is(cause, ErrReleased) {
			c.queues.Released(l.queue, l.records, revision)
		}
	}
	r.attempted = true
	task.Await(context.Background(), cleared, clearWait)
	return r.result
}

// free deletes the lock's keys, and returns the revision by which they were gone, if they are.
func (l *Lock) free(ctx context.Context) (revision int64, err error) {
	// The lease tells this grant from one with the same token and holder, which a restored etcd could issue.
	ch := &store.Change{If: []clientv3.Cmp{store.OnLease(l.records[0], l.reservation.ID())}, Else: l.records}
	for _, key := range l.records {
		ch.If = append(ch.If, store.HasRevision(key, int64(l.token)))
	}
	if time.Now().Before(l.takenUntil) {
		return 0, l.park(ctx, ch)
	}
	ch.Delete = l.keys()
	return l.client.remove(ctx, ch, l.token)
}

// park sees a minimum hold out. It moves the keys to a lease that ends soon after it, whatever becomes of this process,
// and deletes them on time if the Client is still there.
func (l *Lock) park(ctx context.Context, ch *store.Change) (err error) {
	c := l.client
	if ch.Lease, err = c.leases.Lapsing(ctx, l.takenUntil); err != nil {
		return err
	}
	ch.Put = l.entries
	out, unknown := store.Outcome{Skipped: true}, false
	for out.Skipped {
		var lost bool
		if out, lost, err = c.store.Write(ctx, time.Now(), ch); err != nil {
			return err
		}
		unknown = unknown || lost
	}
	revision := out.Revision
	if !out.Wrote {
		if moved := out.Found[0]; unknown && moved != nil && clientv3.LeaseID(moved.Lease) == ch.Lease {
			revision = moved.ModRevision
		} else {
			return errNoSuchGrant
		}
	}
	c.tasks.Go(func() {
		if task.Sleep(c.life, time.Until(l.takenUntil)) {
			var onTime store.Change
			for _, key := range l.records {
				onTime.If = append(onTime.If, store.HasRevision(key, revision))
			}
			onTime.Delete = l.keys()
			_, _, _ = c.store.Write(c.life, time.Now(), &onTime)
		}
	})
	return nil
}

// Release frees a grant, from any process, if its name, holder and token all match the record. Otherwise it changes
// nothing, and the error matches [ErrLost]. If the record is gone and an unanswered attempt of this same call may be
// what removed it, Release returns nil.
func (c *Client) Release(ctx context.Context, g Grant) error {
	if err := g.check(); err != nil {
		return err
	}
	key := recordKey(c.cfg.Prefix, g.Name)
	err := c.call(ctx, "release", g.Name, func(ctx context.Context) error {
		_, err := c.remove(ctx, &store.Change{
			If:     []clientv3.Cmp{store.HasRevision(key, int64(g.Token)), clientv3.Compare(clientv3.Value(key), "=", g.Holder)},
			Delete: []string{key}, Else: []string{key},
		}, g.Token)
		return err
	})
	c.events.add(Event{Kind: releaseKind(err), Grant: g, Err: err})
	return err
}

// remove deletes the records of a grant. It never takes its own work for a loss.
func (c *Client) remove(ctx context.Context, ch *store.Change, token Token) (revision int64, err error) {
	before := max(c.store.Cluster.Revision(), int64(token))
	out, unknown, err := c.store.Write(ctx, time.Now(), ch)
	if err != nil || out.Wrote {
		return out.Revision, err
	}
	// A record from before the call shows that no attempt of ours deleted anything.
	if unknown && !slices.ContainsFunc(out.Found, func(kv *mvccpb.KeyValue) bool { return kv != nil && kv.ModRevision <= before }) {
		return 0, nil
	}
	return 0, errNoSuchGrant
}
