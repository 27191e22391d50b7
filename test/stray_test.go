package test

// Endpoints that lead to another cluster, or to one that has gone back in time.

import (
	"errors"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/etcdtest"
)

func clusterID(t *testing.T, cluster *etcdtest.Cluster) uint64 {
	t.Helper()
	resp, err := cluster.Client().Get(within(t, soon), "anything")
	noError(t, err)
	return resp.Header.ClusterId
}

func headerOf(reply any) *pb.ResponseHeader {
	return reply.(interface{ GetHeader() *pb.ResponseHeader }).GetHeader()
}

// age takes the revision of the rig's cluster past any that a test's new cluster reaches.
func (r *rig) age() {
	r.t.Helper()
	for revision := int64(0); revision < 100; {
		revision = r.put(r.cfg.Prefix+"-age", "")
	}
}

func TestStrayClusterCausesNoLossRefusalOrGrant(t *testing.T) {
	t.Parallel()
	stray := etcdtest.New(t)
	strayID := clusterID(t, stray)
	var strayAnswers atomic.Int32
	r := newRigOn(t, shared, etcdlock.Config{TTL: longTTL, RenewEvery: 50 * time.Millisecond}, onReply(func(_, reply any) {
		if headerOf(reply).ClusterId == strayID {
			strayAnswers.Add(1)
		}
	}))
	r.age()
	lock, taken := r.lock("held"), r.rival().lock("taken")
	_, err := stray.Client().Put(t.Context(), r.key("free"), "in the stray cluster")
	noError(t, err)
	r.etcd.SetEndpoints(append(r.link.Endpoints(), stray.Endpoints()...)...)
	// A renewal that meets the stray moves to a dialled connection, and comes back only once a call has been answered.
	renewals := len(r.reported(etcdlock.EventRenewed))
	eventually(t, "renewals beside the stray cluster's answers", func() bool {
		_, err := r.Inspect(t.Context(), "held")
		noError(t, err)
		return strayAnswers.Load() >= 3 && len(r.reported(etcdlock.EventRenewed)) >= renewals+10
	})

	for range 3 {
		_, err := r.TryAcquire(t.Context(), "taken")
		equal(t, "the refusal", refusedBy(t, err), taken.Grant())
		free := r.begin(byHand("free"), etcdlock.WithMaxWait(0))
		equal(t, "the grant's being in the right cluster", r.holds("free", free.Token), true)
		noError(t, free.finish())
		r.awaitFree("free")
		record, err := r.Inspect(t.Context(), "held")
		noError(t, err)
		equal(t, "the grant", record.Grant, lock.Grant())
		_, err = r.Renew(t.Context(), lock.Grant())
		noError(t, err)
	}
	equal(t, "the number listed", len(listed(t, r)), 2)
	noError(t, lock.Release(t.Context()))
	equal(t, "the lease after Release", r.leaseOf("held"), 0)
}

func TestWithClusterIDNoNewClientIsGrantedAHeldLockByAStrayCluster(t *testing.T) {
	t.Parallel()
	home := etcdtest.New(t) // The stray cluster has the higher revision, so only the ID can tell.
	r := newRigOn(t, home, etcdlock.Config{TTL: longTTL, ClusterID: clusterID(t, home)}, nil)
	newRig(t, etcdlock.Config{}).age()
	lock := r.lock("x")
	r.etcd.SetEndpoints(append(r.link.Endpoints(), shared.Endpoints()...)...)
	eventually(t, "the stray cluster to answer", func() bool {
		resp, err := r.etcd.Get(t.Context(), "anything")
		return err == nil && resp.Header.ClusterId != r.cfg.ClusterID
	})
	for range 12 {
		_, err := r.sibling().TryAcquire(t.Context(), "x")
		equal(t, "the refusal", refusedBy(t, err), lock.Grant())
	}
	noError(t, lock.Release(t.Context()))
}

func TestEveryCallSaysAtOnceThatTheClusterIsWrong(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{ClusterID: clusterID(t, shared) + 1})
	ctx, g := within(t, soon), etcdlock.Grant{Name: "held", Holder: "a", Token: etcdlock.Token(r.put(r.key("held"), "a"))}
	_, inspect := r.Inspect(ctx, "held")
	_, renew := r.Renew(ctx, g)
	errs := []error{inspect, renew, lastError(r.List(ctx)), lastError(r.Observe(ctx, "held")), r.Release(ctx, g)}
	for _, take := range ways {
		errs = append(errs, take(ctx, r.Client, noWork))
	}
	for _, err := range errs {
		isError(t, err, etcdlock.ErrWrongCluster)
	}
	equal(t, "the locks granted", r.Stats().Granted, 0)
}

// A restore may keep the cluster's ID. Here the replies of two clusters are given the same one.
func TestRewoundEtcdWithTheSameIDGivesErrRewound(t *testing.T) {
	t.Parallel()
	r := newRigOn(t, shared, etcdlock.Config{TTL: longTTL}, withOneID)
	noError(t, r.etcd.Watcher.Close())
	r.age()
	f := r.follow(within(t, soon), "x")
	f.sees(etcdlock.Grant{Name: "x"})
	r.moveTo(etcdtest.New(t))
	f.endsWith(etcdlock.ErrRewound)
	for _, take := range ways {
		isError(t, take(within(t, soon), r.Client, noWork), etcdlock.ErrRewound)
		r.awaitEmpty()
	}
}

func TestReleaseLeavesAloneAGrantThatARewoundEtcdGaveTheSameToken(t *testing.T) {
	t.Parallel()
	r := newRigOn(t, etcdtest.New(t), etcdlock.Config{Holder: "a", TTL: longTTL}, nil)
	noError(t, r.etcd.Watcher.Close())
	old, restored := r.lock("x"), newRigOn(t, etcdtest.New(t), r.cfg, nil)
	twin := restored.lock("x")
	equal(t, "the second grant", twin.Grant(), old.Grant())
	r.moveTo(restored.cluster)
	isError(t, old.Release(t.Context()), etcdlock.ErrLost)
	noError(t, twin.Release(t.Context()))
}

// To a running Client, a restore with a bump is another cluster with a higher revision.
func TestClientGoesOnAfterARestoreWithABump(t *testing.T) {
	t.Parallel()
	newRig(t, etcdlock.Config{}).age()
	r := newRigOn(t, etcdtest.New(t), etcdlock.Config{TTL: longTTL, RenewEvery: 100 * time.Millisecond}, nil)
	old := r.lock("x")
	r.moveTo(shared)
	awaitEnd(t, old, etcdlock.ErrLost)
	next, err := r.Acquire(within(t, soon), "x")
	noError(t, err)
	equal(t, "the token's having grown", next.Token() > old.Token(), true)
	noError(t, errors.Join(next.Err(), next.Release(t.Context())))
}

// moveTo returns when the etcd client's requests go to another cluster.
func (r *rig) moveTo(cluster *etcdtest.Cluster) {
	r.t.Helper()
	r.cluster = cluster
	key := r.cfg.Prefix + "-moved"
	r.put(key, "")
	r.etcd.SetEndpoints(cluster.Endpoints()...)
	eventually(r.t, "the other cluster to answer", func() bool {
		resp, err := r.etcd.Get(r.t.Context(), key, clientv3.WithCountOnly())
		return err == nil && resp.Count == 1
	})
}
