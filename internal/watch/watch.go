// Package watch tells subscribers when their keys change.
//
// While there are few keys, each has an etcd watch of its own, so that a Client hears of nothing else. Many keys share one
// watch on their whole range: the etcd client opens watches one round trip at a time, and keeps a goroutine for each.
//
// Every watch starts from the present, since etcd serves one from the past by reading all history under its store's lock.
// Subscribers are told of the gap, and read for themselves.
//
// A watch only makes news come sooner. It is silent on an unresponsive member, so renewals and polls never rely on it.
package watch

import (
	"context"
	"crypto/rand"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/task"
)

// maxKeys is how many keys may have watches of their own. Once there have been more, they get them back at half as many.
const maxKeys = 128

// linger is how long the stream stays open with no subscriber, since a new one may have to log in.
const linger = 3 * time.Second

// An Event is a change of a key, or a gap in which one may have been missed.
type Event struct {
	Gap      bool
	Revision int64
	Put      *mvccpb.KeyValue // nil for a delete or a gap
}

// Config sets up a Hub.
type Config struct {
	Etcd      *clientv3.Client
	From, End string // the range that all keys are in
	Quiet     string // a key that may be watched, and is never written
	Check     func(*pb.ResponseHeader) error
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
}

type subscriber struct {
	after  int64
	notify func(Event)
}

// NewHub does no I/O.
func NewHub(cfg Config) *Hub {
	return &Hub{cfg: cfg, name: rand.Text(), subscribers: map[string]map[*subscriber]struct{}{}}
}

// Subscribe calls notify, which must not block, for each change of the key after a revision. It may do so before it
// returns, and once more after stop.
func (h *Hub) Subscribe(key string, after int64, notify func(Event)) (stop func()) {
	sub := &subscriber{after: after, notify: notify}
	h.mu.Lock()
	if h.subscribers[key] == nil {
		h.subscribers[key] = map[*subscriber]struct{}{}
	}
	h.subscribers[key][sub] = struct{}{}
	h.usedAt = time.Now()
	var missed bool
	if h.stream != nil {
		missed = h.stream.cover(key).missed(after)
	} else if !h.running && h.cfg.Life.Err() == nil {
		h.running = true
		h.cfg.Tasks.Go(h.run)
	}
	h.mu.Unlock()
	if missed {
		notify(Event{Gap: true})
	}

	return func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.usedAt = time.Now()
		if delete(h.subscribers[key], sub); len(h.subscribers[key]) == 0 {
			delete(h.subscribers, key)
			if h.stream != nil {
				h.stream.closeFeed(key)
			}
		}
	}
}

// pick returns the subscribers of a key, or of all keys, that are wanted. The caller holds h.mu.
func (h *Hub) pick(key string, wanted func(after int64) bool) (due []*subscriber) {
	add := func(subs map[*subscriber]struct{}) {
		for sub := range subs {
			if wanted(sub.after) {
				due = append(due, sub)
			}
		}
	}
	add(h.subscribers[key])
	if key == everything {
		for _, subs := range h.subscribers {
			add(subs)
		}
	}
	return due
}

// notify's caller holds no mutex.
func notify(due []*subscriber, e Event) {
	for _, sub := range due {
		sub.notify(e)
	}
}
