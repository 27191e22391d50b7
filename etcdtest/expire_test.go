package etcdtest_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/namespace"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/etcdtest"
)

func newLocks(t *testing.T, etcd *clientv3.Client, cfg etcdlock.Config) *etcdlock.Client {
	cfg.TTL = 5 * time.Minute
	locks := must(etcdlock.New(etcd, cfg))
	t.Cleanup(func() { check(t, locks.Close()) })
	return locks
}

func awaitLoss(t *testing.T, lock *etcdlock.Lock) {
	t.Helper()
	select {
	case <-lock.Context().Done():
	case <-patient(t).Done():
	}
	if err := context.Cause(lock.Context()); !errors.Is(err, etcdlock.ErrLost) {
		t.Fatalf("%q ended with %v; want ErrLost", lock.Grant().Name, err)
	}
}

func TestExpireHolderEndsAllItsLocksAndLeasesAndNeedsNoPassword(t *testing.T) {
	t.Parallel()
	cluster := etcdtest.New(t, etcdtest.WithConfig(cheapPasswords))
	enableAuth(t, cluster.Client())
	etcd, wrapped := cluster.NewClient(asRoot), cluster.NewClient(asRoot)
	wrapped.KV, wrapped.Watcher = namespace.NewKV(wrapped.KV, "tenant"), namespace.NewWatcher(wrapped.Watcher, "tenant")
	dead, alive := newLocks(t, etcd, etcdlock.Config{Holder: "a"}), newLocks(t, etcd, etcdlock.Config{Holder: "ab"})
	elsewhere := newLocks(t, wrapped, etcdlock.Config{Holder: "a", Prefix: "/other"})
	held := []*etcdlock.Lock{
		must(dead.Acquire(patient(t), "x", etcdlock.WithNote("why"))),
		must(dead.Acquire(patient(t), "y", etcdlock.WithTTL(time.Hour))),
		must(elsewhere.Acquire(patient(t), "x")),
	}
	must(must(dead.Acquire(patient(t), "detached")).Detach())
	must(alive.Acquire(patient(t), "z"))
	put(t, etcd, "no lock", "a", clientv3.WithLease(putLeased(t, etcd, "k")))
	lease := clientv3.LeaseID(must(etcd.Get(patient(t), dead.Key("x"))).Kvs[0].Lease)

	cluster.ExpireHolder("a")
	for _, key := range []string{dead.Key("x"), dead.Key("y"), dead.Key("detached"), "tenant" + elsewhere.Key("x")} {
		wantValue(t, etcd, key, "")
	}
	wantValue(t, etcd, alive.Key("z"), "ab")
	wantValue(t, etcd, "no lock", "a")
	if _, err := etcd.KeepAliveOnce(patient(t), lease); !errors.Is(err, rpctypes.ErrLeaseNotFound) {
		t.Errorf("KeepAliveOnce returned %v; want the lease gone", err)
	}
	for _, lock := range held {
		awaitLoss(t, lock)
	}
	must(dead.Acquire(patient(t), "x"))
}

// There are more locks than a client's transaction could delete.
func TestExpireHolderSparesOtherHoldersOnTheSameLease(t *testing.T) {
	t.Parallel()
	cluster := etcdtest.New(t)
	etcd := cluster.Client()
	locks := newLocks(t, etcd, etcdlock.Config{Holder: "a"})
	kept := must(locks.Acquire(patient(t), "kept", etcdlock.WithHolder("b")))
	var held []*etcdlock.Lock
	for i := range 130 {
		held = append(held, must(locks.Acquire(patient(t), fmt.Sprint(i))))
	}
	cluster.ExpireHolder("a")
	for _, lock := range held {
		wantValue(t, etcd, locks.Key(lock.Grant().Name), "")
		awaitLoss(t, lock)
	}
	check(t, kept.Release(patient(t)))
}

func TestExpireLeaseOfARecordSparesTheOtherLocksOnItsLease(t *testing.T) {
	t.Parallel()
	cluster := etcdtest.New(t)
	locks := newLocks(t, cluster.Client(), etcdlock.Config{})
	lost, kept := must(locks.Acquire(patient(t), "x")), must(locks.Acquire(patient(t), "y"))
	cluster.ExpireLease(locks.Key("x"))
	awaitLoss(t, lost)
	check(t, kept.Release(patient(t)))
}
