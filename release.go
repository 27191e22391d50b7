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
	// clearWait is how long a call waits for its clean-up to finish, even after its context has ended.
	clearWait = 100 * time.Millisecond
	// releaseWait is how long Do waits for its release once its context has ended.
	releaseWait = 250 * time.Millisecond
)

// release is how far a Lock's release has got.
type release struct {
	running      chan struct{} // full while a Release or a Detach is running; guards the rest
	attempted    bool
	duringDetach bool // the lock was released during a Detach, so its record may be on either lease
	done         bool
	result       error
}

// Release ends the lock's context, and then frees the lock. It returns [ErrLost] if the lock had been lost. It may be
// called again, works after [Client.Close], and does nothing after [Lock.Detach].
//
// A ctx that has already ended is ignored, so that a deferred Release works. If ctx ends during the call, Release stops
// waiting for etcd. After any failure the Client goes on trying in the background, and at worst etcd deletes the record
// when its lease ends.
func (l *Lock) Release(ctx context.Context) error {
	l.end(ErrReleased)
	if ctx.Err() != nil { // Checked after l.end, which ends ctx if it is the lock's own context.
		ctx = context.WithoutCancel(ctx)
	}
	return l.releaseEnded(ctx)
}

// releaseAfterWork is Release for Do, which must return soon after ctx has ended. The exception is a release during a
// minimum hold: Do waits for the record's move, because a process that exits could not finish it.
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
	if !r.takeTurn(ctx) { // A Detach may have the turn, and will leave the record to this release, so carry on in the background.
		l.client.tasks.Go(func() { _ = l.releaseEnded(context.WithoutCancel(ctx)) })
		return l.client.explain(ctx, "release", label(l.names), hedge.ErrNoAnswer)
	}
	defer func() { <-r.running }()
	switch cause := l.Err(); {
	case r.done:
	case errors.Is(cause, ErrLost): // Records may remain after a missed deadline, or after a DoAll lost one name.
		r.done, r.result = true, cause
		if l.inMinHold() {
			l.client.tasks.Go(func() { l.outlastMinHold(cause) })
		} else {
			task.Await(context.Background(), l.reservation.Abandon(0), clearWait)
		}
	default:
		l.attemptRelease(ctx, errors.Is(cause, ErrReleased))
	}
	return r.result
}

// takeTurn waits until no other Release or Detach is running, and reports false if ctx ends first. If none is running
// it succeeds even when ctx has ended, so that some call always deletes the record.
func (r *release) takeTurn(ctx context.Context) bool {
	if task.Poke(r.running) {
		return true
	}
	select {
	case r.running <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

// attemptRelease frees a lock that Release or Close has ended, as opposed to a lost lock, and sets l.release.result.
func (l *Lock) attemptRelease(ctx context.Context, endedByRelease bool) {
	c, r := l.client, &l.release
	var err error
	holding, mayHaveMoved := l.inMinHold(), r.duringDetach
	l.reservation.SetBusy(true)
	if holding {
		mayHaveMoved, err = l.moveToLapsingLease(ctx)
	} else {
		ours := l.stillOurs()
		if mayHaveMoved { // A move changes the lease and the mod revision, but not the create revision.
			ours = []clientv3.Cmp{clientv3.Compare(clientv3.CreateRevision(l.records[0]), "=", l.token.Load())}
		}
		err = c.remove(ctx, l.Grant(), l.records, &store.Change{If: ours, Delete: l.keys})
	}
	switch failure := err; {
	case err == nil:
		l.reservation.Drop()
	case holding:
		if l.reservation.SetBusy(false); !r.attempted {
			c.tasks.Go(func() { l.outlastMinHold(failure) })
		}
	case errors.Is(err, ErrLost): // The other names of a DoAll may be left.
		task.Await(context.Background(), l.reservation.Abandon(0), clearWait)
	default:
		l.reservation.Abandon(0)
	}

	// A missing record is no loss if an earlier call or attempt may have removed it, or if the lease may have run out since the
	// hold ended.
	if errors.Is(err, ErrLost) && (r.attempted || mayHaveMoved && !l.inMinHold() || endedByRelease && l.reservation.Over()) {
		err = nil
	}
	r.done, r.result = err == nil || errors.Is(err, ErrLost), c.explain(ctx, "release", label(l.names), err)
	if !r.attempted {
		r.attempted = true
		l.report(releaseKind(err), r.result)
	}
}

// stillOurs returns compares that hold while the records are this grant's. They check the lease as well as the token,
// because a restored etcd may have given another grant the same token.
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
// nothing, and the error matches [ErrLost]. The exception is a record that is gone after this call sent an attempt that
// went unanswered: that attempt may have removed the record, so Release returns nil.
func (c *Client) Release(ctx context.Context, g Grant) error {
	if err := g.check(); err != nil {
		return err
	}
	key := c.Key(g.Name)
	err := c.call(ctx, "release", g.Name, func(ctx context.Context) error {
		return c.remove(ctx, g, []string{key}, &store.Change{
			If:     []clientv3.Cmp{store.HasRevision(key, int64(g.Token)), clientv3.Compare(clientv3.Value(key), "=", g.Holder)},
			Delete: []string{key, note.Key(c.cfg.Prefix, g.Name)},
		})
	})
	c.events.add(Event{Kind: releaseKind(err), Grant: g, Err: err})
	return err
}

// remove deletes the records of a grant. If another attempt of this request may have deleted them, their absence is not a loss.
func (c *Client) remove(ctx context.Context, g Grant, records []string, ch *store.Change) error {
	before := max(c.store.Cluster.Revision(), int64(g.Token))
	out, unknown, err := c.store.Write(ctx, time.Now(), ch)
	if err != nil || out.Wrote {
		return err
	}
	// A failed compare is rare, so the records are read only now and not in every release. A record that was created before
	// this call proves that none of its attempts deleted anything.
	reads, _ := c.store.ReadForSweep(ctx, records...)
	i := slices.IndexFunc(reads, func(read store.Read) bool { return read.Found != nil && read.Found.CreateRevision <= before })
	switch {
	case i < 0 && unknown:
		return nil
	case reads == nil:
		return errNoSuchGrant
	default:
		return g.whyLost(reads[0].Found)
	}
}
