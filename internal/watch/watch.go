// Package watch tells subscribers when to read their keys again.
//
// While there are few keys, each has an etcd watch of its own, so that a Client hears of nothing else. Many keys share one
// watch on their whole range: the etcd client opens watches one round trip at a time, and keeps a goroutine for each.
//
// Every watch starts from the present, since etcd serves one from the past by reading all history under its store's
// lock. A change between a subscriber's revision and the watch's start would be missed, so the subscriber is notified
// of such a gap as if it were a change.
//
// A watch is silent on an unresponsive member. A held lock can afford that, because its renewals read its record anyway. For
// the other subscribers, called followers, the Hub checks that the watches keep up with etcd, so that they need not each poll.
package watch

import (
	"context"
	"crypto/rand"
	"math"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/task"
)

// maxKeys is how many keys may have watches of their own. Above that, all keys share one watch, until their number has
// fallen to half of maxKeys.
const maxKeys = 128

// The stream stays open for linger after its last subscriber has gone. With a password it stays for longer, since a new
// stream has to log in.
const linger, lingerLoggedIn = 3 * time.Second, 10 * time.Minute

// The watches are checked about every auditEvery, or every readCost times the number of followers if that is longer.
const auditEvery, readCost = time.Second, 500 * time.Microsecond

// Config sets up a Hub.
type Config struct {
	Etcd      *clientv3.Client
	From, End string // the range that all keys are in
	Quiet     string // a key that may be watched, and is never written
	Check     func(*pb.ResponseHeader) error
	Revision  func(context.Context) (int64, error) // by a linearizable read
	Life      context.Context
	Tasks     *task.Group
}

// A Hub is the watches of one Client.
type Hub struct {
	cfg  Config
	name string

	mu          sync.Mutex
	subscribers map[string]map[*subscriber]struct{}
	running     bool
	stream      *stream   // nil between streams
	usedAt      time.Time // when a subscriber last came or went
	crowdedAt   time.Time // when there were last too many keys to go back to watching each

	followers int
	auditing  bool
	heard     int64 // the followers have been told of all changes up to this revision
}

type subscriber struct {
	after   int64
	notify  func(deleted bool)
	follows bool
}

// NewHub does no I/O.
func NewHub(cfg Config) *Hub {
	return &Hub{cfg: cfg, name: rand.Text(), subscribers: map[string]map[*subscriber]struct{}{}}
}

// Subscribe calls notify when the key may have changed since a revision. notify runs under the Hub's mutex, so it must
// not block or use the Hub. It may be called before Subscribe returns, and is not called while the watch is silent. Its
// argument is true if etcd reported a delete, and false for a put or a gap.
func (h *Hub) Subscribe(key string, after int64, notify func(deleted bool)) (stop func()) {
	return h.add(key, &subscriber{after: after, notify: notify})
}

// Follow is Subscribe for a caller that does not poll. It also calls notify, about every second, while the watch lags or
// etcd gives no answer.
func (h *Hub) Follow(key string, after int64, notify func(deleted bool)) (stop func()) {
	return h.add(key, &subscriber{after: after, notify: notify, follows: true})
}

func (h *Hub) add(key string, sub *subscriber) (stop func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if sub.follows {
		if h.followers++; !h.auditing && h.cfg.Life.Err() == nil {
			h.auditing, h.heard = true, sub.after
			h.cfg.Tasks.Go(func() { h.audit(sub.after) })
		}
	}
	if h.subscribers[key] == nil {
		h.subscribers[key] = map[*subscriber]struct{}{}
	}
	h.subscribers[key][sub] = struct{}{}
	h.usedAt = time.Now()
	missed := sub.follows && sub.after < h.heard // The audit will not report those revisions again.
	if h.stream != nil {
		missed = h.stream.cover(key).missed(sub) || missed
	} else if !h.running && h.cfg.Life.Err() == nil {
		h.running = true
		h.cfg.Tasks.Go(h.run)
	}
	if missed {
		sub.notify(false)
	}

	return func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		if h.usedAt = time.Now(); sub.follows {
			h.followers--
		}
		if delete(h.subscribers[key], sub); len(h.subscribers[key]) == 0 {
			delete(h.subscribers, key)
			if h.stream != nil {
				h.stream.closeFeed(key)
			}
		}
	}
}

// audit runs while there are followers. Each round reads etcd's revision, and asks the stream how far it has got. If
// the stream does not soon report that revision, the followers are told to read for themselves.
func (h *Hub) audit(last int64) {
	for pause, slow := auditEvery, false; task.Sleep(h.cfg.Life, task.Jitter(pause/2)); {
		h.mu.Lock()
		followers, s := h.followers, h.stream
		h.auditing = followers > 0
		h.mu.Unlock()
		if followers == 0 {
			return
		}
		pause = max(auditEvery, time.Duration(followers)*readCost)

		// The followers hear early of what may be an outage, but only once, because their reads would keep a slow etcd slow.
		wasSlow, sent := slow, time.Now()
		overdue := time.AfterFunc(auditEvery, func() {
			if !wasSlow {
				h.tellFollowers(math.MaxInt64)
			}
		})
		revision, err := h.cfg.Revision(h.cfg.Life)
		if slow = !overdue.Stop(); err != nil || revision < last {
			h.tellFollowers(math.MaxInt64)
		}
		if err == nil {
			last = revision
		}

		// The stream's member may be a little behind the member that was read, and the stream's answer takes a round trip.
		roundTrip := min(time.Since(sent), auditEvery/2)
		if task.Sleep(h.cfg.Life, pause/8) && s != nil {
			h.cfg.Tasks.Go(s.requestProgress) // It blocks while the etcd client reopens the stream.
		}
		task.Sleep(h.cfg.Life, pause/8+roundTrip)
		h.mu.Lock()
		lagging := h.heard < last
		h.heard = max(h.heard, last)
		h.mu.Unlock()
		if lagging {
			h.tellFollowers(last)
		}
	}
}

// tellFollowers tells the followers that began to follow before the given revision to read for themselves.
func (h *Hub) tellFollowers(revision int64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.tell(everything, false, func(sub *subscriber) bool { return sub.follows && sub.after < revision })
}

// tell notifies the subscribers of a key, or of all keys, that are wanted. The caller holds h.mu.
func (h *Hub) tell(key string, deleted bool, wanted func(*subscriber) bool) {
	if key == everything {
		for key := range h.subscribers {
			h.tell(key, deleted, wanted)
		}
	}
	for sub := range h.subscribers[key] {
		if wanted(sub) {
			sub.notify(deleted)
		}
	}
}
