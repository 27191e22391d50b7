package test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/namespace"
	"go.etcd.io/etcd/server/v3/embed"
	"google.golang.org/grpc"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/etcdtest"
)

// useEverything goes through each kind of request: grants alone and combined, renewals, watches, reads and releases.
func useEverything(t *testing.T, r *rig) {
	t.Helper()
	locks := r.lockMany(20)
	r.awaitEvents(etcdlock.EventRenewed, len(r.reported(etcdlock.EventRenewed))+len(locks))
	equal(t, "the number listed", len(listed(t, r)), len(locks))
	g := locks[0].Grant()
	record, err := r.Inspect(t.Context(), g.Name)
	noError(t, err)
	equal(t, "the grant", record.Grant, g)
	_, err = r.Renew(t.Context(), g)
	noError(t, err)
	noError(t, r.Release(t.Context(), g))
	awaitEnd(t, locks[0], etcdlock.ErrLost)
	noError(t, errors.Join(together(len(locks)-1, func(i int) error { return locks[i+1].Release(t.Context()) })...))
}

func TestWorksOverTLS(t *testing.T) {
	t.Parallel()
	cluster := etcdtest.New(t, etcdtest.WithConfig(func(cfg *embed.Config) { cfg.ClientAutoTLS = true }))
	useEverything(t, newRigOn(t, cluster, etcdlock.Config{RenewEvery: time.Second}, func(c *clientv3.Config) {
		c.TLS = &tls.Config{InsecureSkipVerify: true} // The certificate is the server's own invention.
	}))
}

// inNamespace wraps the etcd client, which then puts "/ns" before each key.
func (r *rig) inNamespace() *rig {
	r.etcd.KV = namespace.NewKV(r.etcd.KV, "/ns")
	r.etcd.Lease = namespace.NewLease(r.etcd.Lease, "/ns")
	r.etcd.Watcher = namespace.NewWatcher(r.etcd.Watcher, "/ns")
	return r
}

// outside returns a view of a rig in a namespace, for the methods that go past the link and so past the wrappers.
func (r *rig) outside() *rig {
	return &rig{t: r.t, cluster: r.cluster, cfg: etcdlock.Config{Prefix: "/ns" + r.cfg.Prefix}}
}

func TestStaysInsideANamespace(t *testing.T) {
	t.Parallel()
	useEverything(t, newRig(t, etcdlock.Config{RenewEvery: time.Second}).inNamespace())

	r := newRig(t, etcdlock.Config{TTL: longTTL}).inNamespace()
	lock := r.lock("x")
	equal(t, "the lease outside the namespace", r.leaseOf("x"), 0)
	shared.ExpireLease("/ns" + r.key("x"))
	awaitEnd(t, lock, etcdlock.ErrLost) // By the watch.
}

func TestWorksAfterTheEtcdClientsOwnContextHasEnded(t *testing.T) {
	t.Parallel()
	ctx, cancel := context.WithCancel(t.Context())
	r := newRigOn(t, shared, etcdlock.Config{RenewEvery: time.Second}, func(c *clientv3.Config) { c.Context = ctx })
	cancel()
	useEverything(t, r)

	r.link.LoseReplies() // Healing fails the request in passing.
	result := r.acquireLater(within(t, soon), "x")
	r.link.WaitCaught(1)
	r.link.Heal()
	_, err := result()
	noError(t, err)

	dialling := r.via(aliases(shared, shared), func(c *clientv3.Config) { c.Context = ctx })
	noError(t, dialling.Verify(t.Context()))
}

// withAuth starts a cluster whose user "app" may use only the keys that begin with prefix.
func withAuth(t *testing.T, prefix string, opts ...etcdtest.Option) (cluster *etcdtest.Cluster, login func(*clientv3.Config)) {
	cluster = etcdtest.New(t, append(opts, etcdtest.WithConfig(func(cfg *embed.Config) { cfg.BcryptCost = 4 }))...)
	etcd, ctx := cluster.Client(), t.Context()
	for _, user := range []string{"root", "app"} {
		_, err1 := etcd.UserAdd(ctx, user, "secret")
		_, err2 := etcd.RoleAdd(ctx, user)
		_, err3 := etcd.UserGrantRole(ctx, user, user)
		noError(t, errors.Join(err1, err2, err3))
	}
	_, err := etcd.RoleGrantPermission(ctx, "app", prefix, clientv3.GetPrefixRangeEnd(prefix), clientv3.PermissionType(clientv3.PermReadWrite))
	noError(t, err)
	_, err = etcd.AuthEnable(ctx)
	noError(t, err)
	return cluster, func(c *clientv3.Config) { c.Username, c.Password = "app", "secret" }
}

func TestWorksAsAUserLimitedToThePrefix(t *testing.T) {
	t.Parallel()
	cluster, login := withAuth(t, "/app/")
	useEverything(t, newRigOn(t, cluster, etcdlock.Config{Prefix: "/app", RenewEvery: 500 * time.Millisecond}, login))

	_, err := newRigOn(t, cluster, etcdlock.Config{Prefix: "/other"}, login).Acquire(within(t, soon), "x")
	isError(t, err, rpctypes.ErrPermissionDenied)
}

// A fixedToken is an auth token that the etcd client cannot replace.
type fixedToken string

func (f fixedToken) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{rpctypes.TokenFieldNameGRPC: string(f)}, nil
}

func (fixedToken) RequireTransportSecurity() bool { return false }

func TestRefusedTokenEndsAWaitUnlessThereIsAPasswordToLogInWith(t *testing.T) {
	t.Parallel()
	cluster, login := withAuth(t, "/app/")
	fixed := newRigOn(t, cluster, etcdlock.Config{Prefix: "/app"}, func(c *clientv3.Config) {
		c.DialOptions = append(c.DialOptions, grpc.WithPerRPCCredentials(fixedToken("revoked.1")))
		c.MaxUnaryRetries = 1 // On a busy machine, the etcd client's hundred tries would outlast the request's time.
	})
	_, err := fixed.Acquire(within(t, soon), "x")
	isError(t, err, rpctypes.ErrInvalidAuthToken)

	r := newRigOn(t, cluster, etcdlock.Config{Prefix: "/app"}, func(c *clientv3.Config) { login(c); c.MaxUnaryRetries = 1 })
	mend := r.fail(reads(r.key("x")), rpctypes.ErrGRPCInvalidAuthToken)
	result := r.acquireLater(within(t, soon), "x")
	eventually(t, "five refusals", func() bool { return r.sent("Read") >= 5 })
	mend()
	_, err = result()
	noError(t, err)
}

func TestEverythingGoesOnWhenTheAuthTokenExpires(t *testing.T) {
	t.Parallel()
	// The token lasts a second from its last use, so it has expired by each renewal.
	cluster, login := withAuth(t, "/app/", etcdtest.WithConfig(func(cfg *embed.Config) { cfg.AuthTokenTTL = 1 }))
	r := newRigOn(t, cluster, etcdlock.Config{Prefix: "/app"}, login)
	lock := r.lock("x")
	r.awaitEvents(etcdlock.EventRenewed, 1)
	logins := r.sent("Authenticate")
	eventually(t, "the token to expire", func() bool { return r.sent("Authenticate") > logins })
	outlive(t, lock)
	watches := r.sent("watching")
	second := r.lock("y")
	eventually(t, "a new watch beside the old stream", func() bool { return r.sent("watching") > watches })
	noError(t, errors.Join(lock.Release(t.Context()), second.Release(t.Context())))
}

// In a cluster, a member can refuse a token that another has just issued. Here a password set anew has that effect.
func TestRenewalLogsInAgainWhenItsNewTokenIsRefused(t *testing.T) {
	t.Parallel()
	for name, renew := range map[string]func(*rig, *etcdlock.Lock){
		"managed": func(r *rig, _ *etcdlock.Lock) { r.awaitRenewals(2) },
		"detached": func(r *rig, lock *etcdlock.Lock) {
			_, err := lock.Detach()
			noError(r.t, err)
			_, err = r.Renew(r.t.Context(), lock.Grant())
			noError(r.t, err)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cluster, login := withAuth(t, "/app/")
			root := cluster.NewClient(func(c *clientv3.Config) { c.Username, c.Password = "root", "secret" })
			voidTokens := func() error {
				_, err := root.UserChangePassword(t.Context(), "app", "secret")
				return err
			}
			r := newRigOn(t, cluster, etcdlock.Config{Prefix: "/app", TTL: longTTL, RenewEvery: time.Second}, login)
			noError(t, r.etcd.Watcher.Close())
			lock, logins := r.lock("x"), r.sent("Authenticate")
			var voided atomic.Int32
			r.intercept(func(_ context.Context, request string, _ any) error {
				if request == "LeaseKeepAlive" && voided.Add(1) <= 2 {
					return voidTokens()
				}
				return nil
			})
			renew(r, lock)
			equal(t, "a keepalive with a void token, and a login", voided.Load() > 0 && r.sent("Authenticate") > logins, true)
			equal(t, "the failed renewals", len(r.reported(etcdlock.EventRenewalFailed)), 0)
		})
	}
}

// The etcd client logs in for each stream, and a login costs etcd a bcrypt hash and a raft entry.
func TestClientWithAPasswordLogsInOnceMoreForItsWatchesAndNeverForARenewal(t *testing.T) {
	t.Parallel()
	cluster, login := withAuth(t, "/app/")
	r := newRigOn(t, cluster, etcdlock.Config{Prefix: "/app", TTL: longTTL, RenewEvery: 500 * time.Millisecond}, login)
	for round := range 3 {
		if sweeps := r.sent("LeaseTimeToLive"); round > 0 {
			eventually(t, "four idle seconds", func() bool { return r.sent("LeaseTimeToLive") >= sweeps+8 })
		}
		lock := r.lock("x")
		eventually(t, "its watch, and the one that keeps the stream open", func() bool { return r.sent("watching") >= round+2 })
		noError(t, lock.Release(t.Context()))
	}
	equal(t, "the logins", r.sent("Authenticate"), 2)
}

func TestChangedPasswordCausesNoLoginForEachLock(t *testing.T) {
	t.Parallel()
	cluster, login := withAuth(t, "/app/")
	r := newRigOn(t, cluster, etcdlock.Config{Prefix: "/app"}, login)
	locks := r.lockMany(100)
	r.awaitEvents(etcdlock.EventRenewed, len(locks))
	root := cluster.NewClient(func(c *clientv3.Config) { c.Username, c.Password = "root", "secret" })
	_, err := root.UserChangePassword(t.Context(), "app", "another")
	noError(t, err)
	before := r.sent("Authenticate")
	awaitEnd(t, locks[0], etcdlock.ErrLost)
	if n := r.sent("Authenticate") - before; n >= len(locks) {
		t.Fatalf("%d logins for %d locks", n, len(locks))
	}
}

func TestOutOfSpaceIsNamedWhileRenewalAndReleaseWork(t *testing.T) {
	t.Parallel()
	cluster := etcdtest.New(t, etcdtest.WithConfig(func(cfg *embed.Config) { cfg.QuotaBackendBytes = 1 << 20 }))
	r := newRigOn(t, cluster, etcdlock.Config{RenewEvery: time.Second}, nil)
	locks := r.lockMany(20)
	eventually(t, "the quota to fill", func() bool {
		_, err := cluster.Client().Put(t.Context(), "filler", strings.Repeat("x", 200<<10))
		return errors.Is(err, rpctypes.ErrNoSpace)
	})
	r.awaitEvents(etcdlock.EventRenewed, len(r.reported(etcdlock.EventRenewed))+2*len(locks))
	for _, err := range together(len(locks), func(i int) error {
		if err := locks[i].Release(t.Context()); err != nil {
			return err
		}
		_, err := r.Acquire(within(t, soon), fmt.Sprint(i))
		return err
	}) {
		isError(t, err, rpctypes.ErrNoSpace)
	}
	eventually(t, "every record to go", func() bool { return len(listed(t, r)) == 0 })
}

// A new cluster behind the same client is what a restore of an old snapshot looks like to it.
func TestRewoundEtcdGivesErrRewoundAndNoLock(t *testing.T) {
	t.Parallel()
	r := newRigOn(t, etcdtest.New(t), etcdlock.Config{TTL: longTTL}, nil)
	for range 5 {
		r.warm()
	}
	old := r.cluster
	r.cluster = etcdtest.New(t)
	r.etcd.SetEndpoints(r.cluster.Endpoints()...)
	old.StopMember(0)
	err := r.Do(within(t, soon), "x", func(context.Context, etcdlock.Token) error { return errWork })
	isError(t, err, etcdlock.ErrRewound)
	if !strings.Contains(err.Error(), "--bump-revision") {
		t.Fatalf("error %q does not name the remedy", err)
	}
	r.awaitFree("x")
}
