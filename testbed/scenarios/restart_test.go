package scenarios

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

func (b *bed) killAll() {
	b.Helper()
	b.must(together(len(b.cluster.Endpoints()), b.cluster.Kill))
}

func (b *bed) restartAll() {
	b.Helper()
	b.must(together(len(b.cluster.Endpoints()), func(i int) error { return b.cluster.Restart(b.ctx, i) }))
	b.must(b.cluster.WaitReady(b.ctx))
}

func TestQuickRestartOfTheWholeClusterCostsNoLock(t *testing.T) {
	// A lock whose renewal is just due has 6 s left, and needs a moment of them to reach the new leader.
	const quick = 5 * time.Second
	onEachVersion(t, cluster.Config{}, func(b *bed) {
		lost, outage := restartUnderHolders(b, recommended(b.config()))
		if lost > 0 && outage > quick {
			b.report("Whole cluster restarted: a trial repeated", "away for %s", seconds(outage))
			again := newBed(b.T, b.cfg)
			lost, outage = restartUnderHolders(again, recommended(again.config()))
		}
		b.report("Whole cluster restarted: locks lost of 20", "%d, away for %s", lost, seconds(outage))
		if lost > 0 {
			b.Errorf("%d locks were lost", lost)
		}
	})
}

// By default gRPC dials again after about 1, 2.6, 5.2 and 9.3 s. Nothing is promised then.
func TestQuickRestartWithADefaultConfig(t *testing.T) {
	if !*printFigures {
		t.Skip("only measures: run with -figures")
	}
	onEachVersion(t, cluster.Config{}, func(b *bed) {
		lost, outage := restartUnderHolders(b, b.config())
		b.report("Whole cluster restarted: locks lost of 20, with a default `clientv3.Config`", "%d, away for %s", lost, seconds(outage))
	})
}

// gRPC's later dials come after about 16, 26 and 43 s, so a default Config wastes much of what a long TTL is for.
func TestLongTTLOutlastsALongRestart(t *testing.T) {
	const ttl, down = time.Minute, 31 * time.Second // A lock whose renewal is just due has 36 s left.
	if !*printFigures {
		t.Skip("takes over a minute: run with -figures")
	}
	onEachVersion(t, cluster.Config{Members: 1}, func(b *bed) {
		var set, unset []*etcdlock.Lock
		for i := range holders {
			set = append(set, b.acquire(b.reconnecting(etcdlock.Config{TTL: ttl}), heldName(i)))
			unset = append(unset, b.acquire(b.locksOn(b.connect(b.config()), etcdlock.Config{TTL: ttl}), heldName(holders+i)))
			time.Sleep(ttl * 3 / 10 / holders)
		}
		b.killAll()
		began := time.Now()
		time.Sleep(down)
		b.restartAll()
		time.Sleep(ttl*9/10 - time.Since(began))
		lost := func(held []*etcdlock.Lock) int {
			return len(slices.DeleteFunc(slices.Clone(held), func(l *etcdlock.Lock) bool { return l.Err() == nil }))
		}
		const row = "Whole cluster down for 31 s, TTL 60 s: locks lost of 20"
		b.report(row, "%d", lost(set))
		b.report(row+", with a default `clientv3.Config`", "%d", lost(unset))
		b.release(set...)
	})
}

func restartUnderHolders(b *bed, cfg clientv3.Config) (lost int, outage time.Duration) {
	holds := holdAll(b, ours.users(b, cfg, patience))
	began := time.Now()
	b.killAll()
	time.Sleep(3*time.Second - time.Since(began)) // starting and electing take up to 2 s more
	b.restartAll()
	outage = time.Since(began)
	time.Sleep(pastTheLease)
	return countLost(b, b.connectTo(0), holds), outage
}

func TestHolderIsToldPromptlyOnceTheQuorumIsBack(t *testing.T) {
	const promised = 250 * time.Millisecond
	t.Parallel()
	onNewestVersion(t, cluster.Config{}, func(b *bed) {
		held := make([]*etcdlock.Lock, 6) // Their watches are spread over the members.
		for i := range held {
			held[i] = b.acquire(b.reconnecting(etcdlock.Config{TTL: time.Minute}), heldName(i))
		}
		b.keep(time.Second, held...)
		b.must(together(2, b.cluster.Kill))
		b.keep(20*time.Second, held...)
		b.must(together(2, func(i int) error { return b.cluster.Restart(b.ctx, i) }))
		b.must(b.cluster.WaitReady(b.ctx))
		b.keep(2*time.Second, held...) // They have just been renewed, so for 16 s only a watch can tell them.

		var slowest time.Duration
		operator, stalled := b.connectTo(2), meterStalls()
		defer stalled()
		for _, lock := range held {
			slowest = max(slowest, b.deleteRecord(operator, lock))
		}
		b.report("No quorum for 20 s: slowest notice of a removal 2 s later", "%s", millis(slowest))
		if slowest-stalled() > promised {
			b.Errorf("a holder was told after %v, want %v", slowest, promised)
		}
	})
}

func TestLongOutageEndsLocksAndWorkResumes(t *testing.T) {
	onEachVersion(t, cluster.Config{}, func(b *bed) {
		locks := b.reconnecting(etcdlock.Config{})
		old := b.acquire(locks, "account")
		b.killAll()
		began := time.Now()
		waited := make(chan error, 1)
		go func() {
			waited <- locks.Do(b.ctx, "account", func(_ context.Context, token etcdlock.Token) error {
				if token <= old.Token() {
					return fmt.Errorf("token %d follows %d", token, old.Token())
				}
				return nil
			})
		}()

		_, err := locks.TryAcquire(b.ctx, "account")
		if !errors.Is(err, etcdlock.ErrUnavailable) || errors.Is(err, etcdlock.ErrHeld) {
			b.Errorf("TryAcquire without etcd: got %v, want ErrUnavailable alone", err)
		}
		b.awaitLoss(old)
		if told := time.Since(began); told >= defaultTTL {
			b.Errorf("the holder was told after %v", told)
		}

		// The record comes back with a whole TTL, and nobody may renew it.
		b.restartAll()
		began = time.Now()
		b.release(b.acquire(locks, "other"))
		b.must(<-waited)
		b.report("Whole cluster away past the TTL: a lost lock is free again after", "%s", seconds(time.Since(began)))
		b.wantError("the old lock", old.Err(), etcdlock.ErrLost)
	})
}

func TestRollingUpgradeCostsNoLockAndNoCall(t *testing.T) {
	t.Parallel()
	versions := cluster.Versions()
	for i, to := range versions[1:] {
		t.Run(string(to), func(t *testing.T) {
			t.Parallel()
			b := newBed(t, cluster.Config{Version: versions[i]})
			b.version = to
			upgradeUnderLoad(b)
		})
	}
}

func upgradeUnderLoad(b *bed) {
	held := b.acquireMany(b.locks(), "held", holders)
	var (
		accounts [2]account
		stopped  atomic.Bool
	)
	workers := []*etcdlock.Client{b.locks(), b.locks(), b.locks(), b.locks(), b.locks(), b.locks()}
	finished := make(chan error, 1)
	go func() {
		finished <- together(len(workers), func(i int) error {
			for !stopped.Load() {
				if err := workers[i].Do(b.ctx, fmt.Sprint("account/", i%2), accounts[i%2].deposit); err != nil {
					return err
				}
			}
			return nil
		})
	}()
	deposits := func() int64 { return accounts[0].deposits.Load() + accounts[1].deposits.Load() }
	work := func() {
		goal := deposits() + 100
		b.eventually("work goes on", func() bool { return deposits() >= goal || len(finished) > 0 })
	}

	// Starting with the leader makes the most elections.
	for i, leader := 0, b.leader(); i < 3; i++ {
		work()
		b.must(b.cluster.Stop((leader + i) % 3))
		b.must(b.cluster.RestartAs(b.ctx, (leader+i)%3, b.version))
		b.must(b.cluster.WaitReady(b.ctx))
	}
	label := fmt.Sprintf(`cluster_version="%s"`, b.version[1:4])
	b.eventually("the cluster has the new version", func() bool {
		current, err := b.cluster.Metric(b.ctx, 0, "etcd_cluster_version", label)
		return err == nil && current == 1
	})
	b.keep(pastTheLease, held...)
	stopped.Store(true)
	b.must(<-finished)
	b.release(held...)
	for i := range accounts {
		if a := &accounts[i]; a.balance.Load() != a.deposits.Load() {
			b.Errorf("account %d has %d of %d deposits", i, a.balance.Load(), a.deposits.Load())
		}
	}
	b.report("Rolling upgrade to this version: calls of Do, with no error or lost update", "%d", deposits())
}

// An account has no fence, so it loses deposits unless the lock alone excludes.
type account struct{ balance, deposits, token atomic.Int64 }

func (a *account) deposit(_ context.Context, token etcdlock.Token) error {
	if last := a.token.Swap(int64(token)); last >= int64(token) {
		return fmt.Errorf("token %d follows %d", token, last)
	}
	balance := a.balance.Load()
	time.Sleep(20 * time.Millisecond)
	a.balance.Store(balance + 1)
	a.deposits.Add(1)
	return nil
}
