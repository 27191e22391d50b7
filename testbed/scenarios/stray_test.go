package scenarios

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

func (b *bed) clusterID() uint64 {
	b.Helper()
	resp, err := b.connectTo(0).Get(b.ctx, "any")
	b.must(err)
	return resp.Header.ClusterId
}

func TestWipedMemberAmongTheEndpointsCostsNoLock(t *testing.T) {
	t.Parallel()
	onNewestVersion(t, cluster.Config{}, func(b *bed) {
		b.writeHistory(500, 1) // Without ClusterID, only its lower revision gives the stray cluster away.
		id := b.clusterID()
		var (
			running []*etcdlock.Client
			held    []*etcdlock.Lock
		)
		for i, cfg := range []etcdlock.Config{{}, {ShareLeases: true}, {ClusterID: id}, {ClusterID: id, ShareLeases: true}} {
			running = append(running, b.reconnecting(cfg))
			held = append(held, b.acquireMany(running[i], heldName(i), 5)...)
		}
		leader := b.leader()
		witness, taken := b.connectTo(leader), held[0].Grant()
		b.must(b.cluster.Stray(b.ctx, (leader+1)%3))
		began := time.Now()
		wantRefused := func(who string, locks *etcdlock.Client) {
			_, err := locks.TryAcquire(b.ctx, taken.Name)
			if refusal, ok := errors.AsType[*etcdlock.HeldError](err); !ok || refusal.Token != taken.Token {
				b.Fatalf("%s asked for a held lock: got %v, want a refusal that names %v", who, err, taken)
			}
		}

		for range holders {
			wantRefused("a new Client with ClusterID", b.locksOn(b.dial(b.config()), etcdlock.Config{ClusterID: id}))
		}
		for time.Since(began) < pastTheLease {
			for i, locks := range running {
				wantRefused(fmt.Sprint("running Client ", i), locks)
				lock, err := locks.TryAcquire(b.ctx, "free")
				b.must(err)
				if countLost(b, witness, []hold{{owned: lock.Cmp()}}) > 0 {
					b.Fatalf("running Client %d was granted %v by the stray cluster", i, lock.Grant())
				}
				b.release(lock)
			}
			b.keep(200*time.Millisecond, held...)
		}

		// A new Client without ClusterID believes the first cluster to answer.
		granted := 0
		for range holders {
			if lock, err := b.locksOn(b.dial(b.config()), etcdlock.Config{}).TryAcquire(b.ctx, taken.Name); err == nil {
				granted++
				_ = lock.Release(b.ctx) // By now it may have heard from the real cluster.
			}
		}
		b.report("Wiped member among the endpoints: of 20 new Clients without `ClusterID`, granted a held lock", "%d", granted)
		b.release(held...)
	})
}
