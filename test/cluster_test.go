package test

// How a Client with several endpoints finds out which cluster is the right one.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/etcdtest"
	"github.com/etcdlock/etcdlock/internal/task"
)

func endpointsOf(links ...*etcdtest.Link) (endpoints []string) {
	for _, link := range links {
		endpoints = append(endpoints, link.Endpoints()...)
	}
	return endpoints
}

// aliases returns a new address for each lone server given. One that is given twice has two.
func aliases(clusters ...*etcdtest.Cluster) (endpoints []string) {
	for _, cluster := range clusters {
		endpoints = append(endpoints, cluster.Link().Endpoints()...)
	}
	return endpoints
}

// silentEndpoint takes connections, and answers nothing.
func silentEndpoint() string {
	link := shared.Link()
	link.Cut()
	return link.Endpoints()[0]
}

// via returns a new Client with the same Config, on an etcd client of its own with these endpoints.
func (r *rig) via(endpoints []string, configure ...func(*clientv3.Config)) *rig {
	r.t.Helper()
	return newRigOn(r.t, r.cluster, r.cfg, func(c *clientv3.Config) {
		c.Endpoints = endpoints
		for _, configure := range configure {
			configure(c)
		}
	})
}

// ofThree makes each cluster claim three members.
var ofThree = onReply(func(_, reply any) {
	if list, ok := reply.(*pb.MemberListResponse); ok {
		list.Members = slices.Repeat(list.Members, 3)
	}
})

// withOneID gives every cluster the same ID, as two lone servers with the default peer URL have.
var withOneID = onReply(func(_, reply any) { headerOf(reply).ClusterId = 1 })

// awaitAnswerFrom returns once the etcd client has a connection to the cluster.
func (r *rig) awaitAnswerFrom(cluster *etcdtest.Cluster) {
	r.t.Helper()
	id := clusterID(r.t, cluster)
	eventually(r.t, "the cluster to answer", func() bool {
		resp, err := r.etcd.Get(within(r.t, soon), "anything")
		return err == nil && resp.Header.ClusterId == id
	})
}

// newClientsAreRight checks that new Clients on the rig's etcd client are refused a lock that is held, and granted one that
// is free, in the rig's cluster.
func (r *rig) newClientsAreRight(held *etcdlock.Lock) {
	r.t.Helper()
	for range 4 {
		c := r.sibling()
		_, err := c.TryAcquire(r.t.Context(), held.Grant().Name)
		equal(r.t, "the refusal", refusedBy(r.t, err), held.Grant())
		lock, err := c.TryAcquire(r.t.Context(), "free")
		noError(r.t, err)
		equal(r.t, "the grant's being in the right cluster", r.holds("free", lock.Token()), true)
		noError(r.t, lock.Release(r.t.Context()))
	}
}

// firstLockCosts checks the requests of a new Client's first lock.
func (r *rig) firstLockCosts(want string) {
	r.t.Helper()
	r.costs(want, func() {
		c := r.sibling()
		noError(r.t, errors.Join(c.Do(within(r.t, soon), "first", nothing), c.Close()))
	})
}

func TestClientWithOneEndpointAsksNothingAboutItsCluster(t *testing.T) {
	newRig(t, etcdlock.Config{TTL: longTTL}).firstLockCosts("Read LeaseGrant Txn Txn")
}

func TestClusterWithAMemberForEachEndpointIsTrusted(t *testing.T) {
	t.Parallel()
	home, stray := etcdtest.New(t, etcdtest.WithMembers(3)), etcdtest.New(t)
	r := newRigOn(t, home, etcdlock.Config{TTL: longTTL}, nil)
	held, members := r.lock("held"), home.Endpoints()
	r.firstLockCosts("MemberList Read LeaseGrant Txn Txn")

	newRigOn(t, stray, etcdlock.Config{}, nil).age() // Its revision is no help.
	for _, endpoints := range [][]string{
		{members[0], members[1], stray.Endpoints()[0]}, // A wiped member is back as a cluster of its own.
		{stray.Endpoints()[0], members[0]},
		append(aliases(stray, stray), members[0]),
	} {
		mixed := r.via(endpoints)
		mixed.awaitAnswerFrom(stray)
		mixed.newClientsAreRight(held)
	}

	home.StopMember((home.Leader() + 1) % 3)
	r.via(members).newClientsAreRight(held)
	noError(t, r.via(members).Verify(t.Context()))
}

func TestSmallerClusterIsTrustedIfMostEndpointsKnowItsLease(t *testing.T) {
	t.Parallel()
	r := newRigOn(t, etcdtest.New(t), etcdlock.Config{TTL: longTTL}, nil)
	held, home := r.lock("held"), r.cluster
	newRig(t, etcdlock.Config{}).age()
	r.via(aliases(home, home, home)).newClientsAreRight(held)
	mixed := r.via(aliases(shared, home, home))
	mixed.awaitAnswerFrom(shared)
	mixed.newClientsAreRight(held)
	r.via(append(aliases(home, home), silentEndpoint())).lock("x")
}

func TestVoteIsHeldOnceAndOnlyForAGrant(t *testing.T) {
	t.Parallel()
	first := newRig(t, etcdlock.Config{TTL: longTTL})
	held, r := first.lock("held"), first.via(aliases(shared, shared))
	_, err := r.TryAcquire(t.Context(), "held")
	isError(t, err, etcdlock.ErrHeld)
	_, err = r.Inspect(t.Context(), "held")
	noError(t, errors.Join(err, lastError(r.List(t.Context())), r.Release(t.Context(), held.Grant())))
	equal(t, "the leases before a grant", r.leasesMade(), 0)
	r.lockMany(10)
	r.lock("a later one")
	equal(t, "the leases of the vote and of the locks", r.leasesMade(), 2)
}

func TestClientThatWouldVoteCanReadAndReleaseOnAFullDatabase(t *testing.T) {
	t.Parallel()
	cluster := etcdtest.New(t, etcdtest.WithConfig(func(cfg *embed.Config) { cfg.QuotaBackendBytes = 1 << 20 }))
	first := newRigOn(t, cluster, etcdlock.Config{TTL: longTTL}, nil)
	held, r := first.lock("held"), first.via(aliases(cluster, cluster))
	eventually(t, "the quota to fill", func() bool {
		_, err := cluster.Client().Put(t.Context(), "filler", strings.Repeat("x", 200<<10))
		return errors.Is(err, rpctypes.ErrNoSpace)
	})
	_, err := r.TryAcquire(t.Context(), "free")
	isError(t, err, rpctypes.ErrNoSpace)
	_, err = r.TryAcquire(t.Context(), "held")
	equal(t, "the refusal", refusedBy(t, err), held.Grant())
	noError(t, r.Release(t.Context(), held.Grant()))
}

func TestClusterWhoseMemberListSaysNothingMustWinAVote(t *testing.T) {
	t.Parallel()
	stray := etcdtest.New(t)
	for name, open := range map[string]func(*rig, []string) *rig{
		"it is denied": func(first *rig, endpoints []string) *rig {
			r := first.via(endpoints)
			r.fail(func(message any) bool { _, ok := message.(*pb.MemberListRequest); return ok }, rpctypes.ErrGRPCPermissionDenied)
			return r
		},
		"it has no header": func(first *rig, endpoints []string) *rig {
			return first.via(endpoints, ofThree, onReply(func(_, reply any) {
				if list, ok := reply.(*pb.MemberListResponse); ok {
					list.Header = nil
				}
			}))
		},
	} {
		t.Run(name, func(t *testing.T) {
			first := newRig(t, etcdlock.Config{TTL: longTTL})
			r := open(first, aliases(shared, shared))
			r.lock("x")
			equal(t, "the leases of the vote and of the lock", r.leasesMade(), 2)
			_, err := open(first, aliases(shared, stray)).TryAcquire(t.Context(), "y")
			isError(t, err, etcdlock.ErrWrongCluster)
		})
	}
}

func TestTwoLoneServersGrantNothing(t *testing.T) {
	t.Parallel()
	stray := etcdtest.New(t)
	for name, configure := range map[string]func(*clientv3.Config){"two IDs": func(*clientv3.Config) {}, "one ID": withOneID} {
		t.Run(name, func(t *testing.T) {
			endpoints := aliases(shared, stray)
			r := newRig(t, etcdlock.Config{TTL: longTTL}).via(endpoints, configure)
			for _, take := range ways {
				err := take(within(t, soon), r.sibling(), noWork)
				isError(t, err, etcdlock.ErrWrongCluster)
				for _, text := range append(endpoints, "list only the members of one cluster") {
					mentions(t, err, text)
				}
			}
			equal(t, "the writes", r.sent("Txn", "Nested"), 0)
		})
	}
}

func TestRunningClientStaysWhenItMeetsABusierCluster(t *testing.T) {
	t.Parallel()
	newRig(t, etcdlock.Config{}).age()
	r := newRigOn(t, etcdtest.New(t), etcdlock.Config{TTL: longTTL, RenewEvery: often}, nil)
	lock, taken := r.lock("held"), r.rival().lock("taken")
	r.etcd.SetEndpoints(append(aliases(shared, shared), r.link.Endpoints()...)...)
	r.awaitAnswerFrom(shared)
	for range 5 {
		awaitRenewalOf(t, lock)
		_, err := r.TryAcquire(t.Context(), "taken")
		equal(t, "the refusal", refusedBy(t, err), taken.Grant())
	}
	equal(t, "the grant's being in the right cluster", r.holds("free", r.lock("free").Token()), true)
}

// The list mixes staging with production.
func TestTwoLargeClustersVoteAndATieRefusesNewGrantsAlone(t *testing.T) {
	t.Parallel()
	staging := etcdtest.New(t)
	for name, c := range map[string]struct {
		others  []*etcdtest.Cluster
		granted bool
	}{
		"its own has most": {[]*etcdtest.Cluster{shared, staging}, true},
		"a tie":            {[]*etcdtest.Cluster{staging}, false},
		"the other wins":   {[]*etcdtest.Cluster{staging, staging}, false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRigOn(t, shared, etcdlock.Config{TTL: longTTL, RenewEvery: often}, ofThree)
			lock := r.lock("held")
			r.etcd.SetEndpoints(append(aliases(c.others...), r.link.Endpoints()...)...)
			eventually(t, "the Client to meet the other cluster", func() bool { return r.sent("MemberList") > 0 })
			if free, err := r.TryAcquire(t.Context(), "free"); c.granted {
				noError(t, err)
				equal(t, "the grant's being in the right cluster", r.holds("free", free.Token()), true)
			} else {
				isError(t, err, etcdlock.ErrWrongCluster)
			}
			awaitRenewalOf(t, lock)
			noError(t, lock.Release(t.Context()))

			if !c.granted {
				r.etcd.SetEndpoints(aliases(shared, shared)...)
				eventually(t, "a grant once the list is mended", func() bool { return r.Do(t.Context(), "free", nothing) == nil })
			}
		})
	}
}

func TestClientWithSeveralEndpointsFollowsARestoreOnlyIfItsRevisionIsNoLower(t *testing.T) {
	t.Parallel()
	for _, bumped := range []bool{true, false} {
		t.Run(fmt.Sprint("bumped ", bumped), func(t *testing.T) {
			t.Parallel()
			old, restored := etcdtest.New(t), etcdtest.New(t, etcdtest.WithMembers(2))
			r := newRigOn(t, old, etcdlock.Config{TTL: longTTL, RenewEvery: often}, nil).via(aliases(old, old))
			r.warm()
			lock := r.lock("x")
			if bumped {
				newRigOn(t, restored, etcdlock.Config{}, nil).age()
			}
			r.etcd.SetEndpoints(restored.Endpoints()...)
			old.StopMember(0)
			r.cluster = restored
			if !bumped {
				isError(t, r.Do(within(t, soon), "y", nothing), etcdlock.ErrRewound)
				_, err := r.Inspect(t.Context(), "x")
				isError(t, err, etcdlock.ErrRewound)
				return
			}
			awaitEnd(t, lock, etcdlock.ErrLost)
			next, err := r.Acquire(within(t, soon), "x")
			noError(t, err)
			equal(t, "the new grant", next.Token() > lock.Token() && r.holds("x", next.Token()), true)
		})
	}
}

func TestSilentEndpointsCountAgainstAClusterUnlessItsIDIsSet(t *testing.T) {
	t.Parallel()
	endpoints := append(aliases(shared), silentEndpoint(), silentEndpoint())
	_, err := newRig(t, etcdlock.Config{}).via(endpoints).TryAcquire(t.Context(), "x")
	isError(t, err, etcdlock.ErrWrongCluster)
	mentions(t, err, "Config.ClusterID")
	newRig(t, etcdlock.Config{ClusterID: clusterID(t, shared)}).via(endpoints).lock("x")
}

// A member that is cut off from its peers lists the members from memory, but cannot make a lease.
func TestVoteAndVerifyGetPastAMemberThatCannotMakeALease(t *testing.T) {
	t.Parallel()
	endpoints := slices.Sorted(slices.Values(aliases(shared, shared, shared)))
	var borrowed atomic.Pointer[grpc.ClientConn]
	cutOff := func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		var to peer.Peer
		err := invoke(ctx, method, req, reply, cc, append(opts, grpc.Peer(&to))...)
		if err == nil && grantsALease(req) && cc != borrowed.Load() && strings.HasSuffix(endpoints[0], to.Addr.String()) {
			return rpctypes.ErrGRPCTimeout
		}
		return err
	}
	r := newRig(t, etcdlock.Config{}).via(endpoints, func(c *clientv3.Config) {
		c.DialOptions = append(c.DialOptions, grpc.WithChainUnaryInterceptor(cutOff))
	})
	borrowed.Store(r.etcd.ActiveConnection())
	_, err := r.Acquire(within(t, soon), "x")
	noError(t, err)
	noError(t, r.Verify(t.Context()))
}

func TestVerifyFailsOnAClusterThatHasBeenWiped(t *testing.T) {
	t.Parallel()
	old := etcdtest.New(t)
	r := newRigOn(t, old, etcdlock.Config{TTL: longTTL}, nil)
	r.warm()
	r.etcd.SetEndpoints(etcdtest.New(t).Endpoints()...)
	old.StopMember(0)
	isError(t, r.Verify(t.Context()), etcdlock.ErrRewound)
}

func TestEndpointsThatAreRemovedDuringTheFirstCallCauseNoPanic(t *testing.T) {
	t.Parallel()
	var r *rig
	r = newRig(t, etcdlock.Config{}).via(aliases(shared, shared), onReply(func(request, _ any) {
		if _, ok := request.(*pb.MemberListRequest); ok {
			r.etcd.SetEndpoints()
		}
	}))
	_, err := r.TryAcquire(within(t, time.Second), "x")
	isError(t, err, context.DeadlineExceeded, etcdlock.ErrUnavailable)
	isError(t, r.Verify(within(t, time.Second)), context.DeadlineExceeded, etcdlock.ErrUnavailable)
}

func TestVerifyFailsIfAnEndpointThatAnswersIsInAnotherCluster(t *testing.T) {
	t.Parallel()
	r, stray := newRig(t, etcdlock.Config{}), etcdtest.New(t)
	noError(t, r.Verify(t.Context()))
	noError(t, r.via(append(aliases(shared, shared), silentEndpoint())).Verify(t.Context()))

	endpoints := aliases(shared, shared, stray)
	for _, c := range []*rig{
		r.via(endpoints),
		r.via(endpoints, withOneID, ofThree), // A member was restarted with --force-new-cluster.
	} {
		err := c.Verify(t.Context())
		isError(t, err, etcdlock.ErrWrongCluster)
		mentions(t, err, endpoints[2])
	}
	strayID := clusterID(t, stray)
	slow := r.via(endpoints, onReply(func(_, reply any) { // A hedged attempt would make the lease in the other cluster too.
		if _, ok := reply.(*pb.LeaseGrantResponse); ok && headerOf(reply).ClusterId == strayID {
			task.Sleep(t.Context(), time.Second)
		}
	}))
	for range endpoints {
		isError(t, slow.Verify(t.Context()), etcdlock.ErrWrongCluster)
	}
	isError(t, newRig(t, etcdlock.Config{ClusterID: strayID}).Verify(t.Context()), etcdlock.ErrWrongCluster)

	r.link.Cut()
	isError(t, r.Verify(briefly()), context.DeadlineExceeded, etcdlock.ErrUnavailable)
	noError(t, r.Close())
	isError(t, r.Verify(t.Context()), etcdlock.ErrClosed)
}
