package etcdlock

import (
	"context"
	"crypto/rand"
	"strings"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"
)

// watches tells holders and waiters when their records change. It keeps one etcd watch for each shard in use. A watch
// for each key would cost two goroutines a lock, and the etcd client opens watches one round trip at a time.
//
// A watch only makes news come sooner: it is silent on a sick member, so renewals and polls never rely on it.
type watches struct {
	client  *Client
	filters []clientv3.OpOption

	mu     sync.Mutex
	feeds  [Shards]*feed
	stream string // names the gRPC stream for new watches
}

// A feed is the watch on one shard.
type feed struct {
	subscribers map[string]map[*subscriber]struct{} // by lock name
	passed      int64                               // changes up to this revision have gone by
	idle        *time.Timer
	cancel      context.CancelFunc
}

type subscriber struct {
	after  int64
	notify func(revision int64, certain bool)
}

// subscribe calls notify, which must not block, when the name's record changes after a revision. If certain is false,
// a change up to that revision may have been missed, and the subscriber should look for itself.
func (w *watches) subscribe(name string, after int64, notify func(revision int64, certain bool)) (stop func()) {
	shard, sub := Shard(name), &subscriber{after: after, notify: notify}
	w.mu.Lock()
	f := w.feeds[shard]
	if f == nil {
		f = w.open(shard, after)
	}
	if f.subscribers[name] == nil {
		f.subscribers[name] = map[*subscriber]struct{}{}
	}
	f.subscribers[name][sub] = struct{}{}
	passed := f.passed
	w.mu.Unlock()
	if passed > after {
		notify(passed, false)
	}

	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		if delete(f.subscribers[name], sub); len(f.subscribers[name]) == 0 {
			delete(f.subscribers, name)
		}
		// The watch stays for a while: a new one waits for etcd's 100 ms catch-up loop, and may have to log in.
		if len(f.subscribers) == 0 && w.client.life.Err() == nil {
			f.idle.Reset(w.client.cfg.RenewEvery)
		}
	}
}

// open starts a shard's feed. The caller holds w.mu.
func (w *watches) open(shard int, after int64) *feed {
	ctx, cancel := context.WithCancel(w.client.life)
	f := &feed{subscribers: map[string]map[*subscriber]struct{}{}, passed: after, cancel: cancel}
	f.idle = time.AfterFunc(w.client.cfg.RenewEvery, func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		if len(f.subscribers) == 0 && w.feeds[shard] == f {
			w.feeds[shard] = nil
			f.cancel()
		}
	})
	w.feeds[shard] = f
	w.client.spawn(func() {
		defer f.idle.Stop()
		w.follow(ctx, f, shardDir(w.client.cfg.Prefix, shard), after+1)
	})
	return f
}

// follow watches dir from a revision on, until ctx ends. When the watch fails or is compacted, the next starts from
// the present, and every subscriber is told to look for what the gap hid.
func (w *watches) follow(ctx context.Context, f *feed, dir string, from int64) {
	// A member that has lost its leader ends such a watch, which then moves to another. But it may first refuse a login's
	// token, and the etcd client deadlocks, in Watch and in Close, when a stream ends just after a refusal.
	if w.client.etcd.Username == "" {
		ctx = clientv3.WithRequireLeader(ctx)
	}
	pauses := newBackoff(10*time.Millisecond, w.client.cfg.RenewEvery)
	for stream := ""; ; from = 0 {
		stream = w.streamOtherThan(stream)
		began := time.Now()
		// The etcd client keeps a stream for each set of metadata. NewWatcher would also give a new one, but would
		// bypass a namespace wrapper.
		watchCtx, cancel := context.WithCancel(metadata.AppendToOutgoingContext(ctx, "etcdlock-stream", stream))
		opts := []clientv3.OpOption{clientv3.WithPrefix(), clientv3.WithRev(from), clientv3.WithCreatedNotify()}
		for resp := range w.client.etcd.Watch(watchCtx, dir, append(opts, w.filters...)...) {
			if resp.Created && from == 0 && resp.Err() == nil {
				w.resumed(f, resp.Header.Revision)
			}
			for _, ev := range resp.Events {
				w.changed(f, strings.TrimPrefix(string(ev.Kv.Key), dir), ev.Kv.ModRevision)
			}
		}
		cancel()
		if time.Since(began) > requestTimeout {
			pauses.Reset()
		}
		if !sleep(ctx, pauses.NextBackOff()) {
			return
		}
	}
}

// streamOtherThan names the stream to watch on, leaving one that has failed: a stream keeps its first auth token, and
// refuses new watches once that has expired.
func (w *watches) streamOtherThan(failed string) string {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.stream == failed {
		w.stream = rand.Text()
	}
	return w.stream
}

func (w *watches) changed(f *feed, name string, revision int64) {
	var due []*subscriber
	w.mu.Lock()
	f.passed = revision
	for sub := range f.subscribers[name] {
		if revision > sub.after {
			due = append(due, sub)
		}
	}
	w.mu.Unlock()
	for _, sub := range due {
		sub.notify(revision, true)
	}
}

func (w *watches) resumed(f *feed, revision int64) {
	var due []*subscriber
	w.mu.Lock()
	f.passed = revision
	for _, subs := range f.subscribers {
		for sub := range subs {
			due = append(due, sub)
		}
	}
	w.mu.Unlock()
	for _, sub := range due {
		sub.notify(revision, false)
	}
}
