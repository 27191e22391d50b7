package etcdtest_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"

	"github.com/etcdlock/etcdlock/etcdtest"
)

func enableAuth(t *testing.T, etcd *clientv3.Client) {
	t.Helper()
	_, err := etcd.UserAdd(patient(t), "root", "secret")
	check(t, err)
	_, err = etcd.UserGrantRole(patient(t), "root", "root")
	check(t, err)
	_, err = etcd.AuthEnable(patient(t))
	check(t, err)
}

func asRoot(cfg *clientv3.Config) { cfg.Username, cfg.Password = "root", "secret" }

func cheapPasswords(cfg *embed.Config) { cfg.BcryptCost = 4 }

func TestTwoSecondLeasesAreGrantedAsAsked(t *testing.T) {
	t.Parallel()
	for _, members := range []int{1, 3} {
		lease, err := etcdtest.New(t, etcdtest.WithMembers(members)).Client().Grant(patient(t), 2)
		check(t, err)
		if lease.TTL != 2 {
			t.Errorf("%d members granted %d s; want 2", members, lease.TTL)
		}
	}
}

func TestRestartKeepsDataEndpointsAndClients(t *testing.T) {
	cluster, link := newLink(t)
	endpoints := cluster.Endpoints()
	put(t, cluster.Client(), "k", "v")
	cluster.StopMember(0)
	cluster.StopMember(0)
	if _, err := cluster.Client().Get(within(t, moment), "k"); err == nil {
		t.Fatal("a stopped member answered")
	}
	late := cluster.Link()
	for range 2 {
		cluster.RestartMember(0)
		for _, etcd := range []*clientv3.Client{cluster.Client(), link.Client(), late.Client()} {
			wantValue(t, etcd, "k", "v")
		}
	}
	if got := cluster.Endpoints(); !slices.Equal(got, endpoints) {
		t.Errorf("the endpoints changed from %v to %v", endpoints, got)
	}
}

func TestStoppedLeaderIsReplacedAndCatchesUp(t *testing.T) {
	cluster, link := newLink(t, etcdtest.WithMembers(3))
	old := cluster.Leader()
	status, err := cluster.Client().Status(patient(t), cluster.Endpoints()[old])
	check(t, err)
	if status.Leader != status.Header.MemberId {
		t.Fatalf("Leader returned %d, which does not lead", old)
	}
	cluster.StopMember(old)
	if cluster.Leader() == old {
		t.Fatal("the stopped member still leads")
	}
	for range 3 {
		put(t, link.Client(), "k", "v")
	}
	cluster.RestartMember(old)
	wantValue(t, cluster.NewClient(func(cfg *clientv3.Config) { cfg.Endpoints = cfg.Endpoints[old : old+1] }), "k", "v")
}

func TestWholeClusterRestartsOneMemberAtATime(t *testing.T) {
	t.Parallel()
	cluster := etcdtest.New(t, etcdtest.WithMembers(3))
	put(t, cluster.Client(), "k", "v")
	for i := range 3 {
		cluster.StopMember(i)
	}
	cluster.RestartMember(0)
	link := cluster.Link()
	cluster.RestartMember(0) // stops a member that never found a quorum
	cluster.RestartMember(1)
	wantValue(t, cluster.Client(), "k", "v")
	wantValue(t, link.Client(), "k", "v")
}

func TestExpireLeaseEndsThatLeaseAloneAndNeedsNoPassword(t *testing.T) {
	t.Parallel()
	cluster := etcdtest.New(t, etcdtest.WithConfig(cheapPasswords))
	enableAuth(t, cluster.Client())
	etcd := cluster.NewClient(asRoot)
	lease := putLeased(t, etcd, "k")
	putLeased(t, etcd, "other")

	cluster.ExpireLease("k")
	wantValue(t, etcd, "k", "")
	wantValue(t, etcd, "other", "leased")
	if _, err := etcd.KeepAliveOnce(patient(t), lease); !errors.Is(err, rpctypes.ErrLeaseNotFound) {
		t.Errorf("KeepAliveOnce returned %v; want the lease gone", err)
	}
}

func BenchmarkStartAndClose(b *testing.B) {
	for _, members := range []int{1, 3} {
		b.Run(fmt.Sprintf("members=%d", members), func(b *testing.B) {
			for b.Loop() {
				if err := must(etcdtest.Start(etcdtest.WithMembers(members))).Close(); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
