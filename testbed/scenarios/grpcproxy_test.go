package scenarios

import (
	"errors"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

// throughProxy starts a grpc-proxy in front of the endpoints, and returns the settings of a client of it.
func (b *bed) throughProxy(endpoints []string, flags ...string) clientv3.Config {
	b.Helper()
	url, err := b.cluster.StartGRPCProxy(b.ctx, endpoints, flags...)
	b.must(err)
	cfg := b.config()
	cfg.Endpoints = []string{url}
	return cfg
}

func TestGRPCProxyWorksWhileHealthy(t *testing.T) {
	on(t, everyServer, cluster.Config{Members: 1}, func(b *bed) {
		cfg := b.throughProxy(b.cluster.Endpoints())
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

// The proxy's keepalives carry no token, which the current releases require. It then answers with the time that is left.
func TestPasswordBehindGRPCProxyWorksOrIsRefusedWithTheCause(t *testing.T) {
	on(t, everyServer, withLogins(cluster.Config{Members: 1}), func(b *bed) {
		const row = "Password behind grpc-proxy"
		b.enablePassword()
		cfg, witness := b.throughProxy(b.cluster.Endpoints()), b.connect(b.config())
		before := b.revision(witness)
		lock, err := b.locksOn(b.connect(cfg), etcdlock.Config{}).TryAcquire(b.ctx, "account")
		if err == nil {
			b.report(row, "works")
			b.keep(2*pastTheLease, lock)
			b.wantRecords(witness, lock)
			b.release(lock)
		} else {
			b.report(row, "refused")
			if errors.Is(err, etcdlock.ErrUnavailable) || !strings.Contains(err.Error(), "proxy") {
				b.Errorf("got %v, want a refusal that names the proxy, and no outage", err)
			}
			if after := b.revision(witness); after != before {
				b.Errorf("the refused call wrote revisions %d to %d", before+1, after)
			}
		}
		if fit, findings := b.check(cfg); fit != (err == nil) || !fit && !strings.Contains(findings, "proxy") {
			b.Errorf("TryAcquire returned %v, and check says:\n%s", err, findings)
		}
	})
}

func (b *bed) revision(etcd *clientv3.Client) int64 {
	b.Helper()
	resp, err := etcd.Get(b.ctx, recordKey("any"))
	b.must(err)
	return resp.Header.Revision
}

// The proxy repeats a keepalive every half second until it has an answer, and gives a holder the next answer that comes.
// Once the delay is half a renewal period, that can be the answer to a repeat from the renewal before. Here the renewal's
// read is slow too, so a second attempt sends a fresh keepalive before the renewal counts. That does not happen if only
// the keepalives are slow, which is a limit that the manual states.
func TestCutOffHolderBehindASlowGRPCProxyIsToldFirst(t *testing.T) {
	t.Parallel()
	for _, delay := range []time.Duration{1600 * time.Millisecond, 2 * time.Second} {
		t.Run(delay.String(), func(t *testing.T) {
			on(t, currentServers, cluster.Config{Members: 1}, func(b *bed) {
				link, err := b.cluster.Link()
				b.must(err)
				fault := "Holder cut off behind grpc-proxy, replies " + seconds(delay) + " late"
				cutOff(b, ours, fault, b.throughProxy(link.Endpoints()), link, delay)
			})
		})
	}
}

// The proxy goes on renewing a lease for a whole TTL after the last keepalive, as long as that stream is open.
func TestGRPCProxyDoesNotProlongAGrant(t *testing.T) {
	on(t, currentServers, cluster.Config{Members: 1}, func(b *bed) {
		locks, rival := b.locksOn(b.connect(b.throughProxy(b.cluster.Endpoints())), etcdlock.Config{}), b.locks()
		lock := b.acquire(locks, "detached")
		_, err := lock.Detach()
		b.must(err)
		_, err = locks.Renew(b.ctx, lock.Grant())
		b.must(err)
		renewed := time.Now()
		b.acquire(rival, "detached")
		life := time.Since(renewed)
		b.report("grpc-proxy: life of a 10 s grant after its last renewal", "%s", seconds(life))
		if life > pastTheLease {
			b.Errorf("the grant lasted for %v", life)
		}
	})
}
