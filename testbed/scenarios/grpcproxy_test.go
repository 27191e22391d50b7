package scenarios

import (
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

func (b *bed) throughProxy() clientv3.Config {
	b.Helper()
	url, err := b.cluster.StartGRPCProxy(b.ctx, b.cluster.Endpoints())
	b.must(err)
	cfg := b.config()
	cfg.Endpoints = []string{url}
	return cfg
}

func TestGRPCProxyWorksWhileHealthy(t *testing.T) {
	onEachVersion(t, cluster.Config{Members: 1}, func(b *bed) {
		cfg := b.throughProxy()
		useWholeAPI(b, cfg)

		// The proxy caches reads, and does not see this release.
		locks, direct := b.locksOn(b.connect(cfg), etcdlock.Config{}), b.acquire(b.locks(), "direct")
		_, err := locks.Inspect(b.ctx, "direct")
		b.must(err)
		b.release(direct)
		_, err = locks.Inspect(b.ctx, "direct")
		b.wantError("Inspect after a release past the proxy", err, etcdlock.ErrNotHeld)
		if left := list(b, locks); len(left) > 0 {
			b.Errorf("List still has %v", left)
		}

		// It answers keepalives in any order, and a renewal counts only if it passes on etcd's raft term.
		held := b.acquireMany(locks, "held", 50)
		b.keep(pastTheLease, held...)
		b.release(held...)
	})
}

// This shows the limit that the manual states, with bare keepalives. If it fails, a proxy has become better.
func TestGRPCProxyRenewsOnItsOwnBeat(t *testing.T) {
	onEachVersion(t, cluster.Config{Members: 1}, func(b *bed) {
		etcd := b.connect(b.throughProxy())
		lease, err := etcd.Grant(b.ctx, int64(defaultTTL/time.Second))
		b.must(err)
		stream, err := pb.NewLeaseClient(etcd.ActiveConnection()).LeaseKeepAlive(b.ctx)
		b.must(err)
		keepAlive := func() time.Duration {
			sent := time.Now()
			b.must(stream.Send(&pb.LeaseKeepAliveRequest{ID: int64(lease.ID)}))
			_, err := stream.Recv()
			b.must(err)
			return time.Since(sent)
		}
		keepAlive()
		wait := keepAlive()

		answered := time.Now()
		b.eventually("the lease ends", func() bool {
			left, err := b.cluster.Client().TimeToLive(b.ctx, lease.ID)
			b.must(err)
			return left.TTL < 0
		})
		life := time.Since(answered)
		b.report("grpc-proxy: wait for the answer to a second keepalive", "%s", seconds(wait))
		b.report("grpc-proxy: life of a 10 s lease after its last keepalive", "%s", seconds(life))
		if wait < time.Second || life < pastTheLease {
			b.Error("the manual's limit no longer holds")
		}
	})
}
