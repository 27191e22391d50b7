package etcdlock

import (
	"context"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v4"
)

const (
	// A line asks again after a pause between these while the grant in its way is new.
	firstRetry, slowestRetry = 5 * time.Millisecond, 20 * time.Millisecond
	// And between these in an outage, or in case its watch is silent.
	firstPoll, slowestPoll = 100 * time.Millisecond, 600 * time.Millisecond
	// standing is how long a grant must have stood for its release to be worth a watch. On a lock that changes hands
	// faster, every release would wake every Client, and each loser costs etcd a raft entry. Asking at random finds such
	// a lock free about as often.
	standing = 15 * time.Millisecond
)

// A pace decides when a line next asks etcd. It outlasts the line's heads, so that callers who each leave early still
// ask between them.
type pace struct {
	wake chan struct{}

	mu             sync.Mutex
	retries, polls *backoff.ExponentialBackOff
	rival          Token     // the latest grant in the way
	since          time.Time // when it was first seen
	seenAt         int64     // the latest revision at which it was seen
	watched        bool      // some grant has stood, so releases are heard of
	releasedAt     int64     // the revision of a release that has not been acted on
	earliest, due  time.Time // when to ask if there has been a release, and if not
}

func newPace() *pace {
	return &pace{
		wake: make(chan struct{}, 1), retries: newBackoff(firstRetry, slowestRetry), polls: newBackoff(firstPoll, slowestPoll),
	}
}

// wait reports whether the time to ask came before ctx ended.
func (p *pace) wait(ctx context.Context) bool {
	for ctx.Err() == nil {
		left := p.left()
		if left <= 0 {
			return true
		}
		select {
		case <-time.After(left):
		case <-p.wake:
		case <-ctx.Done():
		}
	}
	return false
}

func (p *pace) left() time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.releasedAt > p.seenAt {
		p.due, p.releasedAt = p.earliest, 0
	}
	return time.Until(p.due)
}

// held notes the grant that a request, sent at a time, found at a revision. It reports whether that grant is standing,
// in which case the line must watch from now on.
func (p *pace) held(rival Token, revision int64, sent time.Time) (stands bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	if rival != p.rival {
		p.rival, p.since = rival, now
	}
	p.seenAt, p.earliest = revision, now
	if stands = sent.Sub(p.since) >= standing; !stands {
		p.earliest = now.Add(p.retries.NextBackOff())
	}
	p.due = p.earliest
	if p.watched = p.watched || stands; p.watched {
		p.due = now.Add(p.polls.NextBackOff())
	}
	return stands
}

func (p *pace) unavailable() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.due = time.Now().Add(p.polls.NextBackOff())
	p.earliest = p.due
}

// released is the watch's subscriber.
func (p *pace) released(revision int64, _ bool) {
	p.change(func() { p.releasedAt = revision })
}

// askIn overrules the current pause.
func (p *pace) askIn(moment time.Duration) {
	at := time.Now().Add(moment)
	p.change(func() { p.earliest, p.due = at, at })
}

func (p *pace) change(edit func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	edit()
	select {
	case p.wake <- struct{}{}:
	default:
	}
}
