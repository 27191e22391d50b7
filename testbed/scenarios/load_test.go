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

// A follower forwards each keepalive to the leader, and needs the leader for each of the sweep's reads.
// It runs alone, since on a busy machine the relays add several times the delay that is asked for.
func TestDistantFollowersCostNoLock(t *testing.T) {
	inTurnOn(t, newestServer, cluster.Config{Partitionable: true}, func(b *bed) {
		leader, cfg := b.leader(), b.config()
		cfg.Endpoints = slices.Delete(cfg.Endpoints, leader, leader+1)
		held := b.acquireMany(b.locksOn(b.connect(cfg), etcdlock.Config{}), "held", 1000)
		for _, delay := range []time.Duration{50 * time.Millisecond, 20 * time.Millisecond} { // The harder step comes first.
			b.must(b.cluster.DelayPeers(delay))
			least := defaultTTL
			for began := time.Now(); time.Since(began) < pastTheLease; {
				b.keep(100*time.Millisecond, held[0])
				for _, lock := range held {
					least = min(least, time.Until(lock.ValidUntil()))
				}
			}
			b.keep(0, held...)
			b.report(fmt.Sprintf("1,000 locks through followers %s from the leader: least time left", millis(delay)), "%s", seconds(least))
		}
		if b.leader() != leader {
			b.Error("the leader changed, so the Client may have reached it")
		}
		b.release(held...)
	})
}

func TestCloseAfterABurstThatWasCutShortLeavesNoRecord(t *testing.T) {
	inTurnOn(t, newestServer, cluster.Config{Members: 1, Slowable: true}, func(b *bed) {
		b.must(b.cluster.SlowDisk(5 * time.Millisecond))
		cutBurstShort(b, "Do", func(ctx context.Context, locks *etcdlock.Client, name string, work func()) error {
			return locks.Do(ctx, name, func(context.Context, etcdlock.Token) error { work(); return nil })
		})
		cutBurstShort(b, "Acquire", func(ctx context.Context, locks *etcdlock.Client, name string, work func()) error {
			lock, err := locks.Acquire(ctx, name)
			if err != nil {
				return err
			}
			work()
			return lock.Release(ctx)
		})
	})
}

// cutBurstShort ends the callers' one context at a count of grants, which is in mid-burst on a machine of any speed. The
// TTL is too long for a record to go with its lease.
func cutBurstShort(b *bed, verb string, call func(ctx context.Context, locks *etcdlock.Client, name string, work func()) error) {
	const callers, cutAt = 20000, 1000
	etcd := b.connect(b.config())
	locks := b.locksOn(etcd, rarelyRenewed)
	ctx, cut := context.WithCancel(b.ctx)
	defer cut()
	var granted atomic.Int64
	b.must(together(callers, func(i int) error {
		err := call(ctx, locks, fmt.Sprint(verb, "/", i), func() {
			if granted.Add(1) == cutAt {
				cut()
			}
		})
		if errors.Is(err, context.Canceled) {
			return nil
		}
		return err
	}))
	began := time.Now()
	b.must(locks.Close())
	b.report("20,000 callers of `"+verb+"` cut short on a slow disk: `Close` takes", "%s", millis(time.Since(began)))
	etcd.Close()

	if granted.Load() == callers {
		b.Error("no call was cut short")
	}
	b.writeHistory(1, 1) // Whatever etcd had accepted has been applied.
	if left := list(b, b.locks()); len(left) > 0 {
		b.Errorf("%d records are left, such as %v", len(left), left[0])
	}
}
