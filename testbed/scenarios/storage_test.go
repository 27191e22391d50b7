package scenarios

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

func TestFullQuotaStopsGrantsAlone(t *testing.T) {
	on(t, everyServer, cluster.Config{Members: 1, Flags: []string{"--quota-backend-bytes=2097152"}}, func(b *bed) {
		operator, locks := b.cluster.Client(), b.locks()
		held := b.acquireMany(locks, "held", 200)
		detached, err := locks.Acquire(b.ctx, "detached", etcdlock.WithTTL(time.Minute))
		b.must(err)
		_, err = detached.Detach()
		b.must(err)
		for err == nil {
			_, err = operator.Put(b.ctx, "ballast", strings.Repeat("x", 256<<10))
		}
		b.wantError("filling etcd", err, rpctypes.ErrNoSpace)
		b.eventually("the alarm is raised", func() bool { // until then, a small write may still fit
			raised, err := operator.AlarmList(b.ctx)
			b.must(err)
			return len(raised.Alarms) > 0
		})

		b.wantBatchesRefused(locks, rpctypes.ErrNoSpace)
		b.wantBatchesRefused(b.locks(), rpctypes.ErrNoSpace)
		_, err = held[0].Detach() // It is a new grant.
		b.wantError("Detach", err, rpctypes.ErrNoSpace)
		b.keep(pastTheLease, held...)
		_, err = locks.Renew(b.ctx, detached.Grant())
		b.must(errors.Join(err, locks.Release(b.ctx, detached.Grant())))
		b.release(held[1:]...)
		if left := list(b, locks); len(left) != 1 {
			b.Errorf("%d records are left, want 1", len(left))
		}

		// The manual's remedy.
		b.compact(operator)
		_, err = operator.Defragment(b.ctx, b.cluster.Endpoints()[0])
		b.must(err)
		_, err = operator.AlarmDisarm(b.ctx, &clientv3.AlarmMember{})
		b.must(err)
		b.release(b.acquire(locks, "new"), held[0])
	})
}

func (b *bed) compact(operator *clientv3.Client) {
	b.Helper()
	now, err := operator.Get(b.ctx, "any")
	b.must(err)
	_, err = operator.Compact(b.ctx, now.Header.Revision, clientv3.WithCompactPhysical())
	b.must(err)
}

func TestCompactionFreesTheHistoryAndCostsNoLock(t *testing.T) {
	on(t, currentServers, cluster.Config{Members: 1}, func(b *bed) {
		const callers, rounds = 100, 100
		operator := b.cluster.Client()
		inUse := func() int64 {
			_, err := operator.HashKV(b.ctx, b.cluster.Endpoints()[0], 0) // makes etcd commit its pending writes
			b.must(err)
			status, err := operator.Status(b.ctx, b.cluster.Endpoints()[0])
			b.must(err)
			return status.DbSizeInUse
		}
		held := b.acquire(b.locksOn(operator, rarelyRenewed), "held")
		locks := b.locksOn(operator, etcdlock.Config{Holder: "billing-7d9c6b5f4-x2k8q:1"})
		empty := inUse()
		b.must(together(callers, func(i int) error {
			for n := range rounds {
				lock, err := locks.Acquire(b.ctx, fmt.Sprintf("account/%08d", i*rounds+n))
				if err != nil {
					return err
				}
				if err := lock.Release(b.ctx); err != nil {
					return err
				}
			}
			return nil
		}))
		history := inUse() - empty
		b.report("History for one acquire and release", "%d bytes", history/(callers*rounds))

		b.compact(operator)
		b.eventually("compaction frees the history", func() bool {
			_, err := operator.Put(b.ctx, "any", "") // freed pages count as in use until later writes
			b.must(err)
			return inUse()-empty < history/10
		})
		b.deleteRecord(operator, held)
	})
}

func TestOperatorCanFreeAStuckLock(t *testing.T) {
	on(t, currentServers, cluster.Config{}, func(b *bed) {
		operator, locks := b.locks(), b.locksOn(b.connect(b.config()), rarelyRenewed)
		var slowest time.Duration
		for _, stuck := range b.acquireMany(locks, "stuck", holders) {
			record, err := operator.Inspect(b.ctx, stuck.Grant().Name)
			b.must(err)
			b.must(operator.Release(b.ctx, record.Grant))
			slowest = max(slowest, b.awaitLoss(stuck))

			next := b.acquire(operator, stuck.Grant().Name)
			b.wantError("the stuck holder's release", stuck.Release(b.ctx), etcdlock.ErrLost)
			b.release(next)
		}
		b.report("Lock freed by an operator: slowest notice of 20", "%s", millis(slowest))
	})
}
