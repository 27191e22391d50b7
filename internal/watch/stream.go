package watch

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/metadata"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/task"
)

const (
	// everything stands for the whole range where a key is expected.
	everything = ""
	// progressEvery bounds the history that etcd reads when a connection breaks: the etcd client resumes each watch from
	// the last revision that it has heard of, and etcd reports none unasked for ten minutes.
	progressEvery = time.Second
	// A stream that failed is replaced after a pause of up to retryOutage. If etcd refused the stream, the pause may grow
	// to retryRefusal, because each try can cost a login.
	retryOutage, retryRefusal = 400 * time.Millisecond, 3 * time.Second
	// createGrace is how long a watch that is no longer wanted may take to be created. The etcd client never closes a
	// stream whose last watch was cancelled before it was created.
	createGrace = time.Second
	// gapEvery is how often subscribers whose watches are queued for creation are told to read for themselves.
	gapEvery = 50 * time.Millisecond
)

var (
	errClosed       = errors.New("the watch was closed")
	errDisconnected = errors.New("the connection is going away")
)

// A stream is the watches on one gRPC stream. When one watch fails the whole stream is replaced, since a stream stays
// with its member and its first auth token. Its maps are guarded by the Hub's mutex.
type stream struct {
	hub   *Hub
	named context.Context // never ends, and has the metadata by which the etcd client picks the stream
	ctx   context.Context
	end   context.CancelCauseFunc
	feeds map[string]*feed
	wg    sync.WaitGroup

	creating chan struct{} // full while the watch on a key is being created
	gapAt    time.Time
	linger   time.Duration
}

// A feed is one etcd watch.
type feed struct {
	close    context.CancelFunc
	openedAt time.Time
	created  bool
	passed   int64 // changes up to this revision have gone by; 0 if a proxy left the revision out
}

func (f *feed) missed(sub *subscriber) bool {
	return f.created && (f.passed > sub.after || f.passed == 0)
}

// run keeps a stream open while there are subscribers.
func (h *Hub) run() {
	pauses := task.Backoff(10*time.Millisecond, retryRefusal)
	for failures := 0; ; failures++ {
		began := time.Now()
		// A few names are reused, so that a stream which the etcd client has left open is taken up again, and closed.
		err := h.newStream(fmt.Sprint(h.name, failures%4)).serve()
		if time.Since(began) > hedge.Timeout {
			pauses.Reset()
		}
		if pause := pauses.NextBackOff(); hedge.Transient(err) && !errors.Is(err, context.Canceled) {
			task.Sleep(h.cfg.Life, min(pause, task.Jitter(retryOutage)))
		} else if !errors.Is(err, context.Canceled) {
			task.Sleep(h.cfg.Life, pause)
		}
		h.mu.Lock()
		h.running = len(h.subscribers) > 0 && h.cfg.Life.Err() == nil
		done := !h.running
		h.mu.Unlock()
		if done {
			return
		}
	}
}

func (h *Hub) newStream(name string) *stream {
	// The etcd client keeps a stream for each set of metadata. NewWatcher would also give a new one, but would bypass a
	// namespace wrapper.
	s := &stream{hub: h, feeds: map[string]*feed{}, creating: make(chan struct{}, 1), linger: lingerLoggedIn}
	s.named = metadata.AppendToOutgoingContext(context.Background(), "etcdlock-stream", name)
	// With WithRequireLeader, a member that has lost its leader ends the stream, which then moves to another member. That
	// option is left out for a user with a password: the member may first refuse the auth token, and the etcd client
	// deadlocks, in Watch and in Close, when a stream ends just after a refusal.
	if h.cfg.Etcd.Username == "" {
		s.named, s.linger = clientv3.WithRequireLeader(s.named), linger
	}
	s.ctx, s.end = context.WithCancelCause(h.cfg.Life)
	return s
}

// serve returns why the stream ended: context.Canceled if it was no longer needed.
func (s *stream) serve() error {
	h := s.hub
	h.mu.Lock()
	h.stream = s
	s.coverAll()
	h.mu.Unlock()
	for task.Sleep(s.ctx, progressEvery) {
		h.mu.Lock()
		if len(h.subscribers) > maxKeys/2 {
			h.crowdedAt = time.Now()
		}
		if s.feeds[everything] != nil && time.Since(h.crowdedAt) > linger {
			s.narrow()
		}
		if len(h.subscribers) == 0 && time.Since(h.usedAt) > s.linger {
			s.end(nil)
		}
		h.mu.Unlock()
		s.requestProgress()
	}
	h.mu.Lock()
	h.stream = nil
	h.mu.Unlock()
	s.wg.Wait()
	return context.Cause(s.ctx)
}

// requestProgress has etcd say how far the watches have got.
func (s *stream) requestProgress() {
	s.hub.mu.Lock()
	open := s.feeds[s.hub.cfg.Quiet] != nil && s.ctx.Err() == nil
	s.hub.mu.Unlock()
	if open {
		ctx, cancel := context.WithTimeout(s.named, progressEvery)
		defer cancel()
		defer context.AfterFunc(s.ctx, cancel)()
		_ = s.hub.cfg.Etcd.RequestProgress(ctx) // A stream that has failed says so to its watches.
	}
}

// endWithConnection ends the stream when no member takes new calls. A server that is stopping waits up to 7 s for open
// streams, and in a cluster of one member the locks would run out meanwhile.
func (s *stream) endWithConnection() {
	if conn := s.hub.cfg.Etcd.ActiveConnection(); conn != nil && conn.WaitForStateChange(s.ctx, connectivity.Ready) {
		s.end(errDisconnected)
	}
}

// The caller of the next five holds the Hub's mutex.

// cover returns the feed for a key, which it opens if need be.
func (s *stream) cover(key string) *feed {
	h := s.hub
	if len(h.subscribers) > maxKeys && s.feeds[everything] == nil {
		h.crowdedAt = time.Now()
		s.openFeed(everything)
	}
	if f := s.feeds[everything]; f != nil {
		return f
	}
	if s.feeds[key] == nil {
		s.openFeed(key)
	}
	return s.feeds[key]
}

func (s *stream) coverAll() {
	for key := range s.hub.subscribers {
		s.cover(key)
	}
}

func (s *stream) narrow() {
	s.closeFeed(everything)
	s.coverAll()
}

func (s *stream) openFeed(key string) {
	ctx, cancel := context.WithCancel(s.ctx)
	f := &feed{close: cancel, openedAt: time.Now()}
	s.feeds[key] = f
	s.wg.Go(func() {
		if err := s.follow(ctx, key, f); ctx.Err() == nil {
			s.end(err)
		}
	})
}

func (s *stream) closeFeed(key string) {
	if f := s.feeds[key]; f != nil {
		f.close()
		delete(s.feeds, key)
	}
}

// follow passes on what one watch says, until it fails or ctx ends.
func (s *stream) follow(ctx context.Context, key string, f *feed) error {
	h := s.hub
	// The etcd client creates watches one round trip at a time. So watches queue here instead, where a cancelled watch can
	// leave the queue, and the watch on the whole range can skip it.
	endTurn := func() {}
	if key != everything {
		select {
		case s.creating <- struct{}{}:
			endTurn = func() { <-s.creating }
		case <-ctx.Done():
		}
	}
	if ctx.Err() != nil {
		endTurn()
		return ctx.Err()
	}
	watchCtx, cancel := context.WithCancel(s.named)
	defer cancel()
	created := make(chan struct{})
	defer context.AfterFunc(ctx, func() {
		task.Await(watchCtx, created, createGrace)
		cancel()
	})()
	from, opts := key, []clientv3.OpOption{clientv3.WithCreatedNotify()}
	if key == everything {
		from, opts = h.cfg.From, append(opts, clientv3.WithRange(h.cfg.End))
	}
	responses := h.cfg.Etcd.Watch(watchCtx, from, opts...)
	if watchCtx.Err() == nil {
		s.tellQueued(f)
	}
	close(created)
	endTurn()

	for resp := range responses {
		if err := resp.Err(); err != nil {
			return err
		}
		if err := h.cfg.Check(&pb.ResponseHeader{ // The field is a value up to the 3.6 client, and a pointer from 3.7.
			ClusterId: resp.Header.GetClusterId(), MemberId: resp.Header.GetMemberId(), Revision: resp.Header.GetRevision(),
		}); err != nil {
			return err
		}
		s.receive(key, f, &resp)
	}
	return hedge.Permanent(errClosed)
}

// receive passes on one response of a feed.
func (s *stream) receive(key string, f *feed, resp *clientv3.WatchResponse) {
	h := s.hub
	h.mu.Lock()
	defer h.mu.Unlock()
	if resp.Created {
		f.created, f.passed = true, resp.Header.GetRevision()
		if h.stream == s && s.feeds[h.cfg.Quiet] == nil { // Without a watch, the etcd client would close the stream.
			s.openFeed(h.cfg.Quiet)
			s.wg.Go(s.endWithConnection)
		}
		h.tell(key, false, f.missed)
	}
	if resp.IsProgressNotify() && key == h.cfg.Quiet {
		h.heard = max(h.heard, resp.Header.GetRevision())
	}
	for _, ev := range resp.Events {
		f.passed = ev.Kv.ModRevision
		h.tell(string(ev.Kv.Key), ev.Type == clientv3.EventTypeDelete, f.missed)
	}
}

// tellQueued tells the subscribers whose watches are still queued for creation to read for themselves. It runs only
// after a feed has been created, so that it causes no reads while etcd is silent.
func (s *stream) tellQueued(created *feed) {
	h := s.hub
	h.mu.Lock()
	defer h.mu.Unlock()
	if wide := s.feeds[everything]; time.Since(s.gapAt) >= gapEvery && (wide == nil || !wide.created) {
		for key, f := range s.feeds {
			if !f.created && f != created && time.Since(f.openedAt) >= gapEvery {
				s.gapAt = time.Now()
				for sub := range h.subscribers[key] {
					sub.notify(false)
				}
			}
		}
	}
}
