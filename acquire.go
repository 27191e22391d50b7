package etcdlock

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/lease"
	"github.com/etcdlock/etcdlock/internal/note"
	"github.com/etcdlock/etcdlock/internal/store"
	"github.com/etcdlock/etcdlock/internal/task"
	"github.com/etcdlock/etcdlock/internal/waitq"
)

// sampleSize is how many names DoAny tries at random before it reads them all.
const sampleSize = 8

// acquireRequest holds one call's arguments and progress.
type acquireRequest struct {
	names  []string // sorted
	anyOne bool     // one of the names will do
	once   bool     // ask, and do not wait
	options

	records   []string // the names' keys
	began     time.Time
	asked     time.Time   // when the call first asked etcd while waiting
	wait      *waitq.Wait // nil unless the call lets earlier waiters (runners-up) go first
	noHints   bool        // the call ignores hints, which would make its transaction too large for etcd
	obstacle  *HeldError  // the latest grant that the call found holding a name
	revision  int64       // of etcd's latest answer
	lostRaces int         // how often a DoAny was refused a name that it had read as free
}

// A target is the names that one grant takes together.
type target struct {
	names []string
	keys  []string // their records, and then their hints if the call gives way to runners-up
}

func (t target) records() []string { return t.keys[:len(t.names)] }
func (t target) hints() []string   { return t.keys[len(t.names):] }

// targetOf returns the request's names from one index up to another.
func (c *Client) targetOf(req *acquireRequest, from, to int) target {
	t := target{req.names[from:to], req.records[from:to:to]}
	if req.wait != nil && !req.noHints {
		for _, name := range t.names {
			t.keys = append(t.keys, hintKey(c.cfg.Prefix, name))
		}
	}
	return t
}

// TryAcquire asks for the lock once. If it is held, by this Client or any other, the error is a [*HeldError]. A free lock is
// granted even if others are waiting for it. If etcd is silent for about 5 s, the error matches [ErrUnavailable]. In a burst
// of calls TryAcquire can take longer than that, because its request waits for its turn to be sent. It ignores [WithMaxWait].
//
// ctx bounds the call alone: the lock is renewed until it is released, detached or lost.
func (c *Client) TryAcquire(ctx context.Context, name string, opts ...Option) (*Lock, error) {
	return c.acquire(ctx, &acquireRequest{names: []string{name}, once: true}, opts)
}

// Acquire waits for the lock, through outages too, until ctx ends. Its error then wraps the context's error and the
// outcome of the latest attempt: a [*HeldError] or [ErrUnavailable]. An error that retrying cannot fix, such as a
// missing permission, is returned at once.
//
// Callers of one Client are served in order. Callers of different Clients are served in about the order in which they
// began to wait.
func (c *Client) Acquire(ctx context.Context, name string, opts ...Option) (*Lock, error) {
	return c.acquire(ctx, &acquireRequest{names: []string{name}}, opts)
}

func (c *Client) acquire(ctx context.Context, req *acquireRequest, opts []Option) (lock *Lock, err error) {
	req.holder, req.ttl, req.began = c.cfg.Holder, c.cfg.TTL, time.Now()
	if err := req.apply(opts); err != nil {
		return nil, err
	}
	if c.etcd.ActiveConnection() == nil {
		return nil, errNoConnection
	}
	for _, name := range req.names {
		req.records = append(req.records, c.Key(name))
	}
	err = c.call(ctx, "acquire", label(req.names), func(bound context.Context) (err error) {
		if req.once || req.maxWait != nil && *req.maxWait == 0 {
			if lock, err = c.ask(bound, req, false, nil); errors.Is(err, ErrHeld) {
				c.count(func(s *Stats) { s.Refused++ })
			}
			return err
		}
		lock, err = c.wait(bound, req)
		switch {
		case stillWaiting(err) && ctx.Err() != nil:
			return fmt.Errorf("%w: %w", ctx.Err(), err)
		case stillWaiting(err) && bound.Err() != nil:
			return ErrClosed
		}
		return err
	})
	if errors.Is(err, lease.ErrTooManyTTLs) {
		err = invalid(fmt.Sprintf("a TTL of %v is one too many; want at most %d different TTLs in use at once", req.ttl, lease.MaxTTLs))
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

// ask asks etcd for the lock once. With readFirst it reads before it tries to write, which spares etcd a raft entry if
// the lock is held. For a DoAny, a non-nil changed lists the indexes of the only names to read.
func (c *Client) ask(ctx context.Context, req *acquireRequest, readFirst bool, changed []int) (*Lock, error) {
	if !req.anyOne {
		// A Client with no lease reads first too, so that a caller who is refused costs etcd no lease.
		return c.askFor(ctx, req, c.targetOf(req, 0, len(req.names)), readFirst || !c.leases.Has(req.ttl))
	}
	if changed != nil {
		return c.askAny(ctx, req, changed)
	}
	order := rand.Perm(len(req.names))
	if len(order) > sampleSize {
		if lock, err := c.askAny(ctx, req, order[:sampleSize]); !stillWaiting(err) {
			return lock, err
		}
	}
	return c.askAny(ctx, req, order)
}

// askAny reads some of the names, and asks for the free ones in turn.
func (c *Client) askAny(ctx context.Context, req *acquireRequest, indexes []int) (*Lock, error) {
	some := target{make([]string, len(indexes)), make([]string, len(indexes))}
	for i, index := range indexes {
		some.names[i], some.keys[i] = req.names[index], req.records[index]
	}
	out, err := c.read(ctx, some)
	if err != nil {
		return nil, err
	}
	// A later watch must start at this read's revision to miss no change, even if requests below see newer revisions.
	defer func() { req.revision = out.Revision }()
	var lostRace error
	for i, record := range out.Found {
		if record != nil && !c.leases.Unowned(record) {
			if req.wait != nil {
				req.wait.Forget(hintKey(c.cfg.Prefix, some.names[i]))
			}
			continue
		}
		// Read again before trying to write if a race was lost, since the reads are then out of date, or if the name has an
		// earlier waiter, since the write would most likely be refused.
		t := c.targetOf(req, indexes[i], indexes[i]+1)
		lock, err := c.askFor(ctx, req, t, lostRace != nil || req.wait != nil && req.wait.GivesWay(t.hints()))
		if !stillWaiting(err) {
			return lock, err
		}
		lostRace, req.lostRaces = err, req.lostRaces+1
	}
	if lostRace != nil {
		return nil, lostRace
	}
	newest := slices.MaxFunc(out.Found, func(a, b *mvccpb.KeyValue) int { return cmp.Compare(a.ModRevision, b.ModRevision) })
	return nil, c.refuse(req, some.names[slices.Index(out.Found, newest)], newest)
}

// askFor takes all of the target's names or none.
func (c *Client) askFor(ctx context.Context, req *acquireRequest, t target, readFirst bool) (*Lock, error) {
	for tries, began := 1, time.Now(); ; tries, readFirst = tries+1, true {
		if readFirst {
			if err := c.look(ctx, req, t); err != nil {
				return nil, err
			}
		}
		lock, err := c.grant(ctx, req, t, began)
		if !errors.Is(err, lease.ErrAgain) || tries > 3 && time.Since(began) > hedge.Timeout {
			return lock, err
		}
	}
}

// look reads the target's keys, and returns an error if a holder or an earlier waiter is in the way.
func (c *Client) look(ctx context.Context, req *acquireRequest, t target) error {
	sent := time.Now()
	out, err := c.read(ctx, t)
	if err != nil {
		return err
	}
	return c.inTheWay(req, t, out, sent)
}

// read returns what a refused grant would have found. It also ends a lock of this Client whose record has gone.
func (c *Client) read(ctx context.Context, t target) (store.Outcome, error) {
	reads, err := c.store.Read(ctx, t.keys...)
	if err != nil {
		return store.Outcome{}, err
	}
	c.leases.Check(t.records(), reads)
	out := store.Outcome{Revision: reads[0].Revision}
	for _, read := range reads {
		out.Found = append(out.Found, read.Found)
		out.Revision = min(out.Revision, read.Revision) // A watch that starts at the oldest read misses no change.
	}
	return out, nil
}

// grant is the transaction that takes a lock. Its error is [lease.ErrAgain] if nothing is known to be in the way.
func (c *Client) grant(ctx context.Context, req *acquireRequest, t target, began time.Time) (_ *Lock, err error) {
	if err := c.store.Admit(ctx); err != nil {
		return nil, err
	}
	// 1. Reserve the keys on the Client's lease. From now on no sweep deletes them, and no other call of this Client puts them.
	l := c.newLock(req, t)
	if l.reservation, err = c.leases.Reserve(ctx, began, req.ttl, l.keys, l.records); err != nil {
		return nil, err
	}
	floor := c.store.Cluster.Revision()

	// 2. If every record is absent, put the records and notes. Otherwise read what is there.
	txn := &store.Change{If: make([]clientv3.Cmp, 0, len(t.keys)), Put: l.entries}
	if req.wait == nil || req.revision != 0 { // A waiter's first try is seldom refused, and is quicker without the reads.
		txn.Else = t.keys
	}
	for _, key := range l.records {
		txn.If = append(txn.If, store.HasRevision(key, 0))
	}
	if req.wait != nil {
		req.wait.Constrain(txn, t.hints())
	}
	sent := time.Now()
	out, unknown, err := l.reservation.Put(ctx, began, txn)
	if err == nil && !out.Wrote && txn.Else == nil {
		out, err = c.read(ctx, t)
	}

	// 3. The token is the records' mod revision. Records that were found can be this call's only if one of its attempts went
	// unanswered.
	var token int64
	var found []*mvccpb.KeyValue
	if out.Wrote {
		token = out.Revision
	} else if err == nil {
		found = out.Found[:len(l.records)]
	}
	if found != nil && unknown {
		token, err = c.adopt(ctx, l, found, floor)
	}
	switch {
	case err != nil:
	case token == 0:
		if err = c.inTheWay(req, t, out, sent); err == nil {
			err = c.deleteUnowned(ctx, l, found)
		}
	case token <= floor:
		err = store.Rewound("token", token, floor)
	default:
		err = l.begin(ctx, req, sent, token)
	}

	// 4. A call that returns no lock leaves none behind.
	switch {
	case err == nil:
		if req.revision = token; req.wait != nil {
			req.wait.Forget(txn.Delete...)
		}
		return l, nil
	case token != 0 && req.anyOne && req.wait != nil: // If the DoAny went on at once, it could take a second name.
		swept := l.reservation.Abandon(0)
		task.Await(context.Background(), swept, clearWait) // as below, even if ctx has ended
		task.Await(ctx, swept, hedge.Timeout)              // and longer, unless the caller leaves
	case token != 0 || unknown || slices.ContainsFunc(found, l.reservation.Carries):
		task.Await(context.Background(), l.reservation.Abandon(0), clearWait)
	default:
		l.reservation.Drop()
	}
	return nil, err
}

// adopt returns the token of the records that a grant found, if they are just what it would have put, and otherwise 0.
// The records must be newer than floor, the latest revision seen when their keys were reserved. Otherwise a sweep or an
// earlier lock's release might be about to delete them.
func (c *Client) adopt(ctx context.Context, l *Lock, records []*mvccpb.KeyValue, floor int64) (token int64, _ error) {
	if records[0] == nil || records[0].ModRevision <= floor {
		return 0, nil
	}
	token = records[0].ModRevision
	if slices.ContainsFunc(records, func(kv *mvccpb.KeyValue) bool { return !l.reservation.Has(kv, token) || string(kv.Value) != l.holder }) {
		return 0, nil
	}
	reads, err := c.store.Read(ctx, note.Key(c.cfg.Prefix, l.names[0])) // A grant gives all its names the same note.
	if err != nil {
		return 0, err
	}
	var got, want string
	if l.reservation.Has(reads[0].Found, token) {
		got = string(reads[0].Found.Value)
	}
	if len(l.entries) > len(records) {
		want = l.entries[len(records)].Value
	}
	if got != want {
		return 0, nil
	}
	return token, nil
}

// deleteUnowned clears away records that this Client's earlier requests have left, so that the grant can be made again.
func (c *Client) deleteUnowned(ctx context.Context, l *Lock, records []*mvccpb.KeyValue) error {
	// A reservation keeps other calls away only while its lease lives. Once the lease has ended, the records may belong to
	// a newer call.
	if _, ended := l.reservation.Term(); ended != nil {
		return lease.ErrAgain
	}
	for _, record := range records {
		if record == nil {
			continue
		}
		if _, _, err := c.store.Write(ctx, time.Now(), lease.Delete(record)); err != nil {
			return err
		}
	}
	return lease.ErrAgain
}

// inTheWay judges what a request found at the target's keys. It returns a *HeldError if a name is held, errBehind if an
// earlier waiter goes first, and nil if the call may go on.
func (c *Client) inTheWay(req *acquireRequest, t target, out store.Outcome, sent time.Time) error {
	records := out.Found[:len(t.names)]
	held := slices.IndexFunc(records, func(kv *mvccpb.KeyValue) bool { return kv != nil && !c.leases.Unowned(kv) })
	if req.revision = out.Revision; req.wait != nil {
		req.wait.See(t.hints(), records, out.Found[len(records):], out.Revision, time.Since(sent))
	}
	switch {
	case held >= 0:
		return c.refuse(req, t.names[held], records[held])
	case req.wait != nil && req.wait.GivesWay(t.hints()):
		return errBehind
	default:
		return nil
	}
}

// refuse notes that a record stood in the request's way.
func (c *Client) refuse(req *acquireRequest, name string, record *mvccpb.KeyValue) *HeldError {
	held := c.heldError(grantOf(name, record))
	if req.anyOne && req.obstacle != nil && held.Token < req.obstacle.Token {
		return held // A read of some of the names has found an older grant, which is no news.
	}
	if req.obstacle == nil || req.obstacle.Token != held.Token {
		c.events.add(Event{
			Kind: EventRefused, Grant: Grant{Name: name, Holder: req.holder}, Waited: time.Since(req.began), Err: new(*held),
		})
	}
	req.obstacle = held
	return held
}

func (c *Client) heldError(g Grant) *HeldError {
	return &HeldError{Name: g.Name, Holder: g.Holder, Token: g.Token, RetryAfter: task.Jitter(c.cfg.TTL / 10)}
}
