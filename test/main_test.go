package test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/etcdtest"
)

// shared serves the tests that leave etcd itself alone. Each has a prefix and a link of its own.
var shared *etcdtest.Cluster

func TestMain(m *testing.M) {
	// The tests mostly wait for leases, so more of them can run at once than there are cores. A flag still wins.
	// Those with a burst of calls are not parallel: on a small machine they would starve the rest. Nor are the
	// short ones that time a call or count its requests, which the rest would slow.
	if err := flag.Set("test.parallel", "12"); err != nil {
		log.Fatal(err)
	}
	var err error
	if shared, err = etcdtest.Start(); err != nil {
		log.Fatal(err)
	}
	code := m.Run()
	if err := errors.Join(shared.Close(), goleak.Find()); err != nil {
		log.Fatal(err)
	}
	os.Exit(code)
}

const (
	soon    = 30 * time.Second       // bounds a wait for something that must happen
	longTTL = 5 * time.Minute        // for tests in which no lease may run out, or be renewed
	often   = 100 * time.Millisecond // a RenewEvery for tests that wait for renewals or sweeps

	attempts = 5                      // at something that a pause can spoil, of which most must succeed
	notice   = 250 * time.Millisecond // in which a change in etcd is promised to show
)

var prefixes atomic.Int64

func newPrefix() string { return fmt.Sprint("/test", prefixes.Add(1)) }

// A rig is a Client under test, with its own link to etcd and a record of what it sends and reports.
type rig struct {
	*etcdlock.Client
	t       *testing.T
	cluster *etcdtest.Cluster
	link    *etcdtest.Link
	etcd    *clientv3.Client
	cfg     etcdlock.Config

	before         atomic.Pointer[interceptor]
	replied        atomic.Pointer[interceptor] // runs between a reply and its delivery, and may put an error in its place
	dropKeepalives atomic.Bool

	mu       sync.Mutex
	requests []string // by method, with "Nested", "Read" or "Probe" for those kinds of Txn
	txns     []*pb.TxnRequest
	events   []etcdlock.Event
	leases   []clientv3.LeaseID
	askedFor map[clientv3.LeaseID]bool // the leases of the lease grants, answered or not
	kept     []clientv3.LeaseID        // by each keepalive on a stream
	watches  []*pb.WatchCreateRequest
	after    func(request string) // runs between a reply and its delivery
	written  map[string]bool      // while r.lock runs: the writes that have been sent, and have not failed or been refused
}

// An interceptor runs before a unary request is sent. If it returns an error, the request is not.
type interceptor func(ctx context.Context, request string, message any) error

func (r *rig) intercept(before interceptor) { r.before.Store(&before) }

// steal makes the next grant hang, and returns a function that waits for that, and delivers it to etcd. Its hedged
// attempts hang too, unless they may pass.
func (r *rig) steal(hedgesPass bool) (caught <-chan struct{}, deliver func() (wrote bool)) {
	var first sync.Once
	var stolen *pb.TxnRequest
	done := make(chan struct{})
	r.intercept(func(ctx context.Context, request string, message any) error {
		txn, _ := message.(*pb.TxnRequest)
		if request != "Txn" || txn.Success[0].GetRequestPut() == nil {
			return nil
		}
		isFirst := false
		first.Do(func() { stolen, isFirst = txn, true; close(done) })
		if !isFirst && (hedgesPass || txn.String() != stolen.String()) {
			return nil
		}
		<-ctx.Done()
		return status.FromContextError(ctx.Err()).Err()
	})
	return done, func() bool {
		<-done
		return r.resend(stolen)
	}
}

// resend delivers a request past the link, as a member that had held it back would.
func (r *rig) resend(txn *pb.TxnRequest) (succeeded bool) {
	r.t.Helper()
	resp, err := pb.NewKVClient(r.cluster.Client().ActiveConnection()).Txn(within(r.t, soon), txn)
	noError(r.t, err)
	return resp.Succeeded
}

// interceptFirst puts an interceptor before the one that is set.
func (r *rig) interceptFirst(first interceptor) {
	next := r.before.Load()
	r.intercept(func(ctx context.Context, request string, message any) error {
		if err := first(ctx, request, message); err != nil || next == nil {
			return err
		}
		return (*next)(ctx, request, message)
	})
}

// block keeps the requests of one kind from etcd until open is called.
func (r *rig) block(kind string) (open func()) {
	opened := make(chan struct{})
	r.interceptFirst(func(ctx context.Context, request string, _ any) error {
		if request != kind {
			return nil
		}
		select {
		case <-opened:
			return nil
		case <-ctx.Done():
			return status.FromContextError(ctx.Err()).Err()
		}
	})
	return sync.OnceFunc(func() { close(opened) })
}

// onReply shows an etcd client's unary requests that succeed to see, which may change the reply.
func onReply(see func(request, reply any)) func(*clientv3.Config) {
	return func(c *clientv3.Config) {
		c.DialOptions = append(c.DialOptions, grpc.WithChainUnaryInterceptor(
			func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
				err := invoke(ctx, method, req, reply, cc, opts...)
				if err == nil {
					see(req, reply)
				}
				return err
			}))
	}
}

func newRig(t *testing.T, cfg etcdlock.Config) *rig { return newRigOn(t, shared, cfg, nil) }

func newRigOn(t *testing.T, cluster *etcdtest.Cluster, cfg etcdlock.Config, configure func(*clientv3.Config)) *rig {
	t.Helper()
	if cfg.Prefix == "" {
		cfg.Prefix = newPrefix()
	}
	r := &rig{t: t, cluster: cluster, link: cluster.Link(), cfg: cfg, askedFor: map[clientv3.LeaseID]bool{}}
	r.etcd = r.link.NewClient(func(c *clientv3.Config) {
		c.DialOptions = append(c.DialOptions, grpc.WithChainUnaryInterceptor(r.unary), grpc.WithChainStreamInterceptor(r.stream))
		if configure != nil {
			configure(c)
		}
	})
	t.Cleanup(func() { _ = r.etcd.Close() }) // Or it would go on dialing a cluster that has gone. The test may have closed it.
	if cfg.OnEvent == nil {
		cfg.OnEvent = func(e etcdlock.Event) {
			r.mu.Lock()
			defer r.mu.Unlock()
			r.events = append(r.events, e)
		}
	}
	var err error
	r.Client, err = etcdlock.New(r.etcd, cfg)
	noError(t, err)
	t.Cleanup(func() { noError(t, r.Close()) })
	return r
}

// rival returns another Client on the same locks.
func (r *rig) rival() *rig {
	return newRigOn(r.t, r.cluster, etcdlock.Config{Prefix: r.cfg.Prefix, Holder: "rival"}, nil)
}

// sibling returns another Client with the same Config, on the same etcd client.
func (r *rig) sibling() *etcdlock.Client {
	r.t.Helper()
	c, err := etcdlock.New(r.etcd, r.cfg)
	noError(r.t, err)
	r.t.Cleanup(func() { noError(r.t, c.Close()) })
	return c
}

func (r *rig) unary(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	request := path.Base(method)
	if txn, ok := req.(*pb.TxnRequest); ok {
		switch first := txn.Success[0]; {
		case first.GetRequestTxn() != nil:
			request = "Nested"
		case strings.HasSuffix(string(first.GetRequestRange().GetKey()), "/leases/"):
			request = "Probe"
		case first.GetRequestRange() != nil:
			request = "Read"
		}
		r.mu.Lock()
		r.txns = append(r.txns, txn)
		r.mu.Unlock()
	}
	if grant, ok := req.(*pb.LeaseGrantRequest); ok {
		r.mu.Lock()
		r.askedFor[clientv3.LeaseID(grant.ID)] = true
		r.mu.Unlock()
	}
	r.note(request)
	if before := r.before.Load(); before != nil {
		if err := (*before)(ctx, request, req); err != nil {
			return err
		}
	}
	write := ""
	if request == "Txn" {
		write = fmt.Sprint(req)
	}
	if r.repeats(write) || ctx.Err() != nil {
		<-ctx.Done()
		return status.FromContextError(ctx.Err()).Err()
	}
	err := invoke(ctx, method, req, reply, cc, opts...)
	if replied := r.replied.Load(); replied != nil && err == nil {
		err = (*replied)(ctx, request, req)
	}
	r.mu.Lock()
	if txn, _ := reply.(*pb.TxnResponse); err != nil || !txn.GetSucceeded() {
		delete(r.written, write)
	}
	if granted, ok := reply.(*pb.LeaseGrantResponse); ok && err == nil {
		r.leases = append(r.leases, clientv3.LeaseID(granted.ID))
	}
	after := r.after
	r.mu.Unlock()
	if after == nil {
		return err
	}
	done := make(chan struct{})
	go func() { defer close(done); after(request) }()
	select {
	case <-done:
		return err
	case <-ctx.Done(): // As gRPC does while a reply is on its way.
		return status.FromContextError(ctx.Err()).Err()
	}
}

func (r *rig) repeats(write string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if write == "" || r.written == nil {
		return false
	}
	repeated := r.written[write]
	r.written[write] = true
	return repeated
}

func (r *rig) stream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	r.note(path.Base(method))
	s, err := open(ctx, desc, cc, method, opts...)
	if err != nil {
		return nil, err
	}
	return notedStream{s, r}, nil
}

type notedStream struct {
	grpc.ClientStream
	r *rig
}

func (s notedStream) SendMsg(m any) error {
	if req, ok := m.(*pb.LeaseKeepAliveRequest); ok {
		s.r.mu.Lock()
		s.r.kept = append(s.r.kept, clientv3.LeaseID(req.ID))
		s.r.mu.Unlock()
		if s.r.note("keepalive"); s.r.dropKeepalives.Load() {
			return nil
		}
	}
	if req, ok := m.(*pb.WatchRequest); ok && req.GetCreateRequest() != nil {
		s.r.mu.Lock()
		s.r.watches = append(s.r.watches, req.GetCreateRequest())
		s.r.mu.Unlock()
	}
	return s.ClientStream.SendMsg(m)
}

func (s notedStream) RecvMsg(m any) error {
	err := s.ClientStream.RecvMsg(m)
	switch resp, ok := m.(*pb.WatchResponse); {
	case !ok || err != nil:
	case resp.Canceled:
		s.r.note("unwatched")
	case resp.Created:
		s.r.note("watching")
	case len(resp.Events) > 0:
		s.r.note("news")
	default:
		s.r.note("progress")
	}
	return err
}

func (r *rig) note(request string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.requests = append(r.requests, request)
}

// afterNextWrite runs action once etcd has answered the next grant or release, and holds the answer back until then.
func (r *rig) afterNextWrite(action func()) {
	var first sync.Once
	r.mu.Lock()
	defer r.mu.Unlock()
	r.after = func(got string) {
		if got == "Txn" {
			first.Do(action)
		}
	}
}

// loseNextReply lets etcd apply the next request of a kind, and keeps the answer from that attempt alone.
func (r *rig) loseNextReply(kind string) {
	var first sync.Once
	r.mu.Lock()
	defer r.mu.Unlock()
	r.after = func(request string) {
		lost := false
		if request == kind {
			first.Do(func() { lost = true })
		}
		if lost {
			<-r.t.Context().Done()
		}
	}
}

// sent counts the requests of these kinds, or of all.
func (r *rig) sent(kinds ...string) (n int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, request := range r.requests {
		if len(kinds) == 0 || slices.Contains(kinds, request) {
			n++
		}
	}
	return n
}

// keptAlive counts the keepalives for a lease.
func (r *rig) keptAlive(id clientv3.LeaseID) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(slices.DeleteFunc(slices.Clone(r.kept), func(other clientv3.LeaseID) bool { return other != id }))
}

// sentTxns returns the transactions so far, whether or not they reached etcd.
func (r *rig) sentTxns() []*pb.TxnRequest {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.txns)
}

// costs checks the unary requests of a call. A pause adds hedged ones, so it is the median call that must be exact.
func (r *rig) costs(want string, call func()) {
	r.t.Helper()
	mostly(r.t, func() error {
		before := r.sent()
		call()
		if got := r.unarySince(before); got != want {
			return fmt.Errorf("the requests are %q; want %q", got, want)
		}
		return nil
	})
}

// unarySince lists the unary requests that followed the first n of all.
func (r *rig) unarySince(n int) string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return strings.Join(slices.DeleteFunc(slices.Clone(r.requests[n:]), func(request string) bool {
		return slices.Contains([]string{"Watch", "watching", "unwatched", "news", "progress", "LeaseKeepAlive", "keepalive"}, request)
	}), " ")
}

func (r *rig) reported(kind etcdlock.EventKind) []etcdlock.Event {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(r.events), func(e etcdlock.Event) bool { return e.Kind != kind })
}

func (r *rig) awaitEvents(kind etcdlock.EventKind, n int) []etcdlock.Event {
	r.t.Helper()
	eventually(r.t, fmt.Sprint(n, " events of kind ", kind), func() bool { return len(r.reported(kind)) >= n })
	return r.reported(kind)
}

// awaitRenewals waits for n more events of a renewal, of which each lock has its own.
func (r *rig) awaitRenewals(n int) {
	r.t.Helper()
	r.awaitEvents(etcdlock.EventRenewed, len(r.reported(etcdlock.EventRenewed))+n)
}

// awaitSweep waits until a Client with one lease has begun a sweep, and has finished it. It needs a short RenewEvery.
func (r *rig) awaitSweep() {
	r.t.Helper()
	lists := r.sent("LeaseTimeToLive")
	eventually(r.t, "a whole sweep", func() bool { return r.sent("LeaseTimeToLive") >= lists+3 }) // One may be hedged.
}

func (r *rig) awaitWatch() {
	r.t.Helper()
	eventually(r.t, "a watch", func() bool { return r.sent("watching") > 0 })
}

func (r *rig) key(name string) string {
	return fmt.Sprintf("%s/%02d/%s", r.cfg.Prefix, etcdlock.Shard(name), name)
}

// lock takes a lock with a grant that reaches etcd once. Any pause makes the Client send a copy, which would be granted
// anew if the test had removed the record by then. So here copies are lost on their way.
func (r *rig) lock(name string, opts ...etcdlock.Option) *etcdlock.Lock {
	r.t.Helper()
	track := func(written map[string]bool) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.written = written
	}
	track(map[string]bool{})
	defer track(nil)
	lock, err := r.TryAcquire(within(r.t, soon), name, opts...)
	noError(r.t, err)
	return lock
}

// warm leaves the Client connected, with an idle lease, which it returns.
func (r *rig) warm() clientv3.LeaseID {
	r.t.Helper()
	lock := r.lock("warm-up")
	id := r.leaseOf("warm-up")
	noError(r.t, lock.Release(r.t.Context()))
	return id
}

// leaseOf reads the record past the link. It is zero if there is none.
func (r *rig) leaseOf(name string) clientv3.LeaseID {
	r.t.Helper()
	resp, err := r.cluster.Client().Get(within(r.t, soon), r.key(name))
	noError(r.t, err)
	if len(resp.Kvs) == 0 {
		return 0
	}
	return clientv3.LeaseID(resp.Kvs[0].Lease)
}

func (r *rig) awaitFree(name string) {
	r.t.Helper()
	eventually(r.t, "the record of "+name+" to go", func() bool { return r.leaseOf(name) == 0 })
}

func (r *rig) alive(id clientv3.LeaseID) bool {
	r.t.Helper()
	return r.leaseState(id).GrantedTTL > 0
}

// leaseState asks after a lease and its keys, past the link.
func (r *rig) leaseState(id clientv3.LeaseID) *clientv3.LeaseTimeToLiveResponse {
	r.t.Helper()
	resp, err := r.cluster.Client().TimeToLive(within(r.t, soon), id, clientv3.WithAttachedKeys())
	noError(r.t, err)
	return resp
}

// put writes a key past the link, and returns the revision.
func (r *rig) put(key, value string, opts ...clientv3.OpOption) int64 {
	r.t.Helper()
	resp, err := r.cluster.Client().Put(within(r.t, soon), key, value, opts...)
	noError(r.t, err)
	return resp.Header.Revision
}

// stored returns the keys in etcd that are under the prefix.
func (r *rig) stored() (keys []string) {
	r.t.Helper()
	resp, err := r.cluster.Client().Get(within(r.t, soon), r.cfg.Prefix+"/", clientv3.WithPrefix(), clientv3.WithKeysOnly())
	noError(r.t, err)
	for _, kv := range resp.Kvs {
		keys = append(keys, string(kv.Key))
	}
	return keys
}

func (r *rig) awaitEmpty() {
	r.t.Helper()
	eventually(r.t, "every record and note to go", func() bool { return len(r.stored()) == 0 })
}

// deleteRecord does what an operator might.
func (r *rig) deleteRecord(name string) {
	r.t.Helper()
	_, err := r.cluster.Client().Delete(within(r.t, soon), r.key(name))
	noError(r.t, err)
}

// acquireLater starts an Acquire, and returns a function that waits for it.
func (r *rig) acquireLater(ctx context.Context, name string) func() (*etcdlock.Lock, error) {
	result := sync.OnceValues(func() (*etcdlock.Lock, error) { return r.Acquire(ctx, name) })
	go result() //nolint:errcheck // The caller gets the same result.
	return result
}

func within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

// briefly returns a context for one call that is meant to run out of time. The time starts when the call first waits on
// it, so that no pause can end it before the call has begun.
func briefly() context.Context {
	done := make(chan struct{})
	start := sync.OnceFunc(func() { time.AfterFunc(200*time.Millisecond, func() { close(done) }) })
	return brief{context.Background(), start, done}
}

type brief struct {
	context.Context
	start func()
	done  chan struct{}
}

func (b brief) Done() <-chan struct{} { b.start(); return b.done }

func (b brief) Err() error {
	select {
	case <-b.done:
		return context.DeadlineExceeded
	default:
		return nil
	}
}

func eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	tick, limit := time.Tick(5*time.Millisecond), time.After(soon)
	for !condition() {
		select {
		case <-tick:
		case <-limit:
			t.Fatalf("waited in vain for %s", what)
		}
	}
}

// mostly checks the median of some attempts, for a promise that a pause of this process can spoil. It stops as soon as
// the median is known.
func mostly(t *testing.T, attempt func() error) {
	t.Helper()
	var failures []error
	for passed := 0; passed <= attempts/2; {
		if err := attempt(); err == nil {
			passed++
		} else if failures = append(failures, err); len(failures) > attempts/2 {
			t.Fatalf("most of %d attempts failed:\n%v", attempts, errors.Join(failures...))
		}
	}
}

// promptly checks the median time of some attempts.
func promptly(t *testing.T, limit time.Duration, attempt func() time.Duration) {
	t.Helper()
	mostly(t, func() error {
		if took := attempt(); took > limit {
			return fmt.Errorf("it took %v; want at most %v", took, limit)
		}
		return nil
	})
}

func await(t *testing.T, what string, done <-chan struct{}) {
	t.Helper()
	select {
	case <-done:
	case <-time.After(soon):
		t.Fatalf("waited in vain for %s", what)
	}
}

func closed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}

// later starts a call, and returns a function that waits for it.
func later(call func() error) func() error {
	result := sync.OnceValue(call)
	go result() //nolint:errcheck // The caller gets the same result.
	return result
}

func numbered(prefix string, n int) []string {
	names := make([]string, n)
	for i := range names {
		names[i] = fmt.Sprint(prefix, i)
	}
	return names
}

func mentions(t *testing.T, err error, text string) {
	t.Helper()
	if !strings.Contains(fmt.Sprint(err), text) {
		t.Fatalf("error %q does not mention %q", fmt.Sprint(err), text)
	}
}

func awaitEnd(t *testing.T, lock *etcdlock.Lock, cause error) {
	t.Helper()
	eventually(t, "the lock to end", func() bool { return lock.Context().Err() != nil })
	isError(t, context.Cause(lock.Context()), cause)
	isError(t, lock.Err(), cause)
}

func noError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// isError checks that err matches everything wanted, and none of the other errors that callers tell apart.
func isError(t *testing.T, err error, want ...error) {
	t.Helper()
	for _, kind := range append([]error{
		etcdlock.ErrHeld, etcdlock.ErrLost, etcdlock.ErrNotHeld, etcdlock.ErrStale, etcdlock.ErrUnavailable,
		etcdlock.ErrInvalid, etcdlock.ErrRewound, etcdlock.ErrWrongCluster,
		etcdlock.ErrReleased, etcdlock.ErrDetached, etcdlock.ErrClosed,
		context.Canceled, context.DeadlineExceeded,
	}, want...) {
		if got := errors.Is(err, kind); got != slices.Contains(want, kind) {
			t.Fatalf("error %q: matching %q is %v", fmt.Sprint(err), kind, got)
		}
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s is %v; want %v", what, got, want)
	}
}

// together runs n calls at once, and returns their errors.
func together(n int, call func(i int) error) []error {
	errs := make([]error, n)
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() { errs[i] = call(i) })
	}
	wg.Wait()
	return errs
}

// neighbourOf returns another name in the same shard.
func neighbourOf(name string) string {
	for i := 0; ; i++ {
		if other := fmt.Sprint("neighbour ", i); etcdlock.Shard(other) == etcdlock.Shard(name) {
			return other
		}
	}
}
