package etcdlock

import (
	"context"
	"errors"
	"slices"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/note"
	"github.com/etcdlock/etcdlock/internal/store"
	"github.com/etcdlock/etcdlock/internal/task"
)

const (
	// clearWait is how long a call stays to see its clean-up through, even after its context has ended.
	clearWait = 100 * time.Millisecond
	// releaseWait is how long Do waits for its release once its context has ended.
	releaseWait = 250 * time.Millisecond
)

// release is how far a Lock's release has got.
type release struct {
	running     chan struct{} // full while a Release or a Detach is running; guards the rest
	attempted   bool
	leftToSweep bool // the lock was released during a Detach, so its record may be on either lease
	done        bool
	result      error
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
	// A batch reads its callers' contexts under a mutex, and the context of another lock's work would take that Lock's.
	bound, cancel := context.WithCancel(ctx)
	defer cancel()
	return l.releaseEnded(bound)
}

// releaseAfterWork is Release for Do, which must return soon after ctx has ended. Only the move for a minimum hold is waited
// for regardless, since a process that exits could not finish it.
func (l *Lock) releaseAfterWork(ctx context.Context) error {
	l.end(ErrReleased)
	bound, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	if ctx.Done() != nil && !l.inMinHold() {
		defer context.AfterFunc(ctx, func() {
			task.Sleep(bound, releaseWait)
			cancel()
		})()
	}
	return l.releaseEnded(bound)
}

func (l *Lock) releaseEnded(ctx context.Context) error {
	r := &l.release
	if !r.takeTurn(ctx) { // The turn may be a Detach's, which leaves the record of a released lock to its release.
		l.client.tasks.Go(func() { _ = l.releaseEnded(context.WithoutCancel(ctx)) })
		return l.client.explain(ctx, "release", label(l.names), hedge.ErrNoAnswer)
	}
	defer func() { <-r.running }()
	switch cause := l.Err(); {
	case r.done:
	case errors.Is(cause, ErrLost): // A record may have outlived the deadline, or the loss of another.
		r.done, r.result = true, cause
		if l.inMinHold() {
			l.client.tasks.Go(l.outlastMinHold)
		} else {
			task.Await(context.Background(), l.reservation.Abandon(0), clearWait)
		}
	case r.leftToSweep:
		r.result = l.client.explain(ctx, "release", l.names[0], l.removeMoved(ctx))
		r.done = r.result == nil
	default:
		l.attemptRelease(ctx, errors.Is(cause, ErrReleased))
	}
	return r.result
}

// takeTurn takes the turn if it is free, even when ctx has ended, so some call always sees to the record.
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

// attemptRelease frees a lock that was not lost, but ended by Release or else by Close, and sets the result.
func (l *Lock) attemptRelease(ctx context.Context, endedByRelease bool) {
	c, r := l.client, &l.release
	var err error
	holding := l.inMinHold()
	l.reservation.SetBusy(true)
	if holding {
		err = l.moveToLapsingLease(ctx)
	} else {
		err = c.remove(ctx, l.Grant(), l.records, &store.Change{If: l.stillOurs(), Delete: l.keys})
	}
	switch {
	case err == nil:
		l.reservation.Drop()
	case holding:
		if l.reservation.SetBusy(false); !r.attempted {
			c.tasks.Go(l.keepMoving)
		}
	case errors.Is(err, ErrLost): // The other names of a DoAll may be left.
		task.Await(context.Background(), l.reservation.Abandon(0), clearWait)
	default:
		l.reservation.Abandon(0)
	}

	// A missing record is no loss if an earlier call or attempt may have removed it, or if the lease may have run out since the
	// hold ended.
	if errors.Is(err, ErrLost) && (r.attempted || errors.Is(err, errMayHaveLapsed) || endedByRelease && l.reservation.Over()) {
		err = nil
	}
	r.done, r.result = err == nil || errors.Is(err, ErrLost), c.explain(ctx, "release", label(l.names), err)
	if !r.attempted {
		r.attempted = true
		l.report(releaseKind(err), r.result)
	}
}

// removeMoved deletes the record from whichever lease it is on, since the sweep may not have yet. A move
// changes its mod revision, but not the revision at which it was created.
func (l *Lock) removeMoved(ctx context.Context) error {
	key := l.records[0]
	_, _, err := l.client.store.Write(ctx, time.Now(), &store.Change{
		If: []clientv3.Cmp{clientv3.Compare(clientv3.CreateRevision(key), "=", l.token.Load())}, Delete: l.keys,
	})
	return err
}

// stillOurs also compares the lease, which tells this grant from one that a restored etcd has given the same token.
func (l *Lock) stillOurs() []clientv3.Cmp {
	return append(l.recordsAt(l.token.Load()), store.OnLease(l.records[0], l.reservation.ID()))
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
		return c.remove(ctx, g, []string{key}, &store.Change{
			If:     []clientv3.Cmp{store.HasRevision(key, int64(g.Token)), clientv3.Compare(clientv3.Value(key), "=", g.Holder)},
			Delete: []string{key, note.Key(c.cfg.Prefix, g.Name)},
		})
	})
	c.events.add(Event{Kind: releaseKind(err), Grant: g, Err: err})
	return err
}

// remove deletes the records of a grant. It does not take a hedged attempt's work for a loss.
func (c *Client) remove(ctx context.Context, g Grant, records []string, ch *store.Change) error {
	before := max(c.store.Cluster.Revision(), int64(g.Token))
	out, unknown, err := c.store.Write(ctx, time.Now(), ch)
	if err != nil || out.Wrote {
		return err
	}
	// This is rare, so the records are read now and not in every release. One from before the call shows that no attempt
	// of ours deleted anything.
	reads, _ := c.store.ReadForSweep(ctx, records...)
	i := slices.IndexFunc(reads, func(read store.Read) bool { return read.Found != nil && read.Found.ModRevision <= before })
	switch {
	case i < 0 && unknown:
		return nil
	case reads == nil:
		return errNoSuchGrant
	default:
		return g.whyLost(reads[0].Found)
	}
}
