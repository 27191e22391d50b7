package scenarios

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

const (
	user     = "billing"
	password = "not a secret"
)

// cheapLogins keeps a scenario from testing the machine's speed at bcrypt. At the default cost, members that share two
// cores with five other clusters fall behind a burst of logins, and then starve those clusters too.
const cheapLogins = "--bcrypt-cost=4"

// withLogins completes the settings of a cluster whose clients log in. Only the figures need the default cost.
func withLogins(cfg cluster.Config) cluster.Config {
	if !*printFigures {
		cfg.Flags = append(cfg.Flags, cheapLogins)
	}
	return cfg
}

// enableAuth gives user the one permission that the manual asks for.
func (b *bed) enableAuth() {
	b.Helper()
	root := b.cluster.Client()
	done := func(_ any, err error) { b.must(err) }
	done(root.UserAdd(b.ctx, "root", password))
	done(root.RoleAdd(b.ctx, "root"))
	done(root.UserGrantRole(b.ctx, "root", "root"))
	done(root.UserAdd(b.ctx, user, password))
	done(root.RoleAdd(b.ctx, "locks"))
	done(root.RoleGrantPermission(b.ctx, "locks", "/etcdlock/", clientv3.GetPrefixRangeEnd("/etcdlock/"),
		clientv3.PermissionType(clientv3.PermReadWrite)))
	done(root.UserGrantRole(b.ctx, user, "locks"))
	done(root.AuthEnable(b.ctx))
	b.must(b.cluster.WaitReady(b.ctx))
}

// enablePassword is enableAuth, after which the bed's new clients log in as user.
func (b *bed) enablePassword() {
	b.Helper()
	b.enableAuth()
	b.login = true
}

// jwtFlag makes etcd answer each login with a JWT that lasts for ttl.
func jwtFlag(t *testing.T, ttl string) string {
	return "--auth-token=jwt,sign-method=ES256,ttl=" + ttl + ",priv-key=" + newAuthority(t).issue(t, "jwt").keyFile
}

func (b *bed) logins(members ...int) int {
	b.Helper()
	return b.count("grpc_server_started_total", `grpc_method="Authenticate"`, members...)
}

// refusedTokens counts the calls that met an expired token. Logins would not do: a slow answer causes one too.
func (b *bed) refusedTokens() int {
	b.Helper()
	return b.count("grpc_server_handled_total", `grpc_code="Unauthenticated"`, 0, 1, 2)
}

func (b *bed) count(metric, label string, members ...int) (n int) {
	b.Helper()
	for _, i := range members {
		value, err := b.cluster.Metric(b.ctx, i, metric, label)
		b.must(err)
		n += int(value)
	}
	return n
}

func TestPrefixPermissionIsEnoughAndNeeded(t *testing.T) {
	on(t, everyServer, withLogins(cluster.Config{Members: 1}), func(b *bed) {
		b.enablePassword()
		useWholeAPI(b, b.config())
		useManyCallers(b, b.config())

		b.wantBatchesRefused(b.locksOn(b.connect(b.config()), etcdlock.Config{Prefix: "/elsewhere"}), rpctypes.ErrPermissionDenied)
		root := b.config()
		root.Username = "root"
		written, err := b.dial(root).Get(b.ctx, "/elsewhere", clientv3.WithPrefix(), clientv3.WithCountOnly())
		b.must(err)
		if written.Count > 0 {
			b.Errorf("%d keys were written outside the prefix", written.Count)
		}
	})
}

// A Client that has a lease sends its grants without reading first, so only etcd's check of the batch can refuse them.
func TestWithdrawnPermissionRefusesBatchesAsItDoesALoneCall(t *testing.T) {
	on(t, everyServer, withLogins(cluster.Config{Members: 1}), func(b *bed) {
		b.enablePassword()
		locks, root := b.locks(), b.config()
		root.Username = "root"
		operator := b.dial(root)
		b.release(b.acquire(locks, "warm"))
		_, err := operator.RoleGrantPermission(b.ctx, "locks", "/etcdlock/", clientv3.GetPrefixRangeEnd("/etcdlock/"),
			clientv3.PermissionType(clientv3.PermRead))
		b.must(err)
		b.wantBatchesRefused(locks, rpctypes.ErrPermissionDenied)
		if left := list(b, locks); len(left) > 0 {
			b.Errorf("%d records were written without permission, such as %v", len(left), left[0])
		}
	})
}

// wantBatchesRefused makes a lone call, and then enough at once that the Client nests their transactions. Older servers
// check nested transactions for neither permissions nor quota.
func (b *bed) wantBatchesRefused(locks *etcdlock.Client, want error) {
	b.Helper()
	for _, callers := range []int{1, 200} {
		b.must(together(callers, func(i int) error {
			ctx, cancel := context.WithTimeout(b.ctx, atOnce)
			defer cancel()
			_, err := locks.Acquire(ctx, fmt.Sprint("refused/", i))
			if !errors.Is(err, want) || errors.Is(err, etcdlock.ErrUnavailable) || ctx.Err() != nil {
				return errors.Join(fmt.Errorf("want \"%w\" at once, and no outage", want), err)
			}
			return nil
		}))
	}
}

// Here logins are cheap: 40 clients of each of several clusters would otherwise test the machine's speed at bcrypt.
func TestFrozenLeaderCostsNoLockWithAPassword(t *testing.T) {
	on(t, everyServer, cluster.Config{Flags: []string{cheapLogins}}, func(b *bed) {
		b.enablePassword()
		memberFault{"Password at bcrypt cost 4, leader frozen", true, (*cluster.Cluster).Freeze, 5 * time.Second}.run(b, ours)
	})
}

// At bcrypt's default cost, one login for each of these Clients takes etcd longer than their locks have left.
func TestFrozenLeaderCostsAHundredClientsWithPasswordsNoLock(t *testing.T) {
	inTurnOn(t, newestServer, cluster.Config{}, func(b *bed) {
		const fault = "100 Clients with passwords, leader frozen"
		b.enablePassword()
		// They start one by one, as a fleet does: the logins of all at once would take the whole of a small machine.
		holds := make([]hold, 100)
		for i := range holds {
			holds[i] = holdOf(b.acquire(b.locks(), heldName(i)))
		}
		b.eventually("the holders watch", func() bool { return b.watchers() >= len(holds) })
		leader := b.leader()
		survivors := []int{(leader + 1) % 3, (leader + 2) % 3}
		witness := b.connectTo(survivors[0])
		if lost := countLost(b, witness, holds); lost > 0 {
			b.Fatalf("%d locks were lost before the fault", lost)
		}

		logins := b.logins(survivors...)
		b.must(b.cluster.Freeze(leader))
		b.leader()
		time.Sleep(pastTheLease + time.Second) // A new leader starts every lease afresh.
		lost := countLost(b, witness, holds)
		b.report(fault+": locks lost of 100", "%d", lost)
		b.report(fault+": logins", "%d", b.logins(survivors...)-logins)
		if lost > 0 {
			b.Errorf("%d locks were lost", lost)
		}
	})
}

// A member that has just been cut off does not know the token of a later login. A third of the watches go to it.
func TestWatchOnACutOffMemberDoesNotHangAClientWithAPassword(t *testing.T) {
	on(t, currentServers, cluster.Config{Partitionable: true, Flags: []string{cheapLogins}}, func(b *bed) {
		b.enablePassword()
		clients, locks := make([]*clientv3.Client, 24), make([]*etcdlock.Client, 24)
		for i := range clients {
			clients[i] = b.connect(b.config())
			locks[i] = b.locksOn(clients[i], rarelyRenewed)
		}
		b.must(b.cluster.Partition((b.leader() + 1) % 3))
		held := make([]*etcdlock.Lock, len(locks))
		b.must(together(len(locks), func(i int) (err error) {
			held[i], err = locks[i].Acquire(b.ctx, fmt.Sprint(i))
			return err
		}))
		b.keep(7*time.Second, held...) // By then the member has ended the streams that require a leader.
		b.cluster.Heal()
		b.release(held...)

		var closed atomic.Int64
		for i := range clients {
			b.must(locks[i].Close())
			go func() {
				clients[i].Close()
				closed.Add(1)
			}()
		}
		b.eventually("every etcd client has closed", func() bool { return closed.Load() == int64(len(clients)) })
	})
}

func TestPasswordCostsNoLockAndNoLoginForEachRenewal(t *testing.T) {
	t.Parallel()
	holdOnEachVersion(t, "Simple token of 5 min", "--auth-token-ttl=300", defaultTTL, false)
	holdOnEachVersion(t, "JWT of 5 s", jwtFlag(t, "5s"), defaultTTL, true)
}

// A simple token expires only when unused, which takes etcd up to a second more to notice.
func TestSimpleTokenThatExpiresBetweenRenewalsCostsNoLock(t *testing.T) {
	t.Parallel()
	holdOnEachVersion(t, "Simple token of 1 s", "--auth-token-ttl=1", 2*defaultTTL, true)
}

// holdOnEachVersion takes one after another. Six clusters that each renew 1,000 locks are more than a small machine can
// carry.
func holdOnEachVersion(t *testing.T, kind, flag string, ttl time.Duration, tokensExpire bool) {
	t.Run(kind, func(t *testing.T) {
		inTurnOn(t, currentServers, withLogins(cluster.Config{Flags: []string{flag}}), func(b *bed) {
			holdWithPassword(b, kind, ttl, tokensExpire)
		})
	})
}

// holdWithPassword holds 1,000 locks past their TTL.
func holdWithPassword(b *bed, kind string, ttl time.Duration, tokensExpire bool) {
	b.enablePassword()
	var renewals atomic.Int64
	locks := b.locksOn(b.connect(b.config()), etcdlock.Config{TTL: ttl, OnEvent: func(e etcdlock.Event) {
		if e.Kind == etcdlock.EventRenewed {
			renewals.Add(1)
		}
	}})
	idle := b.locksOn(b.connect(b.config()), rarelyRenewed)
	early := b.acquire(idle, "early")
	held := b.acquireMany(locks, "held", 1000)
	b.eventually("every lock is renewed", func() bool { return renewals.Load() >= int64(len(held)) })

	// A token that has expired is replaced, by each of the few requests that meet it. Nothing else needs a login.
	refusedBefore, loginsBefore := b.refusedTokens(), b.logins(0, 1, 2)
	b.keep(ttl+2*time.Second, held...)
	logins := b.logins(0, 1, 2) - loginsBefore
	refused := b.refusedTokens() - refusedBefore
	b.report(kind+": logins while 1,000 locks are held past their TTL", "%d", logins)
	most := 0
	if tokensExpire {
		most = 60
	}
	if logins > most || tokensExpire != (refused > 0) {
		b.Errorf("%d logins, want at most %d; %d calls met an expired token", logins, most, refused)
	}
	b.release(held...)

	// The idle Client's watch stream has an expired token by now. The late lock needs a new watch.
	late := b.acquire(idle, "late")
	operator := b.connect(b.config())
	b.report(kind+": loss noticed, on an old and a new watch", "%s, %s",
		millis(b.deleteRecord(operator, early)), millis(b.deleteRecord(operator, late)))
}
