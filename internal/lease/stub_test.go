package lease

// These tests run on fake time, against scripted answers. A goroutine that outlives the Pool fails its test.

import (
	"context"
	"reflect"
	"slices"
	"strings"
	"sync"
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
	ttl, renewEvery, hedgeDelay = 10 * time.Second, 3 * time.Second, 300 * time.Millisecond

	guardDir = "/p/leases/"
	raftTerm = 2 // of every read

	// The revisions of every grant, raise and read.
	token, raisedAt, readAt = 7, 20, 30

	never = 24 * time.Hour
)

// A request is one that the Pool made.
type request struct {
	kind   string // grant, renew, lookup, read, put, raise or delete
	n      int    // counts those of its kind, from 1
	at     time.Duration
	lease  clientv3.LeaseID
	keys   []string
	change *store.Change
}

func (r request) compares(want clientv3.Cmp) bool {
	return slices.ContainsFunc(r.change.If, func(c clientv3.Cmp) bool { return reflect.DeepEqual(c, want) })
}

// An answer is to one request. Its zero value is a success that takes no time.
type answer struct {
	after   time.Duration // past hedge.Timeout, the request gets no answer
	err     error
	unknown bool
	racing  bool // it comes even if the request has just been cancelled

	ttl       time.Duration
	keepalive *store.Keepalive
	outcome   *store.Outcome
	state     *store.LeaseState
	found     map[string]*mvccpb.KeyValue // for the keys that a read does not find as they were granted
}

// A script has the answers to some kinds of request.
type script map[string]func(request) answer

func always(a answer) func(request) answer { return func(request) answer { return a } }

// A fixture is a Pool, and the Store that it asks.
type fixture struct {
	t          *testing.T
	pool       *Pool
	began      time.Time
	close      func()
	explaining time.Duration // how long Explain takes

	mu       sync.Mutex
	script   script
	requests map[string][]request
}

func onFakeTime(t *testing.T, test func(*testing.T, *fixture)) {
	t.Helper()
	faketime.Test(t, func(t *testing.T) {
		life, end := context.WithCancel(context.Background())
		f, tasks := &fixture{t: t, began: time.Now(), requests: map[string][]request{}}, new(task.Group)
		f.pool = NewPool(Config{
			Prefix: "/p/", GuardDir: guardDir, TTL: ttl, RenewEvery: renewEvery,
			Store: f, Hedger: &hedge.Hedger{Delay: hedgeDelay, Tasks: tasks}, Life: life, Tasks: tasks,
		})
		f.close = func() { end(); f.pool.Close(); tasks.Wait() }
		defer f.close()
		test(t, f)
	})
}

func (f *fixture) follow(s script) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.script = s
}

func (f *fixture) serve(ctx context.Context, r request) answer {
	f.mu.Lock()
	r.n, r.at = len(f.requests[r.kind])+1, f.now()
	f.requests[r.kind] = append(f.requests[r.kind], r)
	scripted := f.script[r.kind]
	f.mu.Unlock()
	var a answer
	if scripted != nil {
		a = scripted(r)
	}
	if !task.Sleep(ctx, min(a.after, hedge.Timeout)) && !a.racing || a.after > hedge.Timeout {
		return answer{err: hedge.ErrNoAnswer, unknown: true}
	}
	if !unavailable(a.err) { // The Hedger learns that etcd is answering.
		_, _ = hedge.Do(ctx, f.pool.cfg.Hedger, time.Now(), func(context.Context) (bool, error) { return true, nil })
	}
	return a
}

func (a answer) reads(id clientv3.LeaseID, keys []string) []store.Read {
	reads := make([]store.Read, len(keys))
	for i, key := range keys {
		found, scripted := a.found[key]
		if !scripted {
			found = &mvccpb.KeyValue{ModRevision: token, Lease: int64(id)}
		}
		reads[i] = store.Read{Found: found, Revision: readAt, Term: raftTerm}
	}
	return reads
}

func (f *fixture) GrantLease(ctx context.Context, id clientv3.LeaseID, asked time.Duration) (time.Duration, error) {
	a := f.serve(ctx, request{kind: "grant", lease: id, keys: []string{asked.String()}})
	return max(asked, a.ttl), a.err
}

func (f *fixture) Lease(ctx context.Context, id clientv3.LeaseID, _ ...clientv3.LeaseOption) (store.LeaseState, error) {
	a := f.serve(ctx, request{kind: "lookup", lease: id})
	if a.state != nil {
		return *a.state, a.err
	}
	return store.LeaseState{Known: a.err == nil}, a.err
}

func (f *fixture) Renew(ctx context.Context, id clientv3.LeaseID, keys []string, read func([]store.Read)) (store.Keepalive, error) {
	a := f.serve(ctx, request{kind: "renew", lease: id, keys: keys})
	if a.err != nil {
		return store.Keepalive{}, a.err
	}
	if read(a.reads(id, keys)); a.keepalive != nil {
		return *a.keepalive, nil
	}
	return store.Keepalive{TTL: ttl, Term: raftTerm}, nil
}

// Read finds its keys on the first lease.
func (f *fixture) Read(ctx context.Context, keys ...string) ([]store.Read, error) {
	a := f.serve(ctx, request{kind: "read", keys: slices.Clone(keys)})
	f.mu.Lock()
	defer f.mu.Unlock()
	return a.reads(f.requests["grant"][0].lease, keys), a.err
}

func (f *fixture) Write(ctx context.Context, _ time.Time, ch *store.Change) (store.Outcome, bool, error) {
	r, out := request{kind: "put", lease: ch.Lease, change: ch}, store.Outcome{Wrote: true, Revision: token}
	if len(ch.Put) == 0 {
		r.kind, r.keys = "delete", ch.Delete
	} else if r.keys = []string{ch.Put[0].Key}; strings.HasPrefix(r.keys[0], guardDir) {
		r.kind, out.Revision = "raise", raisedAt
	}
	a := f.serve(ctx, r)
	if a.err != nil {
		out = store.Outcome{}
	} else if a.outcome != nil {
		out = *a.outcome
	}
	return out, a.unknown, a.err
}

func (f *fixture) Explain(err error) error {
	time.Sleep(f.explaining)
	return err
}

func (f *fixture) now() time.Duration { return time.Since(f.began) }

// until lets everything happen that is due by a time.
func (f *fixture) until(at time.Duration) {
	time.Sleep(at - f.now())
	synctest.Wait()
}

// sent returns the requests of a kind, once nothing more happens without time passing.
func (f *fixture) sent(kind string) []request {
	synctest.Wait()
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Clone(f.requests[kind])
}

func (f *fixture) wantSent(kind string, want int) []request {
	f.t.Helper()
	sent := f.sent(kind)
	if len(sent) != want {
		f.t.Fatalf("%d of kind %q by %v; want %d", len(sent), kind, f.now(), want)
	}
	return sent
}

func (f *fixture) wantLeases(want int) {
	f.t.Helper()
	if synctest.Wait(); f.pool.Len() != want {
		f.t.Fatalf("%d leases at %v; want %d", f.pool.Len(), f.now(), want)
	}
}

func (f *fixture) wantTime(what string, least, most time.Duration) {
	f.t.Helper()
	if now := f.now(); now < least || now > most {
		f.t.Fatalf("%s at %v; want %v to %v", what, now, least, most)
	}
}

func (f *fixture) reserve(key string, share bool) *Reservation {
	f.t.Helper()
	r, err := f.pool.Reserve(f.t.Context(), []string{key}, share)
	if err != nil {
		f.t.Fatalf("reserving %s: %v", key, err)
	}
	return r
}

// onOneLease makes reservations that share a lease, beside three other leases.
func (f *fixture) onOneLease(keys ...string) (same []*Reservation) {
	for _, key := range keys {
		for i := range 4 { // The same key four times is on four leases.
			if r := f.reserve(key, true); len(same) == 0 && i == 0 || r.ID() == same[0].ID() {
				same = append(same, r)
			}
		}
	}
	return same
}

func (f *fixture) put(r *Reservation) error {
	_, err := r.Put(f.t.Context(), time.Now(), &store.Change{Put: []store.Entry{{Key: r.keys[0]}}, Else: r.keys})
	return err
}

// A lock is a Holder that notes what it is told.
type lock struct {
	*Reservation
	lost chan error

	mu       sync.Mutex
	renewals []error
}

func (f *fixture) tryHold(r *Reservation) (*lock, error) {
	l := &lock{Reservation: r, lost: make(chan error, 1)}
	if err := f.put(r); err != nil {
		return l, err
	}
	return l, r.Hold(f.t.Context(), r.keys, token, l)
}

func (f *fixture) hold(r *Reservation) *lock {
	f.t.Helper()
	l, err := f.tryHold(r)
	if err != nil {
		f.t.Fatal(err)
	}
	return l
}

func (l *lock) Renewed(err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.renewals = append(l.renewals, err)
}

func (l *lock) Lost(why error) {
	select {
	case l.lost <- why:
	default:
	}
}

func (l *lock) told() []error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.renewals)
}

// awaitLoss returns why the lock was lost.
func (f *fixture) awaitLoss(l *lock) error {
	f.t.Helper()
	select {
	case why := <-l.lost:
		return why
	case <-time.After(time.Minute):
		f.t.Fatal("the holder was never told of a loss")
		return nil
	}
}

func (f *fixture) awaitClear(done <-chan struct{}) {
	f.t.Helper()
	if !task.Await(f.t.Context(), done, time.Minute) {
		f.t.Fatal("the clean-up never ended")
	}
}

func drop(r *Reservation) <-chan struct{} { return r.Drop(0, time.Time{}) }

func isClosed(done <-chan struct{}) bool {
	synctest.Wait()
	return task.Await(context.Background(), done, 0)
}

func guardBelow(r *Reservation, bound int64) clientv3.Cmp {
	return clientv3.Compare(clientv3.Version(r.lease.guard), "<", bound)
}

// putBy bounds a delete of /p/a.
func putBy(revision int64) clientv3.Cmp {
	return clientv3.Compare(clientv3.ModRevision("/p/a"), "<", revision+1)
}
