package etcdlock

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/lease"
	"github.com/etcdlock/etcdlock/internal/store"
	"github.com/etcdlock/etcdlock/internal/task"
	"github.com/etcdlock/etcdlock/internal/waitq"
)

// clearWait is how long a call stays to see its clean-up through, even after its context has ended.
const clearWait = 100 * time.Millisecond

// A claim is one call's wish for a lock.
type claim struct {
	names  []string // sorted
	anyOne bool     // of the names will do
	once   bool     // ask, and do not wait
	share  bool     // a lease with other locks
	options

	// How far it has got.
	records  []string // the names' keys
	began    time.Time
	asked    time.Time // when it first asked etcd while waiting
	queue    *waitq.Queue
	obstacle waitq.Sighting     // the latest grant that stood in its way
	dropped  *lease.Reservation // of its latest grant request that came to nothing
}

// TryAcquire asks for the lock once. If it is held, by this Client or any other, the error is a [*HeldError]. If etcd
// is silent for about 5 s, the error matches [ErrUnavailable]. In a burst the call can wait longer, for its turn.
// [WithMaxWait] makes no difference to it.
//
// ctx bounds the call alone: the lock is renewed until it is released, detached or lost.
func (c *Client) TryAcquire(ctx context.Context, name string, opts ...Option) (*Lock, error) {
	return c.acquire(ctx, &claim{names: []string{name}, share: c.cfg.ShareLeases, once: true}, opts)
}

// Acquire waits for the lock, through outages too, until ctx ends. Its error then wraps the context's error and the
// latest outcome: a [*HeldError] or [ErrUnavailable]. What no retry can mend, such as a missing permission, comes back
// at once.
//
// Callers of one Client are served in order. Between Clients there is no order.
func (c *Client) Acquire(ctx context.Context, name string, opts ...Option) (*Lock, error) {
	return c.acquire(ctx, &claim{names: []string{name}, share: c.cfg.ShareLeases}, opts)
}

func (c *Client) acquire(ctx context.Context, cl *claim, opts []Option) (lock *Lock, err error) {
	cl.holder, cl.began = c.cfg.Holder, time.Now()
	if err := cl.apply(opts); err != nil {
		return nil, err
	}
	if c.etcd.ActiveConnection() == nil {
		return nil, invalid("the etcd client has no connection to renew on; want one from clientv3.New")
	}
	for _, name := range cl.names {
		cl.records = append(cl.records, recordKey(c.cfg.Prefix, name))
	}
	err = c.call(ctx, "acquire", label(cl.names), func(bound context.Context) (err error) {
		if cl.once || cl.maxWait != nil && *cl.maxWait == 0 {
			lock, err = c.askOnce(bound, cl)
			return err
		}
		lock, err = c.waitCounted(bound, cl)
		switch {
		case stillWaiting(err) && ctx.Err() != nil:
			return fmt.Errorf("%w: %w", ctx.Err(), err)
		case stillWaiting(err) && bound.Err() != nil:
			return ErrClosed
		}
		return err
	})
	return lock, err
}

func (c *Client) askOnce(ctx context.Context, cl *claim) (*Lock, error) {
	lock, err := c.ask(ctx, cl, false)
	if errors.Is(err, ErrHeld) {
		c.count(func(s *Stats) { s.Refused++ })
	}
	return lock, err
}

// label stands for some names in a message.
func label(names []string) string {
	if len(names) == 1 {
		return names[0]
	}
	return fmt.Sprintf("%s and %d more", names[0], len(names)-1)
}

// ask asks etcd for the lock once. With readFirst it reads first, which spares etcd a raft entry if the lock is held.
func (c *Client) ask(ctx context.Context, cl *claim, readFirst bool) (*Lock, error) {
	if cl.anyOne {
		return c.askAny(ctx, cl)
	}
	// A name that this Client has on a shared lease is most likely held, and a grant would need another lease for it.
	if readFirst || cl.share && c.leases.Shares(cl.records) {
		reads, err := c.store.Read(ctx, cl.records...)
		if err != nil {
			return nil, err
		}
		for i, read := range reads {
			if read.Found != nil {
				return nil, c.refuse(cl, cl.names[i], read.Found, read.Revision)
			}
		}
	}
	return c.grant(ctx, cl, cl.names, cl.records)
}

// askAny reads all the names, and asks for a free one at random.
func (c *Client) askAny(ctx context.Context, cl *claim) (*Lock, error) {
	for {
		// A late attempt for one name must not land while this call holds another.
		if cl.dropped != nil {
			if err := cl.dropped.Settle(ctx); err != nil {
				return nil, err
			}
		}
		reads, err := c.store.Read(ctx, cl.records...)
		if err != nil {
			return nil, err
		}
		var free []int
		newest, revision := 0, reads[0].Revision
		for i, read := range reads {
			revision = min(revision, read.Revision)
			if read.Found == nil {
				free = append(free, i)
			} else if len(free) == 0 && read.Found.ModRevision > reads[newest].Found.ModRevision {
				newest = i
			}
		}
		if len(free) == 0 {
			return nil, c.refuse(cl, cl.names[newest], reads[newest].Found, revision)
		}
		i := free[rand.N(len(free))]
		if lock, err := c.grant(ctx, cl, cl.names[i:i+1], cl.records[i:i+1]); !errors.Is(err, ErrHeld) {
			return lock, err
		}
	}
}

// grant takes all these names or none, on another lease if the first turns out to have ended.
func (c *Client) grant(ctx context.Context, cl *claim, names, records []string) (*Lock, error) {
	l := &Lock{client: c, names: names, records: records, holder: cl.holder, shared: cl.share, queue: cl.queue}
	l.setEntries(cl.note)
	var giveUp time.Time
	for began := time.Now(); ; {
		var err error
		if l.reservation, err = c.leases.Reserve(ctx, l.keys(), cl.share); err != nil {
			return nil, err
		}
		if err = c.put(ctx, cl, l, began); err == nil {
			return l, nil
		}
		if mayGoOn := errors.Is(err, ErrHeld) || errors.Is(err, ErrUnavailable); cl.anyOne && mayGoOn && ctx.Err() == nil {
			l.reservation.Void() // No unseen copy may land beside the next name.
		}
		cl.dropped = l.reservation
		task.Await(context.Background(), l.reservation.Drop(int64(l.token), time.Time{}), clearWait)
		if giveUp.IsZero() {
			giveUp = time.Now().Add(hedge.Timeout)
		}
		if !errors.Is(err, lease.ErrEnded) || ctx.Err() != nil || time.Now().After(giveUp) {
			return nil, err
		}
	}
}

// put is the grant: it puts the records if all are absent. If that gives l a token, l is held or the error says why not.
func (c *Client) put(ctx context.Context, cl *claim, l *Lock, began time.Time) error {
	ch := &store.Change{Put: l.entries, Else: l.records}
	for _, key := range l.records {
		ch.If = append(ch.If, store.HasRevision(key, 0))
	}
	floor := c.store.Cluster.Revision()
	out, err := l.reservation.Put(ctx, began, ch)
	if err != nil {
		return err
	}
	token := out.Revision
	if !out.Wrote {
		// The reservation has these keys to itself, so new records on its lease are the work of an earlier attempt.
		first := slices.IndexFunc(out.Found, func(kv *mvccpb.KeyValue) bool { return kv != nil })
		token = out.Found[first].ModRevision
		if token <= floor || slices.ContainsFunc(out.Found, func(kv *mvccpb.KeyValue) bool {
			return !l.reservation.Owns(kv, token) || string(kv.Value) != l.holder
		}) {
			return c.refuse(cl, l.names[first], out.Found[first], out.Revision)
		}
	}
	l.token = Token(token)
	if token <= floor {
		return store.Rewound("token", token, floor)
	}
	return l.begin(ctx, cl)
}

// refuse notes that a record stood in the claim's way at a revision.
func (c *Client) refuse(cl *claim, name string, record *mvccpb.KeyValue, revision int64) *HeldError {
	held := c.heldError(grantOf(name, record))
	if record.ModRevision != cl.obstacle.Token {
		c.events.add(Event{
			Kind: EventRefused, Grant: Grant{Name: name, Holder: cl.holder}, Waited: time.Since(cl.began), Err: new(*held),
		})
	}
	cl.obstacle = waitq.Sighting{Token: record.ModRevision, Rival: c.leases.Rival(record.Lease), Revision: revision}
	return held
}

func (c *Client) heldError(g Grant) *HeldError {
	return &HeldError{Name: g.Name, Holder: g.Holder, Token: g.Token, RetryAfter: task.Jitter(c.cfg.TTL / 10)}
}
