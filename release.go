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
	cause, r := l.Err(), &l.release
	if errors.Is(cause, ErrDetached) {
		return nil
	}
	if !r.takeTurn(ctx) {
		return l.client.explain(ctx, "release", label(l.names), hedge.ErrNoAnswer)
	}
	defer func() { <-r.running }()
	if r.done {
		return r.result
	}

	var cleared <-chan struct{}
	if errors.Is(cause, ErrLost) { // A record may have outlived the deadline, or the loss of another.
		r.done, r.result = true, cause
		cleared = l.reservation.Drop(int64(l.token), l.takenUntil)
	} else {
		cleared = l.attemptRelease(ctx, errors.Is(cause, ErrReleased))
	}
	task.Await(context.Background(), cleared, clearWait)
	return r.result
}

// takeTurn gives up only on another call's work, so some call always sees to the record.
func (r *release) takeTurn(ctx context.Context) bool {
	select {
	case r.running <- struct{}{}:
		return true
	default:
	}
	select {
	case r.running <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

// attemptRelease frees a lock that was not lost, but ended by Release or else by Close, and sets the result. The channel
// is closed once nothing is left to clear up.
func (l *Lock) attemptRelease(ctx context.Context, endedByRelease bool) (cleared <-chan struct{}) {
	c, r := l.client, &l.release
	revision, err := l.free(ctx)
	var mayRemain int64
	if err != nil {
		mayRemain = int64(l.token)
	}
	cleared = l.reservation.Drop(mayRemain, l.takenUntil)
	// A missing record is no loss if an earlier call may have deleted it, or if the lease may have run out since the
	// hold ended.
	if errors.Is(err, ErrLost) && (r.attempted || endedByRelease && l.reservation.Over()) {
		err = nil
	}
	r.done, r.result = err == nil || errors.Is(err, ErrLost), c.explain(ctx, "release", label(l.names), err)
	if r.attempted {
		return cleared
	}
	r.attempted = true
	l.report(releaseKind(err), r.result)
	if endedByRelease {
		c.queues.Released(l.queue, l.records, revision)
	}
	if !r.done && time.Now().Before(l.takenUntil) {
		c.tasks.Go(l.keepMoving)
	}
	return cleared
}

// free takes the keys off the lock's lease, and returns the revision by which they were gone from etcd, if they are.
func (l *Lock) free(ctx context.Context) (revision int64, err error) {
	// A batch reads its callers' contexts under a mutex, and the context of another lock's work would take that Lock's.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if time.Now().Before(l.takenUntil) {
		return 0, l.moveToLapsingLease(ctx)
	}
	return l.client.remove(ctx, &store.Change{If: l.stillOurs(), Delete: l.keys(), Else: l.records}, l.token)
}

// stillOurs also compares the lease, which tells this grant from one that a restored etcd has given the same token.
func (l *Lock) stillOurs() []clientv3.Cmp {
	return append(l.recordsAt(int64(l.token)), store.OnLease(l.records[0], l.reservation.ID()))
}

func (l *Lock) recordsAt(revision int64) []clientv3.Cmp {
	cmps := make([]clientv3.Cmp, 0, len(l.records)+1)
	for _, key := range l.records {
		cmps = append(cmps, store.HasRevision(key, revision))
	}
	return cmps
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

// remove deletes the records of a grant. It does not take a hedged attempt's work for a loss.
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
