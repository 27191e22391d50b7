package model_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/testbed/sim/model"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func start(t *testing.T, cfg model.Config) *model.Cluster {
	cfg.Latency = time.Millisecond
	c := model.New(cfg)
	t.Cleanup(c.Close)
	return c
}

// connect returns a client of one member.
func connect(t *testing.T, link *model.Link, member int) *clientv3.Client {
	cfg := link.ClientConfig()
	cfg.Endpoints = cfg.Endpoints[member : member+1]
	client, err := clientv3.New(cfg)
	must(t, err)
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// A bed is a cluster that holds the key "k" on a lease of 10 s, with a client of its leader and one of a follower.
type bed struct {
	*model.Cluster
	t                *testing.T
	link             *model.Link
	leader, follower *clientv3.Client
	lease            clientv3.LeaseID
}

func onBed(t *testing.T, seed uint64, test func(*testing.T, bed)) {
	synctest.Test(t, func(t *testing.T) {
		b := bed{Cluster: start(t, model.Config{Seed: seed}), t: t}
		b.link = b.NewLink()
		b.leader, b.follower = connect(t, b.link, 0), connect(t, b.link, 1)
		granted, err := b.leader.Grant(t.Context(), 10)
		must(t, err)
		b.lease = granted.ID
		_, err = b.follower.Put(t.Context(), "k", "", clientv3.WithLease(b.lease))
		must(t, err)
		test(t, b)
	})
}

// version is 0 if the key is absent.
func (b bed) version(key string) int64 {
	b.t.Helper()
	resp, err := b.follower.Get(b.t.Context(), key)
	if must(b.t, err); len(resp.Kvs) == 0 {
		return 0
	}
	return resp.Kvs[0].Version
}

func TestElectionRenewsEveryLease(t *testing.T) {
	onBed(t, 1, func(t *testing.T, b bed) {
		time.Sleep(8 * time.Second)
		b.Set(0, model.Down)
		time.Sleep(12 * time.Second) // at least a second to elect, and then the TTL and a second
		if b.version("k") == 0 {
			t.Error("the lease ended within a TTL of the election")
		}
		if time.Sleep(2 * time.Second); b.version("k") != 0 {
			t.Error("the new leader did not end the lease")
		}
	})
}

func TestDeposedLeaderAnswersKeepalivesAndRenewsNothing(t *testing.T) {
	onBed(t, 1, func(t *testing.T, b bed) {
		b.Set(0, model.Stalled)
		for range 5 {
			time.Sleep(3 * time.Second)
			kept, err := b.leader.KeepAliveOnce(t.Context(), b.lease)
			must(t, err)
			read, err := b.follower.Get(t.Context(), "k")
			if must(t, err); kept.TTL != 10 || kept.RaftTerm >= read.Header.RaftTerm {
				t.Fatalf("got a TTL of %d in term %d, and a read in term %d", kept.TTL, kept.RaftTerm, read.Header.RaftTerm)
			}
		}
		if b.version("k") != 0 {
			t.Error("the keepalives renewed the lease")
		}
	})
}

func TestFrozenLeaderSometimesWakesToEndAHealthyLease(t *testing.T) {
	const trials = 30
	ended := 0
	for seed := range uint64(trials) {
		onBed(t, seed, func(t *testing.T, b bed) {
			b.Set(0, model.Frozen)
			for range 4 {
				time.Sleep(3 * time.Second)
				_, err := b.follower.KeepAliveOnce(t.Context(), b.lease)
				must(t, err)
			}
			b.Set(0, model.Healthy)
			if time.Sleep(time.Second); b.version("k") == 0 {
				ended++
			}
		})
	}
	if ended == 0 || ended > trials/2 {
		t.Errorf("the lease ended in %d of %d trials; want about a fifth", ended, trials)
	}
}

func TestIsolatedMemberIsStaleAndSilentAndThenRefuses(t *testing.T) {
	onBed(t, 1, func(t *testing.T, b bed) {
		ctx := clientv3.WithRequireLeader(t.Context())
		watch := b.follower.Watch(ctx, "k")
		b.Set(1, model.Isolated)
		_, err := b.leader.Delete(ctx, "k")
		must(t, err)
		resp, err := b.follower.Txn(ctx).If(clientv3.Compare(clientv3.Version("k"), "=", 1)).Commit()
		if must(t, err); !resp.Succeeded {
			t.Error("a transaction without operations was no local read")
		}
		if news := <-watch; !errors.Is(news.Err(), rpctypes.ErrNoLeader) {
			t.Errorf("the watch gave %v; want its end for lack of a leader", news)
		}
		if _, err := b.follower.Put(ctx, "k", ""); !errors.Is(err, rpctypes.ErrNoLeader) {
			t.Errorf("a put gave %v", err)
		}
	})
}

func TestSlowDiskEndsAboutEightyLeasesASecond(t *testing.T) {
	onBed(t, 1, func(t *testing.T, b bed) {
		for range 80 {
			_, err := b.leader.Grant(t.Context(), 2)
			must(t, err)
		}
		b.SlowDisk(6 * time.Millisecond)
		for b.Incidents()[model.LeaseEnded] == 0 {
			time.Sleep(time.Millisecond)
		}
		began := time.Now()
		if b.version("k"); time.Since(began).Round(200*time.Millisecond) != time.Second {
			t.Errorf("a read waited %v behind 80 leases", time.Since(began))
		}
	})
}

func TestMishapsApplyAWriteAsOftenAsTheySay(t *testing.T) {
	for mishap, want := range map[model.Mishap]int64{
		model.LoseRequest: 0, model.Overload: 0, model.LoseReply: 1, model.ApplyLate: 1,
		model.Double: 2, model.DoubleLate: 2,
	} {
		onBed(t, 1, func(t *testing.T, b bed) {
			b.link.SetRisk(model.Risk{Mishap: mishap, Chance: 1, Lateness: time.Minute})
			time.AfterFunc(time.Microsecond, func() { b.link.SetRisk(model.Risk{}) }) // so it hits the first copy alone
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			_, _ = b.follower.Put(ctx, "new", "")
			if time.Sleep(2 * time.Minute); b.version("new") != want {
				t.Errorf("mishap %d: applied %d times; want %d", mishap, b.version("new"), want)
			}
		})
	}
}

func TestStrandedPutIsAppliedAndItsDeleteIsNot(t *testing.T) {
	onBed(t, 1, func(t *testing.T, b bed) {
		b.link.SetRisk(model.Risk{Mishap: model.Strand, Chance: 1})
		for _, op := range []clientv3.Op{clientv3.OpPut("new", ""), clientv3.OpDelete("new")} {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			_, err := b.follower.Txn(ctx).Then(op).Commit()
			if cancel(); err == nil || b.version("new") != 1 {
				t.Errorf("got %v and version %d; want no answer and 1", err, b.version("new"))
			}
		}
	})
}

func TestHeldRequestIsAppliedAfterItsCallerLeft(t *testing.T) {
	onBed(t, 1, func(t *testing.T, b bed) {
		b.link.Set(model.Trouble{HoldRequests: true}, 0)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if _, err := b.leader.Put(ctx, "new", ""); err == nil || b.version("new") != 0 {
			t.Fatal("the request was not held")
		}
		time.Sleep(3 * time.Minute)
		b.link.Set(model.Trouble{})
		if time.Sleep(time.Second); b.version("new") != 1 {
			t.Error("the request never arrived")
		}
	})
}

func TestWriteThatCrossesTheQuotaIsAppliedAndFails(t *testing.T) {
	onBed(t, 1, func(t *testing.T, b bed) {
		b.FillQuota(1)
		for range 2 {
			if _, err := b.leader.Put(t.Context(), "new", ""); !errors.Is(err, rpctypes.ErrNoSpace) || b.version("new") != 1 {
				t.Errorf("got %v, and version %d", err, b.version("new"))
			}
		}
	})
}

func TestSilentWatchIsCompactedWhenItResumes(t *testing.T) {
	onBed(t, 1, func(t *testing.T, b bed) {
		watch := b.leader.Watch(t.Context(), "new")
		b.link.Set(model.Trouble{HoldWatches: true})
		var revision int64
		for range 3 {
			resp, err := b.leader.Put(t.Context(), "new", "")
			must(t, err)
			revision = resp.Header.Revision
		}
		_, err := b.leader.Compact(t.Context(), revision)
		must(t, err)
		b.link.Set(model.Trouble{Refused: true})
		b.link.Set(model.Trouble{})
		if news := <-watch; news.CompactRevision != revision {
			t.Errorf("the watch gave %v; want its compaction", news)
		}
	})
}

func TestSilentConnectionStaysSilentWhileANewOneWorks(t *testing.T) {
	onBed(t, 1, func(t *testing.T, b bed) {
		hangUp := b.link.Silence()
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		if _, err := b.leader.Get(ctx, "k"); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("the old connection got %v; want no answer", err)
		}
		_, err := connect(t, b.link, 0).Get(t.Context(), "k")
		must(t, err)
		hangUp()
		_, err = b.leader.Get(t.Context(), "k")
		must(t, err)
	})
}

func TestDivertedEndpointAnswersAsAClusterOfOne(t *testing.T) {
	onBed(t, 1, func(t *testing.T, b bed) {
		b.Divert(1, start(t, model.Config{Stray: true}))
		list, err := b.follower.MemberList(t.Context())
		if err != nil || len(list.Members) != 1 || list.Header.ClusterId == model.ClusterID {
			t.Errorf("the stray said %v, %v", list, err)
		}
		b.Divert(1, nil)
		list, err = b.follower.MemberList(t.Context())
		if err != nil || len(list.Members) != model.Members || list.Header.ClusterId != model.ClusterID {
			t.Errorf("the member said %v, %v", list, err)
		}
	})
}
