package vault

import (
	"errors"
	"testing"
	"time"

	"github.com/hashicorp/vault/sdk/physical"
	"go.uber.org/goleak"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/etcdtest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newBackend(t *testing.T, cluster *etcdtest.Cluster) backend {
	locks, err := etcdlock.New(cluster.Client(), etcdlock.Config{TTL: time.Minute})
	must(t, err)
	t.Cleanup(func() { must(t, locks.Close()) })
	return backend{locks}
}

func TestBackendPassesVaultsOwnSuite(t *testing.T) {
	cluster := etcdtest.New(t)
	physical.ExerciseHABackend(t, newBackend(t, cluster), newBackend(t, cluster))
}

// Vault's suite never takes a lock away.
func TestDeposedNodeIsToldAndCannotUnlockItsSuccessor(t *testing.T) {
	cluster := etcdtest.New(t)
	b := newBackend(t, cluster)
	old, _ := b.LockWith("core/lock", "old")
	successor, _ := b.LockWith("core/lock", "successor")
	lost, err := old.Lock(nil)
	must(t, err)
	cluster.ExpireHolder("old")
	select {
	case <-lost:
	case <-time.After(30 * time.Second):
		t.Fatal("the deposed node was not told")
	}
	if held, _, err := old.Value(); held || err != nil {
		t.Fatalf("Value of a free lock returned %v and %v", held, err)
	}
	_, err = successor.Lock(nil)
	must(t, err)
	if err := old.Unlock(); !errors.Is(err, etcdlock.ErrLost) {
		t.Errorf("the deposed node's Unlock returned %v; want ErrLost", err)
	}
	if _, value, err := old.Value(); value != "successor" {
		t.Errorf("Value returned %q and %v; want the successor", value, err)
	}
}
