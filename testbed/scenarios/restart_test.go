package scenarios

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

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
	on(t, currentServers, cluster.Config{}, func(b *bed) {
		killUnderHolders(b, "Three members killed for 3 s", holdInEveryPhase(b, holders), 3*time.Second)
	})
}

// It runs alone, since the last locks have under a second to spare.
func TestOnlyMemberKilledForFiveSecondsCostsNoLock(t *testing.T) {
	inTurnOn(t, currentServers, cluster.Config{Members: 1}, func(b *bed) {
		killUnderHolders(b, "The only member killed for 5 s", holdInEveryPhase(b, 60), 5*time.Second)
	})
}

// holdInEveryPhase gives each of n Clients a lock, spread over one period of renewal, and waits until all have renewed.
func holdInEveryPhase(b *bed, n int) []*etcdlock.Lock {
	clients, held := make([]*etcdlock.Client, n), make([]*etcdlock.Lock, n)
	for i := range clients {
		clients[i] = b.locks()
	}
	b.must(together(n, func(i int) (err error) {
		time.Sleep(renewalPeriod * time.Duration(i) / time.Duration(n))
		held[i], err = clients[i].Acquire(b.ctx, heldName(i))
		return err
	}))
	b.keep(renewalPeriod, held...)
	return held
}

// killUnderHolders requires every lock to last, unless etcd itself was not back before the lock's deadline. A lock
// whose renewal is just due has 6 s left, and etcd takes a random time to elect a leader: up to 1 s if it is alone.
func killUnderHolders(b *bed, fault string, held []*etcdlock.Lock, down time.Duration) {
	const (
		leastLeft = 5700 * time.Millisecond // allows for a renewal that is under way
		findEtcd  = 300 * time.Millisecond
	)
	killed := time.Now()
	b.killAll()
	deadlines := make([]time.Time, len(held))
	for i, lock := range held {
		deadlines[i] = lock.ValidUntil()
	}
	if left := slices.MinFunc(deadlines, time.Time.Compare).Sub(killed); left < leastLeft {
		b.Errorf("a lock had only %v left when etcd was killed", left)
	}
	time.Sleep(down - time.Since(killed))
	b.restartAll()
	back := time.Now()
	time.Sleep(pastTheLease)

	witness, lost, judged := b.connectTo(0), 0, 0
	for i, lock := range held {
		gone := countLost(b, witness, []hold{holdOf(lock)})
		lost += gone
		if spare := deadlines[i].Sub(back); spare > findEtcd {
			judged++
			if gone > 0 {
				b.Errorf("a lock was lost that had %v left when etcd was back: %v", spare, lock.Err())
			}
		}
	}
	b.report(fmt.Sprintf("%s: locks lost of %d", fault, len(held)), "%d, away for %s", lost, seconds(back.Sub(killed)))
	if judged == 0 {
		b.Error("etcd was back too late for every lock, so the scenario shows nothing")
	}
}

// On SIGTERM etcd refuses new calls, and waits up to 7 s for its open streams. That is more than a lock may have left.
func TestOnlyMemberStoppedAndStartedCostsNoLock(t *testing.T) {
	on(t, everyServer, cluster.Config{Members: 1}, func(b *bed) {
		held := holdInEveryPhase(b, holders)
		waiter, waited := b.locks(), make(chan error, 1)
		b.eventually("the holders watch", func() bool { return b.watchers() >= holders })
		before := b.watchers()
		go func() {
			waited <- waiter.Do(b.ctx, heldName(0), func(context.Context, etcdlock.Token) error { return nil })
		}()
		b.eventually("the waiter watches", func() bool { return b.watchers() > before })

		began := time.Now()
		b.must(b.cluster.Stop(0))
		stopping := time.Since(began)
		b.restartAll()
		b.report("The only member gets SIGTERM: it exits after", "%s", seconds(stopping))
		if stopping > 3*time.Second {
			b.Errorf("etcd took %v to exit, so a stream held it up", stopping)
		}
		b.keep(pastTheLease, held...)
		b.wantRecords(b.connectTo(0), held...)
		b.release(held...)
		b.must(<-waited)
	})
}

// By default gRPC dials again after about 16, 26 and 43 s, which would waste much of what a long TTL is for.
func TestLongTTLOutlastsALongRestart(t *testing.T) {
	const ttl, down = time.Minute, 31 * time.Second // A lock whose renewal is just due has 36 s left.
	if testing.Short() {
		t.Skip("takes over a minute")
	}
	on(t, newestServer, cluster.Config{Members: 1}, func(b *bed) {
		held := make([]*etcdlock.Lock, holders)
		for i := range held {
			held[i] = b.acquire(b.locksOn(b.connect(b.config()), etcdlock.Config{TTL: ttl}), heldName(i))
			time.Sleep(ttl * 3 / 10 / holders)
		}
		b.killAll()
		began := time.Now()
		time.Sleep(down)
		b.restartAll()
		b.keep(ttl*9/10-time.Since(began), held...)
		b.release(held...)
	})
}

func TestHolderIsToldPromptlyOnceTheQuorumIsBack(t *testing.T) {
	const promised = 250 * time.Millisecond
	t.Parallel()
	inTurnOn(t, newestServer, cluster.Config{}, func(b *bed) {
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
	on(t, currentServers, cluster.Config{}, func(b *bed) {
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

// upgradedFrom gives, for the version that a rolling upgrade ends on, the one that it starts from.
var upgradedFrom = map[cluster.Version]cluster.Version{
	cluster.Old35: cluster.Old34, cluster.V36: cluster.V35, cluster.V37: cluster.V36,
}

func TestRollingUpgradeCostsNoLockAndNoCall(t *testing.T) {
	t.Parallel()
	for _, to := range everyServer.versions() {
		if from, ok := upgradedFrom[to]; ok {
			t.Run(string(to), func(t *testing.T) {
				t.Parallel()
				b := newBed(t, from, cluster.Config{})
				b.version = to
				upgradeUnderLoad(b)
			})
		}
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
