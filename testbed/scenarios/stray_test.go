package scenarios

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

func (b *bed) clusterID() uint64 {
	b.Helper()
	resp, err := b.connectTo(0).Get(b.ctx, "any")
	b.must(err)
	return resp.Header.ClusterId
}

// wantOneSide fails unless a Client is refused the lock that is taken, and is granted a free one where the witness is.
func (b *bed) wantOneSide(who string, locks *etcdlock.Client, taken etcdlock.Grant, witness *clientv3.Client) {
	b.Helper()
	b.wantRefusal(who, locks, taken)
	lock, err := locks.TryAcquire(b.ctx, "free")
	if err != nil {
		b.Fatalf("%s asked for a free lock: %v", who, err)
	}
	b.wantRecords(witness, lock)
	b.release(lock)
}

// wantWrongCluster fails unless err is ErrWrongCluster, and names an endpoint for the operator to look at.
func (b *bed) wantWrongCluster(what string, err error, cfg clientv3.Config) {
	b.Helper()
	b.wantError(what, err, etcdlock.ErrWrongCluster)
	named := func(url string) bool { return strings.Contains(err.Error(), strings.TrimPrefix(url, "http://")) }
	if !slices.ContainsFunc(cfg.Endpoints, named) {
		b.Errorf("%s: %q names no endpoint", what, err)
	}
}

func TestWipedMemberAmongTheEndpointsMisleadsNoClient(t *testing.T) {
	on(t, everyServer, cluster.Config{}, func(b *bed) { meetStrayCluster(b, 0) })
}

// Its higher revisions must not pass for those of a restore.
func TestBusierClusterAmongTheEndpointsMisleadsNoClient(t *testing.T) {
	on(t, newestServer, cluster.Config{}, func(b *bed) { meetStrayCluster(b, 2000) })
}

// meetStrayCluster brings a wiped follower back as a cluster of its own, and writes there, under running Clients.
func meetStrayCluster(b *bed, writes int) {
	b.writeHistory(100, 1)
	configs := []etcdlock.Config{{}, {ClusterID: b.clusterID()}}
	var (
		running []*etcdlock.Client
		held    []*etcdlock.Lock
	)
	for _, cfg := range configs {
		running = append(running, b.locksOn(b.connect(b.config()), cfg), b.reconnecting(cfg))
	}
	for i, locks := range running {
		held = append(held, b.acquireMany(locks, heldName(i), 5)...)
	}
	leader := b.leader()
	stray, witness, taken := (leader+1)%3, b.connectTo(leader), held[0].Grant()
	b.must(b.cluster.Stray(b.ctx, stray))
	other := b.connectTo(stray)
	for range writes {
		_, err := other.Put(b.ctx, "busy", "")
		b.must(err)
	}

	for range holders {
		for _, cfg := range configs {
			b.wantOneSide(fmt.Sprintf("a new Client with ClusterID %x", cfg.ClusterID), b.locksOn(b.connect(b.config()), cfg), taken, witness)
		}
	}
	for began := time.Now(); time.Since(began) < pastTheLease; {
		for i, locks := range running {
			b.wantOneSide(fmt.Sprint("running Client ", i), locks, taken, witness)
		}
		b.keep(200*time.Millisecond, held...)
	}
	if busier := b.revision(other) > b.revision(witness); busier != (writes > 0) {
		b.Errorf("the stray cluster is at revision %d, and the real one at %d", b.revision(other), b.revision(witness))
	}
	b.wantWrongCluster("Verify", running[0].Verify(b.ctx), b.config())
	b.wantRecords(witness, held...)
	b.release(held...)
}

// The list mixes staging with production. Each cluster has as many members as there are endpoints.
func TestRunningClientStaysWhenAnEndpointLeadsToAnotherLargeCluster(t *testing.T) {
	on(t, newestServer, cluster.Config{}, func(b *bed) {
		staging := newBed(b.T, b.version, b.cfg)
		staging.writeHistory(2000, 1)
		link, err := staging.cluster.Link()
		b.must(err)
		link.Cut()
		cfg, witness := b.config(), b.cluster.Client()
		cfg.Endpoints[2] = link.Endpoints()[0]
		locks := b.locksOn(b.dial(cfg), etcdlock.Config{})
		held, taken := b.acquire(locks, "held"), b.acquire(b.locks(), "taken").Grant()

		link.Heal()
		requests := func() int { return staging.count("grpc_server_started_total", `grpc_service="etcdserverpb.KV"`, 0) }
		before := requests()
		for began := time.Now(); time.Since(began) < pastTheLease; b.keep(200*time.Millisecond, held) {
			b.wantOneSide("the Client", locks, taken, witness)
		}
		if requests() == before || staging.revision(staging.cluster.Client()) <= b.revision(witness) {
			b.Error("the Client met no busier cluster, so the scenario shows nothing")
		}
		b.release(held)
	})
}

// The ID is a hash of the peer URLs. Partitionable clusters all have the same ones, as servers do that keep the default.
func TestTwoLoneServersWithOneIDGrantNothing(t *testing.T) {
	on(t, everyServer, cluster.Config{Members: 1, Partitionable: true}, func(b *bed) {
		twin := newBed(b.T, b.version, b.cfg)
		if twin.clusterID() != b.clusterID() {
			b.Fatal("the servers have different IDs")
		}
		held, cfg := b.acquire(b.locks(), "taken"), b.config()
		cfg.Endpoints = append(cfg.Endpoints, twin.cluster.Endpoints()...)

		b.must(together(holders, func(i int) error {
			return withNewClient(cfg, func(locks *etcdlock.Client) error {
				// A Client that asks the holder's server is refused there, and has no grant to vote on.
				if _, err := locks.TryAcquire(b.ctx, "taken"); !errors.Is(err, etcdlock.ErrWrongCluster) && !errors.Is(err, etcdlock.ErrHeld) {
					return errors.Join(errors.New("the held lock: want ErrWrongCluster or ErrHeld"), err)
				}
				ctx, cancel := context.WithTimeout(b.ctx, patience)
				defer cancel()
				if _, err := locks.Acquire(ctx, fmt.Sprint("free/", i)); !errors.Is(err, etcdlock.ErrWrongCluster) || ctx.Err() != nil {
					return errors.Join(errors.New("a free lock: want ErrWrongCluster, without waiting"), err)
				}
				return nil
			})
		}))
		_, err := b.locksOn(b.connect(cfg), etcdlock.Config{}).TryAcquire(b.ctx, "free")
		b.wantWrongCluster("TryAcquire", err, cfg)
		if written := twin.revision(twin.cluster.Client()) - 1; written > 0 {
			b.Errorf("the other server took %d writes", written)
		}
		if fit, findings := b.check(cfg); fit {
			b.Errorf("check passes:\n%s", findings)
		}
		b.release(held)
	})
}

func withNewClient(cfg clientv3.Config, use func(*etcdlock.Client) error) error {
	etcd, err := clientv3.New(cfg)
	if err != nil {
		return err
	}
	defer etcd.Close()
	locks, err := etcdlock.New(etcd, etcdlock.Config{})
	if err != nil {
		return err
	}
	return errors.Join(use(locks), locks.Close())
}

func TestVerifyAndCheckFindAMemberThatWasForcedIntoANewCluster(t *testing.T) {
	on(t, everyServer, cluster.Config{}, func(b *bed) {
		running := b.locks()
		b.must(running.Verify(b.ctx))
		if fit, findings := b.check(b.config()); !fit {
			b.Fatalf("check fails before the fault:\n%s", findings)
		}

		b.must(b.cluster.ForceNewCluster(b.ctx, (b.leader()+1)%3))
		for range 6 { // The lease is made on each side in turn.
			b.wantWrongCluster("Verify on a running Client", running.Verify(b.ctx), b.config())
			b.wantWrongCluster("Verify on a new Client", b.locks().Verify(b.ctx), b.config())
		}
		if fit, findings := b.check(b.config()); fit {
			b.Errorf("check passes:\n%s", findings)
		}
	})
}
