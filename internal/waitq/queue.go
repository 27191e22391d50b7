// Package waitq orders the callers that wait for a lock. The callers of one Client stand in a [Queue], and only the
// first of them, the head, asks etcd. Among the heads of all Clients, the head whose [Wait] began first becomes the
// runner-up, and the others let it take the lock next.
package waitq

import (
	"cmp"
	"context"
	"math"
	"strings"
	"sync"
	"time"
)

// lineLasts is how soon after a grant a new wait for the same names must begin, to assume that the line of waiters is
// still as long as it was for that grant.
const lineLasts = 100 * time.Millisecond

// maxIdle bounds how many names a Client remembers as having been left free by their runners-up.
const maxIdle = 1024

// Queues is the wait queues of one Client. Its zero value is ready.
type Queues struct {
	mu     sync.Mutex // guards the queues too
	queues map[string]*Queue
	idle   map[string]name // by hint key, the names that have been seen free under a hint

	contended   string // the queue whose head most recently got its lock after waiting for others
	contendedAt time.Time
	line        line
	roundTrip   time.Duration // of that head's latest request
}

// A Queue is the callers that want all of some keys, or any one of them.
type Queue struct {
	all  *Queues
	id   string
	head chan struct{} // full while there is a head; a channel serves its senders in order

	waiters   int
	first     int64         // the revision of the first answer to a head
	latest    error         // the latest outcome, or nil if nothing is known
	askedAt   time.Time     // when the oldest request since that outcome was sent; zero if there is none
	roundTrip time.Duration // of the latest request that was answered
	wakesAt   time.Time     // when the head ends its latest pause
}

// Join adds a caller to the queue for these keys, which are sorted, and reports whether others are before it. The caller
// must Leave.
func (qs *Queues) Join(keys []string, anyOne bool) (q *Queue, behind bool) {
	id := strings.Join(keys, "\n")
	if anyOne {
		id += "\n"
	}
	qs.mu.Lock()
	defer qs.mu.Unlock()
	if q = qs.queues[id]; q == nil {
		q = &Queue{all: qs, id: id, head: make(chan struct{}, 1)}
		if qs.queues == nil {
			qs.queues = map[string]*Queue{}
		}
		qs.queues[id] = q
	}
	q.waiters++
	return q, q.waiters > 1
}

// Len counts the queues.
func (qs *Queues) Len() int {
	qs.mu.Lock()
	defer qs.mu.Unlock()
	return len(qs.queues)
}

// longestFree notes how long a wait has seen a name free under its hint, and returns the longest that any wait has. Each
// wait counts on from there, so that a hint goes stale even if every call's limit is too short to outwait it.
func (qs *Queues) longestFree(key string, n name) time.Duration {
	qs.mu.Lock()
	defer qs.mu.Unlock()
	if known := qs.idle[key]; known.hint == n.hint && known.free > n.free {
		return known.free
	}
	if n.free > 0 {
		if qs.idle == nil || len(qs.idle) >= maxIdle {
			qs.idle = map[string]name{}
		}
		qs.idle[key] = n
	}
	return n.free
}

// Leave takes a caller out of the queue.
func (q *Queue) Leave() {
	q.all.mu.Lock()
	defer q.all.mu.Unlock()
	if q.waiters--; q.waiters == 0 {
		delete(q.all.queues, q.id)
	}
}

// Lead waits until the caller is the head, and reports whether that came before ctx ended. The head must Yield.
func (q *Queue) Lead(ctx context.Context) bool {
	select {
	case q.head <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

// Yield makes the next caller the head.
func (q *Queue) Yield() {
	q.Pausing(0)
	<-q.head
}

// Pausing notes that the head will not learn of a release for this long.
func (q *Queue) Pausing(d time.Duration) {
	q.all.mu.Lock()
	defer q.all.mu.Unlock()
	q.wakesAt = time.Now().Add(d)
}

// LastCall returns when a caller behind the head must leave the queue, if it is to ask etcd itself before its deadline. asleep
// is true if the head is pausing, and will wake too late to find the name free for that caller.
func (q *Queue) LastCall(deadline time.Time) (at time.Time, asleep bool) {
	q.all.mu.Lock()
	defer q.all.mu.Unlock()
	at = lastCall(deadline, q.roundTrip)
	return at, q.wakesAt.After(time.Now()) && q.wakesAt.After(at.Add(LastCall/2))
}

// Asking notes that the head sends a request. A request that its caller gave up on still counts as unanswered, so that
// heads with short contexts cannot hide an outage.
func (q *Queue) Asking() {
	q.all.mu.Lock()
	defer q.all.mu.Unlock()
	q.askedAt = cmp.Or(q.askedAt, time.Now())
}

// Answered notes the outcome of the head's request, for the callers behind it. The revision is 0 if etcd gave none.
func (q *Queue) Answered(outcome error, revision int64, took time.Duration) {
	q.all.mu.Lock()
	defer q.all.mu.Unlock()
	if q.latest, q.askedAt = outcome, (time.Time{}); revision != 0 {
		q.roundTrip = took
	}
	q.first = cmp.Or(q.first, revision)
}

// NewWait begins the wait of a caller that has become the head. seen is the latest revision that the Client had seen
// when the caller joined the queue.
func (q *Queue) NewWait(began, deadline time.Time, seen int64) *Wait {
	q.all.mu.Lock()
	defer q.all.mu.Unlock()
	w := &Wait{Began: began, Deadline: cmp.Or(deadline, began.Add(math.MaxInt64)), queue: q, names: map[string]name{}}
	if q.all.contended == q.id && time.Since(q.all.contendedAt) <= lineLasts {
		w.expected, w.roundTrip, q.roundTrip = q.all.line, q.all.roundTrip, max(q.roundTrip, q.all.roundTrip)
	}
	if q.first != 0 || w.expected.time > 0 { // Its first request is delayed, so use an earlier revision.
		w.revision = max(seen, q.first)
	}
	return w
}

// Granted ends a wait, and notes the line that the next wait should expect. The expected line shrinks by at most a
// quarter, so that one lucky turn does not reset it.
func (w *Wait) Granted() {
	q, stood := w.queue, w.stood
	if least := (line{w.expected.time / 4 * 3, w.expected.revisions / 4 * 3}); stood.time > 0 && stood.time < least.time {
		stood = least
	}
	q.all.mu.Lock()
	defer q.all.mu.Unlock()
	if stood.time > 0 || q.all.contended == q.id {
		q.all.contended, q.all.contendedAt, q.all.line, q.all.roundTrip = q.id, time.Now(), stood, w.roundTrip
	}
}

// Outcome returns the outcome of the latest answered request, or nil if there is none. overdue is true if a newer
// request has gone unanswered for longer than the last round trip plus slack.
func (q *Queue) Outcome(slack time.Duration) (overdue bool, latest error) {
	q.all.mu.Lock()
	defer q.all.mu.Unlock()
	return !q.askedAt.IsZero() && time.Since(q.askedAt) > q.roundTrip+slack, q.latest
}
