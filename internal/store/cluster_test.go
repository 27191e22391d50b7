package store_test

import (
	"errors"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/store"
)

func TestOnlyTheRightClustersAnswersCount(t *testing.T) {
	const ours, stray, endpoints = 1, 2, 2
	type answer struct {
		cluster, member uint64
		revision        int64
		want            error
		final           bool
	}
	for name, c := range map[string]struct {
		configured uint64
		answers    []answer
		revision   int64
	}{
		"a member that is behind": {0, []answer{{ours, 1, 50, nil, false}, {ours, 2, 40, nil, false}}, 50},
		"a proxy's header":        {ours, []answer{{ours, 1, 50, nil, false}, {0, 0, 99, nil, false}}, 50},
		"a wiped member": {0, []answer{
			{ours, 1, 50, nil, false}, {stray, 2, 49, store.ErrRewound, false}, {stray, 2, 49, store.ErrRewound, false},
			{ours, 1, 50, nil, false}, {stray, 3, 49, store.ErrRewound, false},
		}, 50},
		"an etcd that came back empty": {0, []answer{
			{ours, 1, 50, nil, false}, {stray, 1, 1, store.ErrRewound, false}, {stray, 2, 1, store.ErrRewound, true},
		}, 50},
		"a restore with a bump": {0, []answer{
			{ours, 1, 50, nil, false}, {stray, 1, 50, nil, false}, {stray, 1, 1000, nil, false}, {ours, 1, 51, store.ErrRewound, false},
		}, 1000},
		"a configured ID": {ours, []answer{
			{stray, 1, 1000, store.ErrWrongCluster, false}, {stray, 2, 1000, store.ErrWrongCluster, true}, {ours, 1, 50, nil, false},
		}, 50},
	} {
		cluster := store.NewCluster(c.configured, func() int { return endpoints })
		for i, a := range c.answers {
			err := cluster.Check(&pb.ResponseHeader{ClusterId: a.cluster, MemberId: a.member, Revision: a.revision})
			if transient := a.want != nil && !a.final; !errors.Is(err, a.want) || hedge.Transient(err) != transient ||
				errors.Is(err, hedge.ErrUnavailable) != transient {
				t.Errorf("%s: answer %d gave %v", name, i, err)
			}
		}
		if err := cluster.Check(nil); err != nil || cluster.Revision() != c.revision {
			t.Errorf("%s: at revision %d: %v", name, cluster.Revision(), err)
		}
	}
}
