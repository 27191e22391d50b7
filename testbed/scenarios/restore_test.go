package scenarios

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

// restored is what is left of the time between a backup and its restore.
type restored struct {
	locks    *etcdlock.Client
	fence    *etcdlock.Fence // has seen the latest token
	revived  etcdlock.Grant  // held at the backup, and released after it
	vanished *etcdlock.Lock  // granted after the backup, and never released
}

func backUpWorkAndRestore(b *bed, flags ...string) restored {
	link, err := b.cluster.Link()
	b.must(err)
	r := restored{locks: b.locksOn(b.reconnectingTo(link.ClientConfig()), etcdlock.Config{}), fence: new(etcdlock.Fence)}
	revived := b.acquire(r.locks, "revived")
	r.revived = revived.Grant()
	b.must(b.cluster.WaitReady(b.ctx)) // a linearizable read on each member: any of them may serve the backup
	snapshot, err := b.cluster.Snapshot(b.ctx)
	b.must(err)
	b.release(revived)
	for range 50 {
		b.release(b.acquire(r.locks, "account"))
	}
	r.vanished = b.acquire(r.locks, "account")
	b.must(r.fence.Do(r.vanished.Token(), nothing))
	time.Sleep(200 * time.Millisecond) // its watch begins

	link.Cut() // or the Client may sweep the revived record before it has been seen
	defer link.Heal()
	b.must(b.cluster.Restore(b.ctx, snapshot, flags...))
	record, err := b.locks().Inspect(b.ctx, "revived")
	if err != nil || record.Grant != r.revived {
		b.Fatalf("the restore has %v, %v; want %v back", record, err, r.revived)
	}
	return r
}

func nothing() error { return nil }

func TestRestoreWithoutBumpIsReportedAndFenced(t *testing.T) {
	on(t, currentServers, cluster.Config{}, func(b *bed) {
		r := backUpWorkAndRestore(b)
		b.awaitLoss(r.vanished)

		_, err := r.locks.Acquire(b.ctx, "account")
		b.wantError("acquiring on the old Client", err, etcdlock.ErrRewound)
		if !strings.Contains(err.Error(), "--bump-revision") {
			b.Errorf("%q does not name the remedy", err)
		}

		// A new Client cannot know. It finds the lock given back, and only the resource stops it.
		lock := b.acquire(b.locks(), "account")
		b.wantError("the rewound token at the resource", r.fence.Do(lock.Token(), nothing), etcdlock.ErrStale)
		b.report("Restore without a bump: tokens before and after", "%d, %d", r.vanished.Token(), lock.Token())

		// The manual's remedy: back up the rewound cluster, and restore that with a bump.
		b.release(lock)
		snapshot, err := b.cluster.Snapshot(b.ctx)
		b.must(err)
		b.must(b.cluster.Restore(b.ctx, snapshot, bump...))
		b.must(r.fence.Do(b.acquire(r.locks, "account").Token(), nothing))
	})
}

var bump = []string{"--bump-revision=1000000000", "--mark-compacted"}

func TestRestoreWithBumpKeepsTokensGrowing(t *testing.T) {
	on(t, currentServers, cluster.Config{}, func(b *bed) {
		r := backUpWorkAndRestore(b, bump...)
		began := time.Now()
		// A lock granted after the backup has no record, so a rival need not wait for its holder to be told.
		rival := b.acquire(b.locks(), "account")
		b.must(r.fence.Do(rival.Token(), nothing))
		b.wantError("the old token at the resource", r.fence.Do(r.vanished.Token(), nothing), etcdlock.ErrStale)
		b.awaitLoss(r.vanished)
		b.report("Restore with a bump: tokens before and after", "%d, %d", r.vanished.Token(), rival.Token())

		// Its lease may be one that the old Client still renews, and then only that Client's sweep frees it.
		b.release(b.acquire(b.locks(), "revived"), rival)
		b.report("Restore with a bump: a revived lock is free again after", "%s", seconds(time.Since(began)))
		b.wantError("releasing the vanished lock", r.vanished.Release(b.ctx), etcdlock.ErrLost)
	})
}

// A restore keeps the cluster's ID unless its members or its --initial-cluster-token change.
func TestRunningClientsFollowARestoreWithBump(t *testing.T) {
	on(t, currentServers, cluster.Config{Members: 1}, func(b *bed) {
		pinnedCfg := rarelyRenewed
		pinnedCfg.ClusterID = b.clusterID()
		learning, pinned := b.reconnecting(rarelyRenewed), b.reconnecting(pinnedCfg)
		var last etcdlock.Token
		restoreUnder := func(flags []string, clients ...*etcdlock.Client) {
			kept := make([]*etcdlock.Lock, len(clients))
			for i, locks := range clients {
				kept[i] = b.acquire(locks, heldName(i))
			}
			snapshot, err := b.cluster.Snapshot(b.ctx)
			b.must(err)
			for _, locks := range clients {
				last = b.acquire(locks, fmt.Sprint("vanishes/", last)).Token()
			}
			b.must(b.cluster.Restore(b.ctx, snapshot, flags...))
			for i, locks := range clients {
				next := b.acquire(locks, "account")
				if next.Token() <= last {
					b.Errorf("token %d follows %d", next.Token(), last)
				}
				b.release(next)
				b.deleteRecord(b.connectTo(0), kept[i]) // It is still held, and its watch is back.
			}
		}
		restoreUnder(bump, learning, pinned)
		restoreUnder(append(bump, "--initial-cluster-token=another"), learning)
		if b.clusterID() == pinnedCfg.ClusterID {
			b.Fatal("the cluster kept its ID")
		}
		_, err := pinned.Acquire(b.ctx, "account")
		b.wantError("acquiring with the old ClusterID", err, etcdlock.ErrWrongCluster)
	})
}

func TestEmptyEtcdGivesErrRewound(t *testing.T) {
	on(t, currentServers, cluster.Config{}, func(b *bed) {
		b.writeHistory(100, 1)
		learning, pinned := b.reconnecting(etcdlock.Config{}), b.reconnecting(etcdlock.Config{ClusterID: b.clusterID()})
		held := []*etcdlock.Lock{b.acquire(learning, "a"), b.acquire(pinned, "b")}
		refused := func(what string, locks *etcdlock.Client, want error) {
			ctx, cancel := context.WithTimeout(b.ctx, patience)
			defer cancel()
			_, err := locks.Acquire(ctx, "account")
			b.wantError(what, err, want)
			b.must(ctx.Err())
		}

		b.must(together(3, b.cluster.Wipe))
		b.restartAll()
		refused("the old cluster ID", learning, etcdlock.ErrRewound)
		refused("the old cluster ID, with ClusterID", pinned, etcdlock.ErrRewound)
		for _, lock := range held {
			b.awaitLoss(lock)
		}

		b.must(together(3, func(i int) error { return b.cluster.Stray(b.ctx, i) }))
		refused("new cluster IDs", learning, etcdlock.ErrRewound)
		refused("new cluster IDs, with ClusterID", pinned, etcdlock.ErrWrongCluster)
	})
}
