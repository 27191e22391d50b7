package store

import (
	"errors"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/etcdlock/etcdlock/internal/hedge"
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
			{ours, 1, 50, nil, false}, {stray, 2, 49, ErrWrongCluster, false}, {stray, 2, 49, ErrWrongCluster, false},
			{ours, 1, 50, nil, false}, {stray, 3, 49, ErrWrongCluster, false},
		}, 50},
		"an etcd that came back empty": {0, []answer{
			{ours, 1, 50, nil, false}, {stray, 1, 1, ErrWrongCluster, false}, {stray, 2, 1, ErrRewound, true},
		}, 50},
		"a busier cluster": {0, []answer{
			{ours, 1, 50, nil, false}, {stray, 1, 1000, ErrWrongCluster, false}, {stray, 2, 1000, ErrWrongCluster, false}, {ours, 1, 51, nil, false},
		}, 51},
		"a configured ID": {ours, []answer{
			{stray, 1, 1000, ErrWrongCluster, false}, {stray, 2, 1000, ErrWrongCluster, true}, {ours, 1, 50, nil, false},
		}, 50},
	} {
		cluster := NewCluster(c.configured, func() int { return endpoints }, func() {})
		if err := cluster.Check(&pb.ResponseHeader{ClusterId: stray, Revision: 1}); c.configured == 0 && (err != nil || cluster.id != 0) {
			t.Errorf("%s: an answer before the inquiry chose cluster %d: %v", name, cluster.id, err)
		}
		cluster.accept(ours)
		cluster.strays = nil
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

func TestWhichClusterIsTrusted(t *testing.T) {
	const ours, other = 1, 2
	big, small, otherBig, otherSmall, silent := view{ours, 3}, view{ours, 1}, view{other, 3}, view{other, 1}, view{}
	for name, c := range map[string]struct {
		configured        uint64
		proven, committed bool // on ours
		views             []view

		id, candidate, successor uint64
		trust                    trust
	}{
		"a wiped member":                   {views: []view{otherSmall, big, silent}, id: ours, trust: trusted},
		"aliases":                          {views: []view{small, small, silent}, id: ours, candidate: ours, trust: looked},
		"mostly dead":                      {views: []view{otherSmall, silent, silent}, trust: unknown},
		"two large ones and a majority":    {views: []view{otherBig, big, big}, id: ours, trust: trusted},
		"a tie":                            {proven: true, views: []view{otherBig, big}, id: ours, trust: looked},
		"outvoted before any lock":         {proven: true, views: []view{otherBig, otherBig, big}, id: other, trust: trusted},
		"outvoted after a lock":            {proven: true, committed: true, views: []view{otherBig, otherBig, big}, id: ours, trust: looked},
		"a small stray beside a small one": {proven: true, committed: true, views: []view{otherSmall, small}, id: ours, trust: trusted},
		"a restore":                        {proven: true, committed: true, views: []view{otherBig, otherBig, silent}, id: ours, successor: other, trust: trusted},
		"a restore that has only begun":    {proven: true, committed: true, views: []view{otherBig, silent, silent}, id: ours, trust: looked},
		"a configured ID among strays":     {configured: ours, views: []view{otherBig, otherBig, big}, id: ours, trust: trusted},
		"a configured ID, mostly dead":     {configured: ours, views: []view{small, silent, silent}, id: ours, candidate: ours, trust: looked},
	} {
		cluster := NewCluster(c.configured, func() int { return len(c.views) }, func() {})
		if c.proven {
			cluster.accept(ours)
		}
		cluster.committed = c.committed
		if got := cluster.judge(c.views); got != c.candidate || cluster.id != c.id || cluster.trust != c.trust || cluster.successor != c.successor {
			t.Errorf("%s: candidate %d, ID %d, trust %d, successor %d", name, got, cluster.id, cluster.trust, cluster.successor)
		}
	}
}

func TestVoteNeedsAMajorityAndNoTwin(t *testing.T) {
	yes, twin, stray, silent := ballot{1, true}, ballot{1, false}, ballot{2, false}, ballot{}
	for _, c := range []struct {
		ballots          []ballot
		configured, want bool
	}{
		{[]ballot{yes, yes, stray}, false, true}, {[]ballot{yes, silent}, false, false}, {[]ballot{yes, silent, silent}, true, true},
		{[]ballot{yes, yes, twin}, false, false}, {[]ballot{yes, twin}, true, false},
	} {
		if wins(1, c.ballots, c.configured) != c.want {
			t.Errorf("%+v", c)
		}
	}
}

func TestRenewalCountsOnlyIfTheReadSawNoNewerTerm(t *testing.T) {
	for _, c := range []struct {
		answer LeaseState
		want   error
	}{
		{LeaseState{TTL: 1, Term: 5}, nil}, {LeaseState{TTL: 1, Term: 6}, nil}, {LeaseState{TTL: 1, Term: 4}, ErrOldLeader},
		{LeaseState{Term: 5}, ErrGone}, {LeaseState{Term: 4}, ErrOldLeader},
	} {
		if err := c.answer.Judge(5); !errors.Is(err, c.want) {
			t.Errorf("%+v gave %v", c.answer, err)
		}
	}
}
