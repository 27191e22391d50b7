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
	onEachVersion(t, withLogins(cluster.Config{Members: 1}), func(b *bed) {
		b.enablePassword()
		useWholeAPI(b, b.config())
		useManyCallers(b, b.config())

		outsider := b.locksOn(b.connect(b.config()), etcdlock.Config{Prefix: "/elsewhere"})
		b.must(together(50, func(i int) error { // nested transactions must be refused too
			ctx, cancel := context.WithTimeout(b.ctx, atOnce)
			defer cancel()
			_, err := outsider.Acquire(ctx, fmt.Sprint(i))
			if !errors.Is(err, rpctypes.ErrPermissionDenied) || ctx.Err() != nil {
				return errors.Join(errors.New("outside the prefix, permission was not denied at once"), err)
			}
			return nil
		}))
	})
}

// Leaving a frozen member takes a new stream, and so a login, which needs a leader and may meet that member too. Here
// logins are cheap: 40 clients of each of several clusters would otherwise test the machine's speed at bcrypt.
func TestFrozenLeaderCostsNoLockWithAPassword(t *testing.T) {
	onEachVersion(t, cluster.Config{Flags: []string{cheapLogins}}, func(b *bed) {
		freezeLeaderWithPassword(b, "Password at bcrypt cost 4, leader frozen")
	})
}

func TestFrozenLeaderCostsNoLockAtTheDefaultCostOfALogin(t *testing.T) {
	if !*printFigures {
		t.Skip("needs the machine to itself: run with -figures")
	}
	for _, version := range cluster.Versions() {
		t.Run(string(version), func(t *testing.T) {
			freezeLeaderWithPassword(newBed(t, cluster.Config{Version: version}), "Password at the default cost, leader frozen")
		})
	}
}

func freezeLeaderWithPassword(b *bed, name string) {
	b.enablePassword()
	memberFault{name, true, (*cluster.Cluster).Freeze, 5 * time.Second}.run(b, ours)
}

// A member that has just been cut off does not know the token of a later login. A third of the watches go to it.
func TestWatchOnACutOffMemberDoesNotHangAClientWithAPassword(t *testing.T) {
	onEachVersion(t, cluster.Config{Partitionable: true, Flags: []string{cheapLogins}}, func(b *bed) {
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
	jwt := "--auth-token=jwt,sign-method=ES256,ttl=5s,priv-key=" + newAuthority(t).issue(t, "jwt").keyFile
	holdOnEachVersion(t, "Simple token of 5 min", "--auth-token-ttl=300", defaultTTL, false)
	holdOnEachVersion(t, "JWT of 5 s", jwt, defaultTTL, true)
}

// A simple token expires only when unused. The locks' renewals are spread over as long as their acquires took, and at the
// default TTL that can leave no gap.
func TestSimpleTokenThatExpiresBetweenRenewalsCostsNoLock(t *testing.T) {
	t.Parallel()
	holdOnEachVersion(t, "Simple token of 1 s", "--auth-token-ttl=1", 2*defaultTTL, true)
}

// holdOnEachVersion takes one after another. Six clusters that each renew 1,000 locks are more than a small machine can
// carry.
func holdOnEachVersion(t *testing.T, kind, flag string, ttl time.Duration, tokensExpire bool) {
	for _, version := range versionsFor(t) {
		t.Run(kind+"/"+string(version), func(t *testing.T) {
			holdWithPassword(newBed(t, withLogins(cluster.Config{Version: version, Flags: []string{flag}})), kind, ttl, tokensExpire)
		})
	}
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

	// A new stream logs in, and a slow answer or an expired token makes one. That is a cost for each Client, not lock.
	// On a busy machine slow answers add logins, which also replace tokens before they expire. So the locks are kept
	// for further leases until one shows both things: a login for each renewal would be there in all of them.
	for span := 1; ; span++ {
		refusedBefore, loginsBefore, renewalsBefore := b.refusedTokens(), b.logins(0, 1, 2), renewals.Load()
		b.keep(ttl+2*time.Second, held...)
		logins, renewed := b.logins(0, 1, 2)-loginsBefore, int(renewals.Load()-renewalsBefore)
		b.report(kind+": logins for the renewals of 1,000 locks", "%d for %d", logins, renewed)
		expired := b.refusedTokens() > refusedBefore
		if logins <= renewed/50 && (expired || !tokensExpire) {
			break
		}
		if span == 4 {
			b.Errorf("%d logins for %d renewals; a token expired: %v", logins, renewed, expired)
			break
		}
	}
	b.release(held...)

	// The idle Client's watch stream has an expired token by now. The late lock needs a new watch.
	late := b.acquire(idle, "late")
	operator := b.connect(b.config())
	b.report(kind+": loss noticed, on an old and a new watch", "%s, %s",
		millis(b.deleteRecord(operator, early)), millis(b.deleteRecord(operator, late)))
}
