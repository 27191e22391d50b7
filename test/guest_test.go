package test

// What the library does to the process that it is in, and to the etcd client and the contexts that it borrows.

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"path"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/metadata"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/etcdtest"
)

// onCall shows see the context of each unary call and stream, as it is when it leaves the etcd client.
func onCall(see func(ctx context.Context, method string)) func(*clientv3.Config) {
	return func(c *clientv3.Config) {
		c.DialOptions = append(c.DialOptions,
			grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
				see(ctx, path.Base(method))
				return invoke(ctx, method, req, reply, cc, opts...)
			}),
			grpc.WithChainStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
				see(ctx, path.Base(method))
				return open(ctx, desc, cc, method, opts...)
			}))
	}
}

func TestSetEndpointsInALoopIsHarmlessToWaiters(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	links := []*etcdtest.Link{r.link, shared.Link(), shared.Link()}
	for _, link := range links {
		link.Cut()
	}
	var results []func() error
	for _, name := range numbered("", 20) {
		c := r.sibling()
		results = append(results, later(func() error { return c.Do(within(t, 2*soon), name, nothing) }))
	}
	turn := 0
	eventually(t, "each Client to probe several times", func() bool {
		turn++
		r.etcd.SetEndpoints(append(links[turn%3].Endpoints(), links[(turn+1)%3].Endpoints()...)...)
		return r.sent("Probe") >= 100
	})
	for _, link := range links {
		link.Heal()
	}
	for _, result := range results {
		noError(t, result())
	}
}

func TestWaiterLeavesRedialingToTheConnectionsOwnBackoff(t *testing.T) {
	t.Parallel()
	var dials atomic.Int32
	r := newRigOn(t, shared, etcdlock.Config{}, func(c *clientv3.Config) {
		c.DialOptions = append(c.DialOptions,
			grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.Config{BaseDelay: time.Hour, MaxDelay: time.Hour}}),
			grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) {
				dials.Add(1)
				return nil, errors.New("refused by the test")
			}))
	})
	r.acquireLater(t.Context(), "x")
	eventually(t, "several probes", func() bool { return r.sent("Probe") >= 5 })
	equal(t, "the dials", dials.Load(), 1)
}

func TestOutageNamesACertificateFailure(t *testing.T) {
	t.Parallel()
	cluster := etcdtest.New(t, etcdtest.WithConfig(func(cfg *embed.Config) { cfg.ClientAutoTLS = true }))
	r := newRigOn(t, cluster, etcdlock.Config{}, func(c *clientv3.Config) { c.TLS = &tls.Config{} })
	for _, call := range []func() error{
		func() error { _, err := r.TryAcquire(briefly(), "x"); return err },
		func() error { return r.Do(briefly(), "x", nothing) },
		func() error { _, err := r.Inspect(briefly(), "x"); return err },
	} {
		eventually(t, "an error that names the certificate", func() bool { // The handshake may outlast the first call.
			err := call()
			isError(t, err, context.DeadlineExceeded, etcdlock.ErrUnavailable)
			return strings.Contains(err.Error(), "certificate")
		})
	}
}

// callEverything makes each of the Client's calls, and makes the Client send each kind of request in the background.
func callEverything(ctx context.Context, r *rig) {
	t := r.t
	t.Helper()
	for _, take := range ways {
		noError(t, take(ctx, r.Client, noWork, etcdlock.WithNote("why")))
	}
	noError(t, r.Do(ctx, "parked", nothing, etcdlock.WithMinHold(time.Hour)))
	isError(t, r.Do(ctx, "parked", nothing, etcdlock.WithMaxWait(1500*time.Millisecond)), etcdlock.ErrHeld)
	r.loseNextReply("Txn")
	lock, err := r.TryAcquire(ctx, "held")
	noError(t, err)
	r.awaitEvents(etcdlock.EventRenewed, 1)
	r.awaitWatch()
	_, err = r.Inspect(ctx, "held")
	noError(t, errors.Join(err, lastError(r.List(ctx)), lastError(r.ListPrefix(ctx, "h"))))
	r.follow(ctx, "held").sees(lock.Grant())
	_, err = r.Renew(ctx, lock.Grant())
	noError(t, errors.Join(err, r.Release(ctx, lock.Grant())))
	isError(t, lock.Release(lock.Context()), etcdlock.ErrLost)
}

func TestCallersMetadataReachesEtcdOnNoCall(t *testing.T) {
	t.Parallel()
	cluster, login := withAuth(t, "/app/")
	var methods sync.Map
	r := newRigOn(t, cluster, etcdlock.Config{Prefix: "/app", RenewEvery: 200 * time.Millisecond}, func(c *clientv3.Config) {
		login(c)
		onCall(func(ctx context.Context, method string) {
			methods.Store(method, true)
			if md, _ := metadata.FromOutgoingContext(ctx); len(md["x-user-name"])+len(md["authorization"]) > 0 {
				t.Errorf("%s has the metadata %v", method, md)
			}
		})(c)
	})
	ctx := metadata.NewOutgoingContext(within(t, soon), metadata.Pairs("authorization", "another service's"))
	callEverything(metadata.AppendToOutgoingContext(ctx, "x-user-name", "Zoë"), r)
	for _, method := range []string{"Authenticate", "LeaseGrant", "LeaseKeepAlive", "LeaseTimeToLive", "Range", "Txn", "Watch"} {
		_, seen := methods.Load(method)
		equal(t, "a call of "+method, seen, true)
	}
}

type spanKey struct{}

func TestContextValuesReachInterceptorsOnlyForRequestsThatTravelAlone(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.crowd(10)
	var mu sync.Mutex
	traced := map[string]bool{}
	r.intercept(func(ctx context.Context, request string, _ any) error {
		mu.Lock()
		defer mu.Unlock()
		traced[fmt.Sprint(ctx.Value(spanKey{}), " ", request)] = true
		return nil
	})
	span := func(name string) context.Context { return context.WithValue(t.Context(), spanKey{}, name) }
	together(10, func(i int) error { return r.Do(span("crowd"), fmt.Sprint(i), nothing) })
	r.link.Heal()

	lock, err := r.TryAcquire(span("grant"), "x")
	noError(t, err)
	_, err = r.Inspect(span("inspect"), "x")
	noError(t, err)
	_, err = r.Renew(span("renew"), lock.Grant())
	noError(t, errors.Join(err, lastError(r.List(span("list"))), lock.Release(span("release"))))
	noError(t, r.DoAny(span("any"), []string{"x", "y"}, func(ctx context.Context, _ etcdlock.Grant) error {
		equal(t, "the work's value", ctx.Value(spanKey{}), "any")
		mu.Lock()
		defer mu.Unlock()
		equal(t, "its grant's being traced", traced["any Txn"], true)
		delete(traced, "any Txn") // The release has to put it back.
		return nil
	}))
	mu.Lock()
	defer mu.Unlock()
	for _, want := range []string{
		"grant Txn", "inspect Read", "inspect LeaseTimeToLive", "renew Read", "list Range", "release Txn", "any Read", "any Txn",
		"<nil> Nested",
	} {
		equal(t, want, traced[want], true)
	}
	equal(t, "a batch's being in one caller's trace", traced["crowd Nested"], false)
}

func TestSmallMaxCallRecvMsgSizeCostsNoLock(t *testing.T) {
	r := newRigOn(t, shared, etcdlock.Config{TTL: longTTL, RenewEvery: 500 * time.Millisecond},
		func(c *clientv3.Config) { c.MaxCallSendMsgSize, c.MaxCallRecvMsgSize = 16<<10, 16<<10 })
	names := numbered(strings.Repeat("n", 1020), 200)
	locks := make([]*etcdlock.Lock, len(names))
	noError(t, errors.Join(together(len(names), func(i int) (err error) {
		locks[i], err = r.Acquire(within(t, soon), names[i])
		return err
	})...))
	granted := time.Now()
	for _, lock := range locks {
		eventually(t, "a renewal", func() bool { return lock.ValidUntil().After(granted.Add(longTTL * 9 / 10)) })
	}
	for _, err := range together(len(names), func(i int) error { _, err := r.TryAcquire(t.Context(), names[i]); return err }) {
		isError(t, err, etcdlock.ErrHeld)
	}
	equal(t, "the number listed", len(listed(t, r)), len(names))
	noError(t, errors.Join(together(len(locks), func(i int) error { return locks[i].Release(t.Context()) })...))
	for _, e := range r.reported(etcdlock.EventRenewalFailed) {
		t.Fatalf("a renewal failed: %v", e.Err)
	}
}

// It is not parallel, so that the goroutines it counts are its own.
func TestClosedClientsLeaveNoGoroutineOnTheEtcdClient(t *testing.T) {
	r := newRig(t, etcdlock.Config{RenewEvery: 10 * time.Millisecond})
	r.put(r.key("taken"), "rival")
	noError(t, lastError(r.List(t.Context()))) // The connection's goroutines are there to stay.
	before := goleak.IgnoreCurrent()
	noError(t, errors.Join(together(42, func(i int) error {
		c, err := etcdlock.New(r.etcd, r.cfg)
		if err != nil {
			return err
		}
		defer time.AfterFunc(time.Duration(i)*5*time.Millisecond, func() { _ = c.Close() }).Stop() // At every stage.
		for _, err := range together(3, func(call int) error {
			switch call {
			case 0:
				return lastError(c.Observe(t.Context(), "x"))
			case 1:
				return c.Do(t.Context(), "taken", nothing)
			}
			return c.Do(t.Context(), fmt.Sprint(i), func(ctx context.Context, _ etcdlock.Token) error { <-ctx.Done(); return nil })
		}) {
			if !errors.Is(err, etcdlock.ErrClosed) {
				return fmt.Errorf("a call did not end with its Client: %w", err)
			}
		}
		return c.Close()
	})...))
	for began := time.Now(); goleak.Find(before) != nil && time.Since(began) < soon; { //nolint:revive // Find pauses.
	}
	noError(t, goleak.Find(before))
}
