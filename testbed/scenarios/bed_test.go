package scenarios

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

const (
	defaultTTL = 10 * time.Second
	// renewalPeriod is that of the default TTL.
	renewalPeriod = defaultTTL * 3 / 10
	// pastTheLease is how long a lock must last to show that it was renewed.
	pastTheLease = defaultTTL + 2*time.Second
	// patience bounds waits whose length is not what is under test.
	patience = 45 * time.Second
	// atOnce bounds an answer that needs no retry. The library tries again for 5 s.
	atOnce = 4 * time.Second
)

// A bed is one test and its cluster. Its methods fail the test, so they are for the test's own goroutine.
type bed struct {
	*testing.T
	cluster  *cluster.Cluster
	cfg      cluster.Config
	version  cluster.Version // whose figures these are
	ctx      context.Context // bounds the whole scenario
	compared bool            // with -peer, the scenario also runs on concurrency.Mutex
	peer     bool            // the figures are concurrency.Mutex's
	login    bool
}

func newBed(t *testing.T, version cluster.Version, cfg cluster.Config) *bed {
	cfg.Version = version
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	t.Cleanup(cancel)
	b := &bed{T: t, cfg: cfg, version: cfg.Version, ctx: ctx}
	var err error
	b.cluster, err = cluster.Start(ctx, cfg)
	b.must(err)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log("etcd's logs are in", b.cluster.KeepLogs())
		}
		b.must(b.cluster.Close())
	})
	return b
}

func (b *bed) must(err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}

func (b *bed) wantError(what string, err, want error) {
	b.Helper()
	if !errors.Is(err, want) {
		b.Fatalf("%s: got %v, want %v", what, err, want)
	}
}

// config returns the settings of a client of all members: the endpoints, what the cluster's auth needs, and no more.
func (b *bed) config() clientv3.Config {
	cfg := b.cluster.ClientConfig()
	if b.login {
		cfg.Username, cfg.Password = user, password
	}
	return cfg
}

func (b *bed) dial(cfg clientv3.Config) *clientv3.Client {
	b.Helper()
	etcd, err := clientv3.New(cfg)
	b.must(err)
	b.Cleanup(func() { etcd.Close() })
	return etcd
}

// connect returns a client that has reached every endpoint. gRPC uses only the connections that are up, so a fault on
// a member that it had yet to reach would go unfelt.
func (b *bed) connect(cfg clientv3.Config) *clientv3.Client {
	b.Helper()
	return b.reachAll(b.dial(cfg))
}

// reconnectingTo is connect by etcdlock.Connect, whose connections come back soon after an outage.
func (b *bed) reconnectingTo(cfg clientv3.Config) *clientv3.Client {
	b.Helper()
	etcd, err := etcdlock.Connect(cfg)
	b.must(err)
	b.Cleanup(func() { etcd.Close() })
	return b.reachAll(etcd)
}

func (b *bed) reachAll(etcd *clientv3.Client) *clientv3.Client {
	b.Helper()
	for reached := map[string]bool{}; len(reached) < len(etcd.Endpoints()); {
		b.must(b.ctx.Err())
		var from peer.Peer
		// A refusal is an answer too.
		_, _ = pb.NewClusterClient(etcd.ActiveConnection()).MemberList(b.ctx, &pb.MemberListRequest{},
			grpc.Peer(&from), grpc.WaitForReady(true))
		if from.Addr != nil {
			reached[from.Addr.String()] = true
		}
	}
	return etcd
}

// connectTo returns a client of one member alone.
func (b *bed) connectTo(member int) *clientv3.Client {
	b.Helper()
	cfg := b.config()
	cfg.Endpoints = cfg.Endpoints[member : member+1]
	return b.connect(cfg)
}

func (b *bed) locksOn(etcd *clientv3.Client, cfg etcdlock.Config) *etcdlock.Client {
	b.Helper()
	locks, err := etcdlock.New(etcd, cfg)
	b.must(err)
	b.Cleanup(func() { b.must(locks.Close()) })
	return locks
}

// locks returns a Client with the default settings, on connections of its own.
func (b *bed) locks() *etcdlock.Client {
	b.Helper()
	return b.locksOn(b.connect(b.config()), etcdlock.Config{})
}

// reconnecting returns a Client that can take new locks soon after an outage.
func (b *bed) reconnecting(cfg etcdlock.Config) *etcdlock.Client {
	b.Helper()
	return b.locksOn(b.reconnectingTo(b.config()), cfg)
}

func (b *bed) leader() int {
	b.Helper()
	leader, err := b.cluster.Leader(b.ctx)
	b.must(err)
	return leader
}

// watchers counts the watches that the members serve. They must all be up.
func (b *bed) watchers() (n int) {
	b.Helper()
	for i := range b.cluster.Endpoints() {
		n += b.count("etcd_debugging_mvcc_watcher_total", "", i)
	}
	return n
}

// acquire takes a lock that should be free.
func (b *bed) acquire(locks *etcdlock.Client, name string) *etcdlock.Lock {
	b.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, patience)
	defer cancel()
	lock, err := locks.Acquire(ctx, name)
	b.must(err)
	return lock
}

// acquireMany takes n locks at once.
func (b *bed) acquireMany(locks *etcdlock.Client, prefix string, n int) []*etcdlock.Lock {
	b.Helper()
	held := make([]*etcdlock.Lock, n)
	b.must(together(n, func(i int) (err error) {
		held[i], err = locks.Acquire(b.ctx, fmt.Sprintf("%s/%d", prefix, i))
		return err
	}))
	return held
}

// keep fails unless all the locks are held for d.
func (b *bed) keep(d time.Duration, held ...*etcdlock.Lock) {
	b.Helper()
	time.Sleep(d)
	b.must(together(len(held), func(i int) error { return held[i].Err() }))
}

// wantRecords fails unless all the locks are held, and the witness finds each one's record.
func (b *bed) wantRecords(witness *clientv3.Client, held ...*etcdlock.Lock) {
	b.Helper()
	for _, lock := range held {
		b.must(lock.Err())
		if countLost(b, witness, []hold{holdOf(lock)}) > 0 {
			b.Fatalf("%v has no record", lock.Grant())
		}
	}
}

// wantRefusal fails unless a call for the lock's name is refused, and names that grant.
func (b *bed) wantRefusal(who string, locks *etcdlock.Client, taken etcdlock.Grant) {
	b.Helper()
	_, err := locks.TryAcquire(b.ctx, taken.Name)
	if refusal, ok := errors.AsType[*etcdlock.HeldError](err); !ok || refusal.Token != taken.Token {
		b.Fatalf("%s asked for a held lock: got %v, want a refusal that names %v", who, err, taken)
	}
}

// release fails unless all the locks were held to the end, and are freed at once.
func (b *bed) release(held ...*etcdlock.Lock) {
	b.Helper()
	b.must(together(len(held), func(i int) error { return held[i].Release(b.ctx) }))
}

// awaitLoss returns how long the lock's holder took to be told.
func (b *bed) awaitLoss(lock *etcdlock.Lock) time.Duration {
	b.Helper()
	began := time.Now()
	select {
	case <-lock.Context().Done():
	case <-time.After(patience):
	}
	b.wantError("the lock's cause", context.Cause(lock.Context()), etcdlock.ErrLost)
	return time.Since(began)
}

// rarelyRenewed makes a Client whose holders can hear of a removal promptly only from their watch.
var rarelyRenewed = etcdlock.Config{TTL: 10 * time.Minute}

// deleteRecord frees a lock as an operator would, and returns how long its holder took to be told.
func (b *bed) deleteRecord(operator *clientv3.Client, lock *etcdlock.Lock) time.Duration {
	b.Helper()
	b.must(lock.Err())
	_, err := operator.Delete(b.ctx, recordKey(lock.Grant().Name))
	b.must(err)
	return b.awaitLoss(lock)
}

func (b *bed) eventually(what string, holds func() bool) {
	b.Helper()
	for began := time.Now(); !holds(); time.Sleep(50 * time.Millisecond) {
		if time.Since(began) > patience {
			b.Fatalf("waited %v until %s", patience, what)
		}
	}
}

func recordKey(name string) string {
	return fmt.Sprintf("/etcdlock/%02d/%s", etcdlock.Shard(name), name)
}

// together runs n calls at once, and returns the first error with the number of them.
func together(n int, call func(i int) error) error {
	var calls sync.WaitGroup
	errs := make(chan error, n)
	for i := range n {
		calls.Go(func() {
			if err := call(i); err != nil {
				errs <- err
			}
		})
	}
	calls.Wait()
	if failed := len(errs); failed > 0 {
		return fmt.Errorf("%d of %d failed, first: %w", failed, n, <-errs)
	}
	return nil
}
