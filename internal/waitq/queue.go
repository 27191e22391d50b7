// Package waitq puts the callers of one Client that want the same lock in a queue, of which only the head asks etcd, and
// decides when it does. Nothing is queued in etcd.
package waitq

import (
	"context"
	"math/rand/v2"
	"strings"
	"sync"
	"time"

	"github.com/etcdlock/etcdlock/internal/watch"
)

// linger is how long a queue outlasts its last caller, to know one who comes straight back.
const linger = 2 * giveWay

// Queues is the wait queues of one Client. Set its exported fields before its first use.
type Queues struct {
	// Subscribe is [watch.Hub.Subscribe].
	Subscribe func(key string, after int64, notify func(watch.Event)) (stop func())
	// Rival tells from a lease whose it is.
	Rival func(lease int64) int32

	mu      sync.Mutex // guards the queues too; Subscribe and its stop are called without it
	queues  map[string]*Queue
	waiting int // queues that have waiters
}

// A Queue is the callers that want all of some keys, or any one of them.
type Queue struct {
	all    *Queues
	id     string
	keys   []string
	anyOne bool
	head   chan struct{} // full while there is a head; a channel serves its senders in order
	wake   chan struct{}

	waiters, holders int
	idle             *time.Timer
	unwatch          []func()
	schedule         Schedule
	latest           error     // the latest outcome, or nil if nothing is known
	overdue          time.Time // when the head's request, if it has one under way, starts to look like an outage
}

// Join adds a caller to the queue for these keys, which are sorted. The caller must Leave.
func (qs *Queues) Join(keys []string, anyOne bool) *Queue {
	id := strings.Join(keys, "\n")
	if anyOne = anyOne && len(keys) > 1; anyOne {
		id += "\n"
	}
	qs.mu.Lock()
	defer qs.mu.Unlock()
	q := qs.queues[id]
	if q == nil {
		q = &Queue{all: qs, id: id, keys: keys, anyOne: anyOne, head: make(chan struct{}, 1), wake: make(chan struct{}, 1)}
		if qs.queues == nil {
			qs.queues = map[string]*Queue{}
		}
		qs.queues[id] = q
	}
	if q.waiters++; q.waiters == 1 {
		qs.waiting++
	}
	return q
}

// Leave takes a caller out of the queue.
func (q *Queue) Leave() {
	q.all.mu.Lock()
	defer q.all.mu.Unlock()
	if q.waiters--; q.waiters == 0 {
		q.all.waiting--
		q.lingerOn()
	}
}

// lingerOn's caller holds the mutex.
func (q *Queue) lingerOn() {
	if q.waiters == 0 && q.holders <= 0 { // The next caller must not take the last one's outcome for its own.
		q.latest, q.overdue = nil, time.Time{}
	}
	if q.idle == nil {
		q.idle = time.AfterFunc(linger, q.expire)
	} else {
		q.idle.Reset(linger)
	}
}

func (q *Queue) expire() {
	var unwatch []func()
	q.all.mu.Lock()
	if q.waiters == 0 {
		unwatch, q.unwatch = q.unwatch, nil
		q.schedule.waited = false
		if q.holders <= 0 && q.all.queues[q.id] == q {
			delete(q.all.queues, q.id)
		}
	}
	q.all.mu.Unlock()
	for _, stop := range unwatch {
		stop()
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
func (q *Queue) Yield() { <-q.head }

// Await returns when the head should ask, and whether it should read first. It reports false if ctx ends first. With a
// deadline it returns in time for an answer. The request counts as overdue after slack, unless its outcome is reported.
func (q *Queue) Await(ctx context.Context, deadline time.Time, slack time.Duration) (look, ok bool) {
	for ctx.Err() == nil {
		q.follow()
		q.all.mu.Lock()
		at, look := q.schedule.Next()
		left := time.Until(at)
		if left > 0 && q.schedule.Hurried(deadline) {
			left, look = 0, false
		}
		// A request that its caller gave up on stays noted, so that heads with short contexts cannot hide an outage.
		if left <= 0 && q.overdue.IsZero() {
			q.overdue = time.Now().Add(q.schedule.roundTrip + slack)
		}
		q.all.mu.Unlock()
		if left <= 0 {
			return look, true
		}
		select {
		case <-time.After(left):
		case <-q.wake:
		case <-ctx.Done():
		}
	}
	return false, false
}

// follow starts or stops watching, as the schedule wants. Only the head calls it.
func (q *Queue) follow() {
	q.all.mu.Lock()
	watches, after, unwatch := q.schedule.Watches(), q.schedule.way.Revision, q.unwatch
	q.all.mu.Unlock()
	if watches == (unwatch != nil) {
		return
	}
	for _, stop := range unwatch {
		stop()
	}
	if unwatch = nil; watches {
		for _, key := range q.keys {
			unwatch = append(unwatch, q.all.Subscribe(key, after, q.changed))
		}
	}
	q.all.mu.Lock()
	defer q.all.mu.Unlock()
	q.unwatch = unwatch
}

func (q *Queue) changed(e watch.Event) {
	q.update(func(s Schedule, m Moment) Schedule {
		switch {
		case e.Put == nil:
			s = s.Freed(m, e.Revision)
			s.look = s.look || len(q.keys) > 1
		case len(q.keys) == 1: // Of several keys, another may be the one that matters.
			s = s.Taken(m, Sighting{Token: e.Revision, Rival: q.all.Rival(e.Put.Lease), Revision: e.Revision})
		}
		return s
	})
}

// Refused notes that a request, sent at a time, found a grant in the way.
func (q *Queue) Refused(sent time.Time, way Sighting, outcome error) {
	q.answered(outcome, func(s Schedule, m Moment) Schedule { return s.Refused(m, sent, way) })
}

// Unavailable notes that etcd did not answer.
func (q *Queue) Unavailable(outcome error) { q.answered(outcome, Schedule.Unavailable) }

// Failed notes an error that concerns the head alone.
func (q *Queue) Failed() { q.answered(nil, func(s Schedule, _ Moment) Schedule { return s }) }

// Granted notes that the head has the lock. The outcome is for the callers behind it. [Queues.Released] must be called
// when the lock ends, even if that is before Granted.
func (q *Queue) Granted(sent time.Time, token int64, outcome error) {
	q.answered(outcome, func(s Schedule, m Moment) Schedule {
		if s = s.Granted(m, sent, token, !q.anyOne); q.holders < 0 {
			s = s.Released(m, 0)
		}
		q.holders++
		return s
	})
}

// Released wakes the queue that a lock came from, if any, and those for each of its keys. The revision is that of its
// release, or 0 if it ended otherwise.
func (qs *Queues) Released(from *Queue, keys []string, revision int64) {
	qs.mu.Lock()
	defer qs.mu.Unlock()
	released := func(s Schedule, m Moment) Schedule { return s.Released(m, revision) }
	if from != nil {
		from.holders--
		from.apply(released)
		from.lingerOn()
	}
	for _, key := range keys {
		if q := qs.queues[key]; q != nil && q != from {
			q.apply(released)
		}
	}
}

// Outcome returns the latest word on the lock, which is nil if there is none, and whether etcd has been silent since.
func (q *Queue) Outcome() (overdue bool, latest error) {
	q.all.mu.Lock()
	defer q.all.mu.Unlock()
	return !q.overdue.IsZero() && time.Now().After(q.overdue), q.latest
}

func (q *Queue) answered(outcome error, step func(Schedule, Moment) Schedule) {
	q.update(func(s Schedule, m Moment) Schedule {
		q.latest, q.overdue = outcome, time.Time{}
		return step(s, m)
	})
}

func (q *Queue) update(step func(Schedule, Moment) Schedule) {
	q.all.mu.Lock()
	defer q.all.mu.Unlock()
	q.apply(step)
}

// apply's caller holds the mutex.
func (q *Queue) apply(step func(Schedule, Moment) Schedule) {
	q.schedule = step(q.schedule, Moment{Now: time.Now(), Chance: rand.Float64(), Queues: q.all.waiting})
	select {
	case q.wake <- struct{}{}:
	default:
	}
}
