package waitq

// Each waiter has a ticket, a string that sorts by when its wait began. A contended name has one hint in etcd, whose
// value is the ticket of the runner-up, the waiter that goes next. A waiter takes the hint if the hint is absent or has a
// later ticket, and asks for the name only if the hint has no earlier ticket. Mutual exclusion does not depend on hints.

import (
	"cmp"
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
	// fastestPoll and slowestPoll bound the pause between the reads of a waiter that does not watch.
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
	Deadline time.Time // centuries away if there is none

	queue     *Queue
	names     map[string]name // by hint key
	revision  int64           // etcd's revision when the wait began; if 0, the first revision that the wait sees is used
	ticket    string          // "" until the wait has seen a revision
	newest    int64           // the latest revision seen
	due       int64           // the revision at which its turn is expected, going by the latest runner-up before it; 0 if unknown
	dueAt     time.Time       // when due was last worked out
	stood     line
	expected  line // the line of the Client's last wait for these names, if that wait has only just ended
	roundTrip time.Duration
	changedAt time.Time // when a holder or a hint last changed
	polls     *backoff.ExponentialBackOff
	poll      time.Duration // the next pause from polls
	busy      bool          // it has seen a name go from one grant to another
	leaseAt   time.Time     // when a Client with no lease may make one for a hint

	setbacks  int       // how often its hints were deleted, or could not be put
	hintAt    time.Time // when it may take a hint again
	stuckOn   string    // after one hint was deleted as stale: the key of another name, still held, that the wait is runner-up for
	stuckWith int64     // the token of stuckOn's holder; the wait takes no hints until that changes
}

// A name is the latest state seen of one lock name: its holder and its hint.
type name struct {
	token    int64  // of its holder; 0 if it is free
	ticket   string // of its runner-up; "" if there is none
	hint     int64  // the hint's mod revision
	seenAt   time.Time
	hintedAt time.Time     // when this hint was first seen
	free     time.Duration // how long the name has been seen free under this hint
}

// See updates the wait with the records and hints that a request found at a revision. keys has the key of each hint.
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
		n := w.names[key]
		if n.hint == next.hint {
			if next.hintedAt, next.free = n.hintedAt, n.free; n.token == 0 && next.token == 0 && n.hint != 0 {
				next.free += now.Sub(n.seenAt)
			}
		}
		next.free = w.queue.all.longestFree(key, next)
		if n.hint != next.hint || n.token != next.token {
			w.changedAt, w.busy = now, w.busy || n.token != next.token && !n.seenAt.IsZero()
		}
		if served, err := strconv.ParseInt(next.ticket[:min(16, len(next.ticket))], 16, 64); err == nil && w.follows(next) {
			w.due, w.dueAt, w.stood = revision+w.revision-served, now, line{now.Sub(w.Began), revision - w.revision}
		} else if n.token == next.token && !n.seenAt.IsZero() || now.Sub(w.dueAt) >= staleAfter {
			w.due = 0 // The earlier waiters have gone, or one of them would have been seen with the hint by now.
		}
		if next.token != 0 || next.hint != 0 {
			w.stood.time = max(w.stood.time, 1)
		}
		evicted = evicted || w.owns(n) && !w.owns(next) && !w.follows(next) && now.Sub(n.hintedAt) >= staleAfter
		w.names[key] = next
	}
	if evicted {
		w.SetBack()
		for key, n := range w.names {
			if w.owns(n) && n.token != 0 {
				w.stuckOn, w.stuckWith = key, n.token
			}
		}
	}
}

// begin makes the ticket. Tickets must be in a total order, or two calls for several names could each keep one hint. A ticket
// sorts by revision first. Waits on a quiet etcd share a revision, so the start time breaks ties, and then a random number.
func (w *Wait) begin(now time.Time, revision int64) {
	w.revision = cmp.Or(w.revision, revision)
	w.due, w.dueAt = w.revision+w.expected.revisions, now
	w.ticket = fmt.Sprintf("%016x %016x %08x.", w.revision, uint64(w.Began.UnixNano()), rand.Uint32())
	w.polls = task.Backoff(fastestPoll, slowestPoll)
	w.polls.Multiplier = 1.4 // Grow slowly, so that some waiter polls in time to take the hint even when holds are short.
	w.poll = w.polls.NextBackOff()
	// The cube root makes early times rare. So few Clients in a crowd make a lease, and the rest then find that the name
	// has a runner-up.
	w.leaseAt = now.Add(time.Duration(math.Cbrt(rand.Float64()) * float64(leaseAfter)))
}

func (w *Wait) owns(n name) bool    { return n.hint != 0 && n.ticket == w.ticket }
func (w *Wait) follows(n name) bool { return n.hint != 0 && n.ticket < w.ticket }

// lastCall is when a call with a deadline must ask as TryAcquire does, to be answered in time.
func lastCall(deadline time.Time, roundTrip time.Duration) time.Time {
	return deadline.Add(-LastCall - 4*min(roundTrip, 200*time.Millisecond)) // One stalled request must not cut a long wait short.
}

func (w *Wait) untilLastCall() time.Duration { return time.Until(lastCall(w.Deadline, w.roundTrip)) }
func (w *Wait) hurried() bool                { return w.untilLastCall() <= 0 }

// Contended reports whether other Clients are most likely waiting too, so that a grant request would be refused.
func (w *Wait) Contended() bool { return w.expected.time > 0 }

// FirstPause is how long the call waits before it asks at all. A Client that has just had its turn after standing in line
// would otherwise be the first to ask again, and would hold up the runner-up.
func (w *Wait) FirstPause() time.Duration {
	return min(w.expected.time/5*4-time.Since(w.Began), slowestPoll, w.untilLastCall())
}

// ahead is the time until the call's turn, as a multiple of its wait so far and the expected one together. It assumes
// that etcd's revision grows at an even rate.
func (w *Wait) ahead() float64 {
	return float64(max(w.due-w.newest, 0)) / float64(max(w.newest-w.revision+w.expected.revisions, 1))
}

// farOff reports whether more than a fiftieth of the wait is still to come, and more than about six grants.
func (w *Wait) farOff() bool { return w.ahead() > 1.0/50 && w.due-w.newest > 24 }

// GivesWay reports whether the call must leave one of these names to its runner-up.
func (w *Wait) GivesWay(keys []string) bool {
	return !w.hurried() && slices.ContainsFunc(keys, func(key string) bool {
		return w.follows(w.names[key]) && w.names[key].free < staleAfter
	})
}

// Constrain adds compares to a grant, so that it fails if an earlier waiter has taken a hint since the hints were last
// seen. It also makes the grant delete the hints that are this wait's own, or stale.
func (w *Wait) Constrain(grant *store.Change, keys []string) {
	if w.hurried() {
		return
	}
	for _, key := range keys {
		switch n := w.names[key]; {
		case n.hint == 0:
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
		delete(w.names, key)
	}
}

// Claims returns a change for each hint that the call should take now. The change compares tickets and not the hint's
// revision, so that a waiter far from etcd still wins against nearer waiters that began later. A call whose turn is far
// off takes no hint, since an earlier waiter would soon take the hint over.
func (w *Wait) Claims(hasLease bool) (claims []*store.Change) {
	now := time.Now()
	if now.Before(w.hintAt) || w.stuckOn != "" && w.names[w.stuckOn].token == w.stuckWith || w.hurried() || w.farOff() ||
		!hasLease && !w.busy && now.Before(w.leaseAt) {
		return nil
	}
	for key, n := range w.names {
		if !w.owns(n) && !w.follows(n) {
			claims = append(claims, &store.Change{
				If: []clientv3.Cmp{clientv3.Compare(clientv3.Value(key), "<", w.ticket)}, Unless: true,
				Put: []store.Entry{{Key: key, Value: w.ticket}}, Else: []string{key},
			})
		}
	}
	return claims
}

// Claimed records the outcome of a change that Claims returned.
func (w *Wait) Claimed(claim *store.Change, out store.Outcome) {
	n := w.names[claim.Put[0].Key]
	if n.ticket, n.hint, n.hintedAt, n.free = w.ticket, out.Revision, time.Now(), 0; !out.Wrote {
		n.ticket, n.hint = string(out.Found[0].Value), out.Found[0].ModRevision
	}
	w.names[claim.Put[0].Key] = n
}

// SetBack keeps the call from taking hints for a pause, which grows from nothing to half a minute.
func (w *Wait) SetBack() {
	w.hintAt = time.Now().Add(time.Second<<min(w.setbacks, 5) - time.Second)
	w.setbacks++
}

// Hints counts the hints that are this wait's own.
func (w *Wait) Hints() (own int) {
	for _, n := range w.names {
		if w.owns(n) {
			own++
		}
	}
	return own
}

// Yielding reports whether the call is leaving a free name to its runner-up.
func (w *Wait) Yielding() bool {
	for _, n := range w.names {
		if w.follows(n) && n.token == 0 {
			return true
		}
	}
	return false
}

// Pause returns how long to wait before reading again, given whether the call is watching its names.
//
// A call that is not watching sleeps for four fifths of the estimated time until its turn. The estimate is rough, so no
// sleep is longer than the call has waited, or expects to wait. When its turn seems near and does not come, as in a
// crowd that began together, the call backs off, and does so faster if etcd is slow.
func (w *Wait) Pause(watching bool) time.Duration {
	now := time.Now()
	pause := min(time.Duration(min(w.ahead()*4/5, 1)*float64(now.Sub(w.Began)+w.expected.time)), slowestPoll)
	if poll := min(w.poll*max(w.roundTrip/fastestPoll, 1), task.Jitter(slowestPoll)); poll > pause && (!watching || w.Yielding()) {
		pause, w.poll = poll, w.polls.NextBackOff()
	}
	pause = max(pause, min(now.Sub(w.changedAt)/4, task.Jitter(slowestPoll))) // In a line that stands still, no turn is near.
	if watching && !w.Yielding() {
		pause = max(time.Second, now.Sub(w.changedAt)) // These reads only check that it is still the runner-up, and grow ever rarer.
	}
	pause = max(pause, task.Jitter(time.Duration(w.queue.all.Len())*pollCost))
	for _, n := range w.names {
		if w.follows(n) && n.token == 0 && n.free < staleAfter {
			pause = min(pause, staleAfter-n.free)
		}
	}
	if w.hurried() {
		return pause
	}
	return min(pause, w.untilLastCall())
}
