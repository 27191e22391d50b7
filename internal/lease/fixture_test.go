package lease

// These tests run on fake time, against scripted answers. A goroutine that outlives the Manager fails its test.

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/faketime"
	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/store"
	"github.com/etcdlock/etcdlock/internal/task"
)

const (
	ttl, renewEvery = 10 * time.Second, 3 * time.Second
	token, readAt   = 7, 30 // the revisions of every grant and every read
	never           = 24 * time.Hour
)

// A script is how the Store answers.
type script struct {
	grantAfter time.Duration
	grantErr   error
	renewAfter time.Duration
	renewErr   error
	listed     []string
	listErr    error
	readAfter  time.Duration
	writeErr   error
	closed     bool
	found      map[string]*mvccpb.KeyValue
}

// A fixture is a Manager, and the Store that it asks.
type fixture struct {
	*Manager
	t      *testing.T
	asleep atomic.Int64
	end    context.CancelFunc // of the Client's life

	lock     sync.Mutex
	script   script
	grants   int
	renewals map[clientv3.LeaseID]int
	deleted  []string
}

func onFakeTime(t *testing.T, test func(*testing.T, *fixture)) {
	t.Helper()
	faketime.Test(t, func(t *testing.T) {
		f := &fixture{t: t, renewals: map[clientv3.LeaseID]int{}, script: script{found: map[string]*mvccpb.KeyValue{}}}
		before, clock := longestSlept.Swap(0), suspended
		suspended = func() time.Duration { return time.Duration(f.asleep.Load()) }
		life, end := context.WithCancel(context.Background())
		f.end = end
		tasks := new(task.Group)
		f.Manager = NewManager(Config{
			TTL: ttl, RenewEvery: renewEvery, Store: (*stub)(f), Hedger: &hedge.Hedger{Delay: 300 * time.Millisecond}, Life: life, Tasks: tasks,
		})
		defer func() {
			end()
			f.Close()
			tasks.Wait()
			synctest.Wait()
			suspended = clock
			longestSlept.Store(before)
		}()
		test(t, f)
	})
}

func (f *fixture) with(do func(*script)) {
	synctest.Wait()
	f.lock.Lock()
	defer f.lock.Unlock()
	do(&f.script)
}

// put has reads find a key.
func (f *fixture) put(key string, id clientv3.LeaseID, revision int64) {
	f.with(func(s *script) {
		s.found[key] = &mvccpb.KeyValue{Key: []byte(key), Lease: int64(id), ModRevision: revision}
	})
}

func (f *fixture) reserve(ttl time.Duration, keys ...string) *Reservation {
	f.t.Helper()
	r, err := f.Reserve(f.t.Context(), time.Now(), ttl, keys, keys)
	if err != nil {
		f.t.Fatal(err)
	}
	return r
}

func (f *fixture) hold(ttl time.Duration, keys ...string) *holder {
	f.t.Helper()
	h := &holder{Reservation: f.reserve(ttl, keys...)}
	for _, key := range keys {
		f.put(key, h.ID(), token)
	}
	if err := h.Own(f.t.Context(), time.Now(), token, h); err != nil {
		f.t.Fatal(err)
	}
	return h
}

func (f *fixture) wantDeleted(want ...string) {
	f.t.Helper()
	var got []string
	if f.with(func(*script) { got = slices.Sorted(slices.Values(f.deleted)) }); !slices.Equal(got, want) {
		f.t.Fatalf("deleted %v; want %v", got, want)
	}
}

type holder struct {
	*Reservation
	why atomic.Pointer[error]
}

func (h *holder) Renewed(error)  {}
func (h *holder) Lost(why error) { h.why.CompareAndSwap(nil, &why) }

func (h *holder) lost() error {
	synctest.Wait()
	if why := h.why.Load(); why != nil {
		return *why
	}
	return nil
}

type stub fixture

func (s *stub) note(do func()) script {
	s.lock.Lock()
	defer s.lock.Unlock()
	do()
	return s.script
}

func (s *stub) read(keys []string) (reads []store.Read) {
	s.note(func() {
		for _, key := range keys {
			reads = append(reads, store.Read{Found: s.script.found[key], Revision: readAt})
		}
	})
	return reads
}

func (s *stub) GrantLease(_ context.Context, ttl time.Duration) (store.Granted, error) {
	granted := store.Granted{TTL: ttl, Sent: time.Now()}
	now := s.note(func() { s.grants++; granted.ID = clientv3.LeaseID(s.grants) })
	time.Sleep(now.grantAfter)
	return granted, now.grantErr
}

func (s *stub) Lease(context.Context, clientv3.LeaseID) (store.LeaseState, error) {
	now := s.note(func() {})
	return store.LeaseState{TTL: ttl, Keys: slices.Clone(now.listed)}, now.listErr
}

func (s *stub) KeepAlive(_ context.Context, id clientv3.LeaseID) (store.LeaseState, error) {
	s.note(func() { s.renewals[id]++ })
	return store.LeaseState{TTL: ttl}, nil
}

func (s *stub) Renew(ctx context.Context, r store.Renewal) (store.Renewed, error) {
	sent, now := time.Now(), s.note(func() { s.renewals[r.Lease]++ })
	if now.renewAfter > 0 && !task.Sleep(ctx, now.renewAfter) {
		return store.Renewed{}, hedge.ErrNoAnswer
	}
	return store.Renewed{Sent: sent, TTL: r.TTL, Reads: s.read(r.Records)}, now.renewErr
}

func (s *stub) ReadForSweep(_ context.Context, keys ...string) ([]store.Read, error) {
	reads := s.read(keys)
	time.Sleep(s.note(func() {}).readAfter)
	return reads, nil
}

func (s *stub) Write(_ context.Context, _ time.Time, ch *store.Change) (store.Outcome, bool, error) {
	if len(ch.Delete) != 1 {
		return store.Outcome{}, false, errors.New("only sweeps write here")
	}
	now := s.note(func() {
		if s.script.writeErr == nil {
			s.deleted = append(s.deleted, ch.Delete[0])
			delete(s.script.found, ch.Delete[0])
		}
	})
	return store.Outcome{Wrote: true}, false, now.writeErr
}

func (s *stub) Closed() bool { return s.note(func() {}).closed }
func (s *stub) HangUp()      {}
