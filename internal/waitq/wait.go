package waitq

// A contended name has one hint in etcd, whose value is the ticket of its runner-up. A waiter takes the hint if it is absent
// or has a later ticket, and asks for the name only if no earlier ticket has it. No safety rests on a hint.

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"github.com/cenkalti/backoff/v4"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/store"
	"github.com/etcdlock/etcdlock/internal/task"
)

const (
	// staleAfter is how long a runner-up may leave a name free before another waiter takes the name and deletes the hint.
	staleAfter = 800 * time.Millisecond
	// A waiter that does not watch reads at pauses between these.
	fastestPoll, slowestPoll = time.Millisecond, 400 * time.Millisecond
	// pollCost spaces the reads of a Client with thousands of queues, so that together they make 2,000 a second.
	pollCost = 500 * time.Microsecond
	// leaseAfter is the longest that a Client with no lease waits before it makes one for a hint.
	leaseAfter = 400 * time.Millisecond
	// LastCall is how long before its deadline a call stops giving way to a runner-up, round trips aside.
	LastCall = 100 * time.Millisecond
)

// A line is how long a wait stood behind earlier waiters, by the clock and in etcd's revisions. It is zero for a wait that met
// nobody.
type line struct {
	time      time.Duration
	revisions int64
}

// A Wait is what one call knows of its place among the waiters of all Clients. It does no I/O.
type Wait struct {
	Began    time.Time
	Deadline time.Time // zero if there is none

	queue     *Queue
	revision  int64  // dates the wait; if it is 0, the first revision that the wait sees is taken
	ticket    string // "" until it has seen one
	newest    int64  // the latest revision seen
	due       int64  // the revision at which its turn is expected, going by the latest runner-up before it; 0 if unknown
	stood     line
	expected  line // that of the Client's last wait for these names, if it has only just ended
	roundTrip time.Duration
	changedAt time.Time // when a holder or a hint last changed
	polls     *backoff.ExponentialBackOff
	poll      time.Duration // the next of them
	busy      bool          // it has seen a name go from one grant to another
	leaseAt   time.Time     // when a Client with no lease may make one for a hint

	setbacks  int       // how often its hints were deleted, or could not be put
	hintAt    time.Time // when it may take a hint again
	stuckOn   *name     // after it lost one hint, the name that it was waiting for meanwhile
	stuckWith int64     // and the token of that name's holder
}

// A name is the latest that was seen of one name.
type name struct {
	token    int64  // of its holder; 0 if it is free
	ticket   string // of its runner-up; "" if there is none
	hint     int64  // the hint's mod revision
	seenAt   time.Time
	hintedAt time.Time     // when this hint was first seen
	free     time.Duration // how long the name has been seen free under this hint
}

// See takes the records and hints, by the hints' keys, that a request found at a revision.
func (w *Wait) See(keys []string, records, hints []*mvccpb.KeyValue, revision int64, roundTrip time.Duration) {
	now := time.Now()
	if w.ticket == "" {
		w.begin(now, revision)
	}
	w.newest, w.roundTrip = revision, roundTrip
	var evicted bool
	for i, key := range keys {
		next := name{seenAt: now, hintedAt: now}
		if records[i] != nil {
			next.token = records[i].ModRevision
		}
		if hints[i] != nil {
			next.ticket, next.hint = string(hints[i].Value), hints[i].ModRevision
		}
		n := w.name(key)
		if n.hint == next.hint {
			if next.hintedAt, next.free = n.hintedAt, n.free; n.token == 0 && next.token == 0 && n.hint != 0 {
				next.free += now.Sub(n.seenAt)
			}
		}
		if n.hint != next.hint || n.token != next.token {
			w.changedAt, w.busy = now, w.busy || n.token != next.token && !n.seenAt.IsZero()
		}
		if served, err := strconv.ParseInt(next.ticket[:min(16, len(next.ticket))], 16, 64); err == nil && w.follows(&next) {
			w.due, w.stood = revision+w.revision-served, line{now.Sub(w.Began), revision - w.revision}
		} else if n.token == next.token && !n.seenAt.IsZero() { // Those before it have gone, or one would have the hint by now.
			w.due = 0
		}
		if next.token != 0 || next.hint != 0 {
			w.stood.time = max(w.stood.time, 1)
		}
		evicted = evicted || w.owns(n) && !w.owns(&next) && !w.follows(&next) && now.Sub(n.hintedAt) >= staleAfter
		*n = next
	}
	if evicted {
		w.SetBack()
		for _, n := range w.queue.names {
			if w.owns(n) && n.token != 0 {
				w.stuckOn, w.stuckWith = n, n.token
			}
		}
	}
}

// begin makes the ticket. Tickets must be in a total order, or two calls for several names could each keep one hint. Waits
// on a quiet etcd share a revision, so the clock comes next, and chance last.
func (w *Wait) begin(now time.Time, revision int64) {
	if w.revision == 0 {
		w.revision = revision
	}
	w.due = w.revision + w.expected.revisions
	w.ticket = fmt.Sprintf("%016x %016x %08x.", w.revision, uint64(w.Began.UnixNano()), rand.Uint32())
	w.polls = task.Backoff(fastestPoll, slowestPoll)
	w.polls.Multiplier = 1.4 // Somebody must be awake to take the hint, also when holds are short.
	w.poll = w.polls.NextBackOff()
	// Few of a crowd go early, and the rest then find that the name has a runner-up.
	w.leaseAt = now.Add(time.Duration(math.Cbrt(rand.Float64()) * float64(leaseAfter)))
}

func (w *Wait) name(key string) *name {
	if w.queue.names == nil {
		w.queue.names = map[string]*name{}
	}
	if w.queue.names[key] == nil {
		w.queue.names[key] = &name{}
	}
	return w.queue.names[key]
}

func (w *Wait) owns(n *name) bool    { return n != nil && n.hint != 0 && n.ticket == w.ticket }
func (w *Wait) follows(n *name) bool { return n != nil && n.hint != 0 && n.ticket < w.ticket }

// lastCall is when a call with a deadline must ask as TryAcquire does, to be answered in time.
func (w *Wait) lastCall() time.Time { return w.Deadline.Add(-LastCall - 4*w.roundTrip) }

func (w *Wait) hurried() bool { return !w.Deadline.IsZero() && !time.Now().Before(w.lastCall()) }

// Contended reports whether other Clients are most likely waiting too, so that a grant request would be refused.
func (w *Wait) Contended() bool { return w.expected.time > 0 }

// FirstPause is how long the call waits before it asks at all. A Client that has just had its turn after standing in line
// would otherwise be the first to ask again, and would hold up the runner-up.
func (w *Wait) FirstPause() time.Duration {
	return w.beforeLastCall(min(w.expected.time/5*4-time.Since(w.Began), slowestPoll))
}

func (w *Wait) beforeLastCall(pause time.Duration) time.Duration {
	if w.Deadline.IsZero() {
		return pause
	}
	return min(pause, time.Until(w.lastCall()))
}

// ahead is the time until the call's turn, as a multiple of its wait so far and the expected one together. It takes revisions
// to go by at an even rate.
func (w *Wait) ahead() float64 {
	return float64(max(w.due-w.newest, 0)) / float64(max(w.newest-w.revision+w.expected.revisions, 1))
}

// farOff reports whether more than a fiftieth of the wait is still to come, and more than about six grants.
func (w *Wait) farOff() bool { return w.ahead() > 1.0/50 && w.due-w.newest > 24 }

// GivesWay reports whether the call must leave one of these names to its runner-up.
func (w *Wait) GivesWay(keys []string) bool {
	return !w.hurried() && slices.ContainsFunc(keys, func(key string) bool {
		return w.follows(w.queue.names[key]) && w.queue.names[key].free < staleAfter
	})
}

// Constrain makes a grant depend on the hints being as they were last seen, or no earlier than this wait's. The grant then
// deletes the hints that are this wait's own, or stale.
func (w *Wait) Constrain(grant *store.Change, keys []string) {
	if w.hurried() {
		return
	}
	for _, key := range keys {
		switch n := w.queue.names[key]; {
		case n == nil || n.hint == 0 || w.ticket == "":
			grant.If = append(grant.If, store.HasRevision(key, 0))
		case w.follows(n):
			grant.If, grant.Delete = append(grant.If, store.HasRevision(key, n.hint)), append(grant.Delete, key)
		default: // Without its final dot, the ticket sorts just before itself.
			grant.If = append(grant.If, clientv3.Compare(clientv3.Value(key), ">", w.ticket[:len(w.ticket)-1]))
			if w.owns(n) {
				grant.Delete = append(grant.Delete, key)
			}
		}
	}
}

// Forget drops what is known of some hints, once they have been deleted or no longer matter.
func (w *Wait) Forget(keys ...string) {
	for _, key := range keys {
		delete(w.queue.names, key)
	}
}

// Claims returns a change for each hint that the call should take now. It compares tickets and not the hint's revision, so
// that a distant waiter wins against near ones that began later. A call whose turn is far off takes none, since an earlier
// one would soon take it over.
func (w *Wait) Claims(hasLease bool) (claims []*store.Change) {
	now := time.Now()
	if now.Before(w.hintAt) || w.stuckOn != nil && w.stuckOn.token == w.stuckWith || w.hurried() || w.farOff() ||
		!hasLease && !w.busy && now.Before(w.leaseAt) {
		return nil
	}
	for key, n := range w.queue.names {
		if !w.owns(n) && !w.follows(n) {
			claims = append(claims, &store.Change{
				If: []clientv3.Cmp{clientv3.Compare(clientv3.Value(key), "<", w.ticket)}, Unless: true,
				Put: []store.Entry{{Key: key, Value: w.ticket}}, Else: []string{key},
			})
		}
	}
	return claims
}

// Claimed takes the outcome of one of the Claims.
func (w *Wait) Claimed(claim *store.Change, out store.Outcome) {
	n := w.name(claim.Put[0].Key)
	if n.ticket, n.hint, n.hintedAt, n.free = w.ticket, out.Revision, time.Now(), 0; !out.Wrote {
		n.ticket, n.hint = string(out.Found[0].Value), out.Found[0].ModRevision
	}
}

// SetBack keeps the call from taking hints for a pause, which grows from nothing to half a minute.
func (w *Wait) SetBack() {
	w.hintAt = time.Now().Add(time.Second<<min(w.setbacks, 5) - time.Second)
	w.setbacks++
}

// Hints counts the hints that are this wait's own.
func (w *Wait) Hints() (own int) {
	for _, n := range w.queue.names {
		if w.owns(n) {
			own++
		}
	}
	return own
}

// Yielding reports whether the call is leaving a free name to its runner-up.
func (w *Wait) Yielding() bool {
	for _, n := range w.queue.names {
		if w.follows(n) && n.token == 0 {
			return true
		}
	}
	return false
}

// Pause returns how long to wait before reading again, for a call that is watching its names or is not, in a Client with
// so many queues.
//
// One that is not watching sleeps for four fifths of the time until its turn. That is a rough guess, so no sleep is longer
// than it has waited, or expects to. When its turn seems near and does not come, as in a crowd that began together, it backs off, and faster if
// etcd is slow.
func (w *Wait) Pause(watching bool, queues int) time.Duration {
	now := time.Now()
	pause := min(time.Duration(min(w.ahead()*4/5, 1)*float64(now.Sub(w.Began)+w.expected.time)), slowestPoll)
	if poll := min(w.poll*max(w.roundTrip/fastestPoll, 1), task.Jitter(slowestPoll)); poll > pause && (!watching || w.Yielding()) {
		pause, w.poll = poll, w.polls.NextBackOff()
	}
	if watching && !w.Yielding() { // These reads only find out whether it is still the runner-up, and grow ever rarer.
		pause = max(time.Second, now.Sub(w.changedAt))
	}
	pause = max(pause, task.Jitter(time.Duration(queues)*pollCost))
	for _, n := range w.queue.names {
		if w.follows(n) && n.token == 0 && n.free < staleAfter {
			pause = min(pause, staleAfter-n.free)
		}
	}
	if w.hurried() {
		return pause
	}
	return w.beforeLastCall(pause)
}
