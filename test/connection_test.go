package test

// A held lock does not depend on how its owner configured the etcd client.

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/connectivity"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/etcdtest"
)

func newDialingRig(t *testing.T, cfg etcdlock.Config) (*rig, *dialer) {
	t.Helper()
	d := new(dialer)
	return newRigOn(t, shared, cfg, d.configure), d
}

// awaitRenewalOf waits for a renewal that is sent from now on, to a lock with a TTL of longTTL.
func awaitRenewalOf(t *testing.T, lock *etcdlock.Lock) {
	t.Helper()
	from := time.Now()
	eventually(t, "a renewal", func() bool { return lock.Err() != nil || lock.ValidUntil().After(from.Add(longTTL/10*9)) })
	noError(t, lock.Err())
}

func TestLocksAreKeptAndReleasedWhenOpenConnectionsGoSilent(t *testing.T) {
	t.Parallel()
	r, d := newDialingRig(t, etcdlock.Config{})
	locks := r.lockMany(10)
	d.silence()
	outlive(t, locks...)
	noError(t, errors.Join(together(len(locks), func(i int) error { return locks[i].Release(t.Context()) })...))
	equal(t, "the keys", len(r.stored()), 0)
}

func TestHolderOnSilentConnectionsIsToldOfAForcedReleaseByItsDeadline(t *testing.T) {
	t.Parallel()
	r, d := newDialingRig(t, etcdlock.Config{TTL: longTTL, RenewEvery: often})
	lock, kept := r.lock("x"), r.lock("kept")
	d.silence()
	awaitRenewalOf(t, lock)
	noError(t, r.rival().Release(t.Context(), lock.Grant()))
	freed := time.Now()
	awaitEnd(t, lock, etcdlock.ErrLost)
	equal(t, "its deadline's having advanced since", lock.ValidUntil().After(freed.Add(longTTL/10*9)), false)
	awaitRenewalOf(t, kept)
}

func TestDialledConnectionRenewsSweepsAndReleasesTheRealKeys(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ namespace, password, renewedBefore bool }{
		{}, {password: true}, {namespace: true}, {namespace: true, renewedBefore: true}, {namespace: true, password: true},
	} {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			t.Parallel()
			cluster, login, d, prefix := shared, func(*clientv3.Config) {}, new(dialer), newPrefix()
			stored := map[bool]string{false: prefix, true: "/ns" + prefix}[c.namespace]
			if c.password {
				cluster, login = withAuth(t, stored+"/")
			}
			r := newRigOn(t, cluster, etcdlock.Config{Prefix: prefix, TTL: longTTL, RenewEvery: often}, func(c *clientv3.Config) {
				login(c)
				d.configure(c)
			})
			if c.namespace {
				r.inNamespace()
			}
			list := r.block("LeaseTimeToLive")
			if c.renewedBefore {
				list()
			}
			lock, removed := r.lock("x"), r.lock("removed")
			if c.renewedBefore {
				r.awaitSweep()
			}
			d.silence()
			list()
			awaitRenewalOf(t, lock)

			etcd, key := cluster.NewClient(login), func(name string) string { return stored + r.key(name)[len(prefix):] }
			deleted, err := etcd.Delete(t.Context(), key("removed"), clientv3.WithPrevKV())
			noError(t, err)
			_, err = etcd.Put(t.Context(), key("orphan"), "a", clientv3.WithLease(clientv3.LeaseID(deleted.PrevKvs[0].Lease)))
			noError(t, err)
			awaitEnd(t, removed, etcdlock.ErrLost)
			noError(t, lock.Release(t.Context()))
			eventually(t, "every record to go", func() bool {
				resp, err := etcd.Get(t.Context(), stored+"/", clientv3.WithPrefix(), clientv3.WithCountOnly())
				noError(t, err)
				return resp.Count == 0
			})
		})
	}
}

func TestDialledConnectionWithoutTheListOfKeysKeepsOnlyLocksThatItCanRead(t *testing.T) {
	t.Parallel()
	start := func(t *testing.T, wrap func(*rig) *rig) *etcdlock.Lock {
		t.Parallel()
		r, d := newDialingRig(t, etcdlock.Config{TTL: 5 * time.Second})
		wrap(r).fail(listsKeys, rpctypes.ErrGRPCPermissionDenied)
		lock := r.lock("x")
		d.silence()
		return lock
	}
	t.Run("no namespace", func(t *testing.T) { outlive(t, start(t, func(r *rig) *rig { return r })) })
	t.Run("a namespace", func(t *testing.T) {
		lock := start(t, (*rig).inNamespace)
		awaitEnd(t, lock, etcdlock.ErrLost)
		equal(t, "its having ended before its deadline", time.Now().Before(lock.ValidUntil()), false)
		mentions(t, lock.Err(), "no renewal succeeded")
	})
}

// The etcd client logs in on its own connection alone. Here a password set anew voids the token.
func TestLockEndsAtItsDeadlineIfALoginIsDueOnASilentConnection(t *testing.T) {
	t.Parallel()
	cluster, login := withAuth(t, "/app/")
	root := cluster.NewClient(func(c *clientv3.Config) { c.Username, c.Password = "root", "secret" })
	var d dialer
	r := newRigOn(t, cluster, etcdlock.Config{Prefix: "/app", TTL: 5 * time.Second}, func(c *clientv3.Config) {
		login(c)
		d.configure(c)
	})
	lock := r.lock("x")
	d.silence()
	_, err := root.UserChangePassword(t.Context(), "app", "secret")
	noError(t, err)
	awaitEnd(t, lock, etcdlock.ErrLost)
	equal(t, "its having ended before its deadline", time.Now().Before(lock.ValidUntil()), false)
}

func TestRenewalDialsEachEndpointInTurn(t *testing.T) {
	t.Parallel()
	for working := range 3 {
		t.Run(fmt.Sprint(working), func(t *testing.T) {
			t.Parallel()
			r, d := newDialingRig(t, etcdlock.Config{TTL: longTTL, RenewEvery: often})
			lock, links := r.lock("x"), []*etcdtest.Link{r.link, shared.Link(), shared.Link()}
			r.etcd.SetEndpoints(endpointsOf(links...)...)
			eventually(t, "three connections", func() bool { return d.open() >= 3 })
			d.silence()
			for i, link := range links {
				if i != working {
					link.Cut()
				}
			}
			awaitRenewalOf(t, lock)
		})
	}
}

func TestRenewalUsesTheBorrowedConnectionWheneverThatAnswers(t *testing.T) {
	t.Parallel()
	r, d := newDialingRig(t, etcdlock.Config{TTL: longTTL, RenewEvery: often})
	lock := r.lock("x")
	dialsNothing := func() error {
		before := len(d.dialled())
		if r.awaitRenewals(3); len(d.dialled()) > before {
			return errors.New("a renewal dialled")
		}
		return nil
	}
	mostly(t, dialsNothing)
	resume := d.silence()
	awaitRenewalOf(t, lock)
	mostly(t, dialsNothing) // It keeps the connection that it has dialled.
	resume()
	eventually(t, "the dialled connection to close", func() bool {
		noError(t, r.Do(t.Context(), "y", nothing))
		return d.open() == 1
	})
	awaitRenewalOf(t, lock)
}

// A stream that stayed open would stay on a frozen member, and hold up one that is stopping.
func TestNoKeepaliveStreamIsKeptOpen(t *testing.T) {
	t.Parallel()
	var first atomic.Pointer[context.Context]
	r := newRigOn(t, shared, etcdlock.Config{TTL: longTTL, RenewEvery: often}, onCall(func(ctx context.Context, method string) {
		if method == "LeaseKeepAlive" {
			first.CompareAndSwap(nil, &ctx)
		}
	}))
	lock := r.lock("x")
	awaitRenewalOf(t, lock)
	await(t, "the first stream to end", (*first.Load()).Done())
	awaitRenewalOf(t, lock)
}

func TestClosingTheEtcdClientStopsRenewalOnEveryConnection(t *testing.T) {
	t.Parallel()
	for _, dialled := range []bool{false, true} {
		t.Run(fmt.Sprint("dialled ", dialled), func(t *testing.T) {
			t.Parallel()
			r, d := newDialingRig(t, etcdlock.Config{TTL: 5 * time.Second, RenewEvery: often})
			lock, other := r.lock("x"), r.lock("y")
			if dialled {
				d.silence()
				r.awaitRenewals(6)
			}
			closing := later(r.etcd.Close) // It takes seconds on a silent connection.
			eventually(t, "the etcd client to close", func() bool { return r.etcd.ActiveConnection().GetState() == connectivity.Shutdown })
			isError(t, other.Release(t.Context()), etcdlock.ErrClosed)
			noError(t, closing())
			awaitEnd(t, lock, etcdlock.ErrLost)
			mentions(t, lock.Err(), "client is closed")
			r.awaitFree("x")
			equal(t, "the open connections", d.open(), 0)
		})
	}
}

// It is not parallel, so that the goroutines it counts are its own.
func TestClosedClientLeavesNoDialledConnectionOrGoroutine(t *testing.T) {
	r, d := newDialingRig(t, etcdlock.Config{TTL: longTTL, RenewEvery: often})
	noError(t, lastError(r.List(t.Context()))) // The borrowed connection's goroutines are there to stay.
	before := goleak.IgnoreCurrent()
	lock := r.lock("x")
	noError(t, r.Verify(t.Context()))
	// The etcd client keeps the stream of a watch whose creation is never answered.
	eventually(t, "the lock's watch, and the one that keeps the stream open", func() bool { return r.sent("watching") == 2 })
	resume := d.silence()
	awaitRenewalOf(t, lock)
	noError(t, r.Close())
	eventually(t, "the borrowed connection alone", func() bool { return d.open() == 1 })
	resume()
	for began := time.Now(); goleak.Find(before) != nil && time.Since(began) < soon; { //nolint:revive // Find pauses.
	}
	noError(t, goleak.Find(before))
}

func connect(t *testing.T, cfg clientv3.Config) *etcdlock.Client {
	t.Helper()
	cfg.Endpoints, cfg.Logger = shared.Endpoints(), shared.Client().GetLogger()
	etcd, err := etcdlock.Connect(cfg)
	noError(t, err)
	c, err := etcdlock.New(etcd, etcdlock.Config{Prefix: newPrefix()})
	noError(t, err)
	t.Cleanup(func() { noError(t, errors.Join(c.Close(), etcd.Close())) })
	return c
}

func TestConnectReplacesASilentConnectionForNewLocks(t *testing.T) {
	t.Parallel()
	var cfg clientv3.Config
	var d dialer
	d.configure(&cfg)
	c := connect(t, cfg)
	noError(t, c.Do(t.Context(), "x", nothing))
	d.silence()
	noError(t, c.Do(within(t, 2*soon), "x", nothing))
}

// By gRPC's own settings, the tenth dial comes after more than a minute.
func TestConnectRedialsEverySecondUnlessItIsToldOtherwise(t *testing.T) {
	t.Parallel()
	refusing := func(opts ...grpc.DialOption) *atomic.Int32 {
		dials := new(atomic.Int32)
		c := connect(t, clientv3.Config{DialOptions: append(opts, grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) {
			dials.Add(1)
			return nil, errors.New("refused by the test")
		}))})
		later(func() error { return c.Do(t.Context(), "x", nothing) })
		return dials
	}
	own := refusing(grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.Config{BaseDelay: time.Hour, MaxDelay: time.Hour}}))
	plain := refusing()
	eventually(t, "ten dials", func() bool { return plain.Load() >= 10 })
	equal(t, "the dials with the caller's own settings", own.Load(), 1)
}
