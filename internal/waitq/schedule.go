package waitq

import (
	"slices"
	"time"
)

const (
	// A queue that does not watch asks again after firstRetry, or after a multiple of it in a crowd.
	firstRetry = 5 * time.Millisecond
	// One that does, or that has met an outage, polls at pauses that grow between these.
	firstPoll, slowestPoll = 100 * time.Millisecond, 600 * time.Millisecond
	// pollCost spaces the polls of a Client with thousands of queues, so that together they make 2,000 a second.
	pollCost = 500 * time.Microsecond
	// standing is how long a wait must have lasted to be worth a watch.
	standing = 15 * time.Millisecond
	// From crowd rivals on, a watch would wake too many for each release, unless releases are rare.
	crowd = 4
	// remembered is how many of the latest grants in the way the number of rivals is taken from.
	remembered = 64
	// A Client that has held a name back to back for longestRun gives way for giveWay, which costs it 3% of its time. It
	// cannot see a rival that is too far away to win a race, and so never makes it wait.
	longestRun, giveWay = 3 * time.Second, 100 * time.Millisecond
)

// A Sighting is a grant that was in the way.
type Sighting struct {
	Token    int64 // changes with the grant
	Rival    int32 // tells the Clients apart; 0 for this one
	Revision int64 // at which it was seen
}

// A Moment is what a Schedule needs from outside.
type Moment struct {
	Now    time.Time
	Chance float64 // from 0 to 1
	Queues int     // that have waiters, in this Client
}

// A Schedule decides when a queue next asks etcd, and how. It is a value, and each method is a pure function.
//
// A refused grant costs etcd a raft entry, and a read does not. So a queue reads first, unless it has reason to think that
// the lock is free and few others want it. And the more rivals it has seen, the more it spreads its requests in time.
type Schedule struct {
	due, notBefore time.Time
	look           bool // read before sending a grant
	misses         int  // requests since the latest grant to this queue
	roundTrip      time.Duration

	rivals   []int32       // newest first; never changed in place
	way      Sighting      // the latest grant in the way
	since    time.Time     // when that was first seen
	stood    time.Duration // how long the one before, or this one if longer, is known to have stood
	freedAt  int64         // the revision of a release since
	waitedAt time.Time     // the first refusal of this wait
	waited   bool          // some wait has been worth a watch

	own        bool // the grant in the way is this queue's, whose release it will hear of first hand
	run        time.Time
	releasedAt time.Time
}

// Next returns when to ask, and whether to read first.
func (s Schedule) Next() (at time.Time, look bool) { return later(s.due, s.notBefore), s.look }

// Hurried reports whether a caller who waited for Next would have no time left for an answer.
func (s Schedule) Hurried(deadline time.Time) bool {
	at, _ := s.Next()
	return !deadline.IsZero() && at.Add(3*s.roundTrip+firstRetry).After(deadline)
}

// Watches reports whether the queue should hear of releases, rather than find them by asking often.
func (s Schedule) Watches() bool {
	return s.waited && (s.crowd() < crowd || s.stood >= max(standing, s.retry()))
}

// Refused follows a request, sent at a time, that found a grant in the way.
func (s Schedule) Refused(m Moment, sent time.Time, way Sighting) Schedule {
	if s.misses++; s.misses == 1 {
		s.waitedAt = m.Now
	}
	s.roundTrip, s.waited = m.Now.Sub(sent), s.waited || m.Now.Sub(s.waitedAt) >= standing
	if way.Token == s.way.Token {
		s.stood = max(s.stood, sent.Sub(s.since))
	}
	if way.Revision >= s.way.Revision {
		s = s.see(m, way)
	}
	if s = s.retryLater(m); s.freedAt > way.Revision { // The news of its release came before the answer.
		return s.wake(m, true)
	}
	return s
}

// Taken follows the news that the lock has a new holder, which saves asking.
func (s Schedule) Taken(m Moment, way Sighting) Schedule {
	if way.Revision <= s.way.Revision {
		return s
	}
	return s.see(m, way).retryLater(m)
}

// Freed follows the news of a release, or of a gap in the news if the revision is 0.
func (s Schedule) Freed(m Moment, revision int64) Schedule {
	switch {
	case s.own || revision != 0 && revision <= s.way.Revision:
		return s
	case revision == 0:
		s.freedAt = max(s.freedAt, s.way.Revision+1)
	default:
		s.freedAt, s.stood = revision, m.Now.Sub(s.since)
	}
	return s.wake(m, revision != 0)
}

// Unavailable follows a request that etcd did not answer.
func (s Schedule) Unavailable(m Moment) Schedule {
	s.misses++
	s.notBefore, s.look = m.Now.Add(s.poll(m)), true
	return s
}

// Granted follows a request, sent at a time, that got the lock. If that is exclusive, it is in the next caller's way.
func (s Schedule) Granted(m Moment, sent time.Time, token int64, exclusive bool) Schedule {
	if s.misses > 0 || exclusive && sent.Sub(s.releasedAt) >= giveWay || s.run.IsZero() {
		s.run = m.Now
	}
	if s.misses == 0 { // The crowd may have gone.
		s.rivals = s.rivals[:len(s.rivals)/2]
	}
	s.misses, s.roundTrip, s.own, s.due = 0, m.Now.Sub(sent), exclusive, m.Now
	if s.way, s.since, s.look = (Sighting{Token: token, Revision: token}), m.Now, true; exclusive {
		s.due = m.Now.Add(s.poll(m))
	}
	return s
}

// Released follows the end of one of this Client's own locks, whose record was gone by a revision if that is not 0. Having
// seen rivals, the queue gives them time to hear of it, or it would beat them nearly every time.
func (s Schedule) Released(m Moment, revision int64) Schedule {
	if revision != 0 && revision < s.way.Revision { // A rival has it already.
		return s
	}
	s.own, s.look, s.due = false, s.crowd() > 1, m.Now
	s.way.Revision, s.freedAt, s.releasedAt = max(s.way.Revision, revision), max(s.freedAt, revision), m.Now
	switch {
	case s.crowd() == 0:
	case s.crowd() < crowd || s.Watches():
		s.due = m.Now.Add(s.spread() + min(3*s.roundTrip, giveWay/2))
	default:
		s.due = m.Now.Add(jitter(m, s.retry()))
	}
	// If another hold as long as this one would take the run far past its limit, it ends now.
	if run := m.Now.Sub(s.run); !s.run.IsZero() && (run >= longestRun || run+min(m.Now.Sub(s.since), run) >= longestRun*3/2) {
		s.notBefore = m.Now.Add(giveWay)
		s.run = s.notBefore
	}
	return s
}

func (s Schedule) see(m Moment, way Sighting) Schedule {
	if way.Token != s.way.Token {
		if way.Rival != 0 {
			s.rivals = slices.Concat([]int32{way.Rival}, s.rivals[:min(len(s.rivals), remembered-1)])
		}
		s.since, s.own = m.Now, false
	}
	s.way = way
	return s
}

func (s Schedule) retryLater(m Moment) Schedule {
	pause := jitter(m, s.retry())
	if s.own || s.Watches() {
		pause = s.poll(m)
	}
	s.due, s.look = m.Now.Add(pause), true
	return s
}

func (s Schedule) wake(m Moment, free bool) Schedule {
	if at := m.Now.Add(time.Duration(m.Chance * float64(s.spread()))); at.Before(s.due) {
		s.due = at
	}
	s.look = !free || s.crowd() > 1
	return s
}

// crowd counts the rivals that have been seen of late.
func (s Schedule) crowd() (n int) {
	for i, rival := range s.rivals {
		if !slices.Contains(s.rivals[:i], rival) {
			n++
		}
	}
	return n
}

// retry is the pause of a queue that does not watch. It grows when etcd is slow.
func (s Schedule) retry() time.Duration {
	return min(max(firstRetry, time.Duration(s.crowd())*max(s.roundTrip/2, time.Millisecond)), slowestPoll)
}

// spread is the time over which rivals that hear of one release ask, so that most hear of the next grant first.
func (s Schedule) spread() time.Duration {
	each := max(min(s.stood/4, 20*time.Millisecond), s.roundTrip/2, time.Millisecond)
	return min(time.Duration(max(s.crowd()-1, 0))*each, slowestPoll)
}

func (s Schedule) poll(m Moment) time.Duration {
	return jitter(m, max(min(firstPoll<<min(s.misses/2, 3), slowestPoll), time.Duration(m.Queues)*pollCost))
}

func jitter(m Moment, d time.Duration) time.Duration {
	return time.Duration((0.5 + m.Chance) * float64(d))
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
