// Package schedule turns a seed into the faults of a run. The seed fixes which faults come, when and for how long; what
// they hit, such as the leader or a lock's holder, is up to the run.
package schedule

import (
	"math/rand/v2"
	"time"
)

// A Kind is a kind of fault.
type Kind string

// The kinds. Those of a worker or its link hit one that holds a lock, if any does.
const (
	KillWorker   Kind = "kill-worker"   // SIGKILL, and a new process when the fault ends
	FreezeWorker Kind = "freeze-worker" // SIGSTOP, for longer than a lease

	KillMember      Kind = "kill-member"      // SIGKILL, and a restart when the fault ends
	FreezeMember    Kind = "freeze-member"    // SIGSTOP
	FreezeLeader    Kind = "freeze-leader"    // for over 12 s: it wakes with every lease expired by its clock
	PartitionMember Kind = "partition-member" // from its peers; clients still reach it
	LoseQuorum      Kind = "lose-quorum"      // two members are killed, and restarted
	SlowDisk        Kind = "slow-disk"        // each fdatasync of one member, or of all, takes longer

	CutLink      Kind = "cut-link"      // like the other faults of a link: to every member, or to one
	DelayLink    Kind = "delay-link"    // by up to a quarter of a lease
	FadeLink     Kind = "fade-link"     // delayed, and then cut for longer than a lease
	LoseReplies  Kind = "lose-replies"  // requests are applied, and never answered
	HoldRequests Kind = "hold-requests" // requests arrive when the fault ends

	DeleteRecord Kind = "delete-record"
	Compact      Kind = "compact"
)

// A Fault is one entry of a schedule.
type Fault struct {
	Kind    Kind
	At, For time.Duration
	Pick    int // not negative; chooses among the targets and variants
}

// A Lane is a series of faults that come one at a time. Lanes run side by side, so faults of different lanes overlap.
type Lane struct {
	Kinds []Kind
	Gap   time.Duration // the mean calm between two faults
	Every time.Duration // if set, in place of Gap: the interval at which faults start
}

// Mixed returns the lanes of the whole campaign. If pauseEvery is set, a worker is frozen at that interval.
func Mixed(pauseEvery time.Duration) []Lane {
	lanes := []Lane{
		{Kinds: []Kind{KillMember, FreezeMember, FreezeLeader, PartitionMember, LoseQuorum}, Gap: 5 * time.Second},
		{Kinds: []Kind{CutLink, DelayLink, FadeLink, LoseReplies, HoldRequests}, Gap: time.Second},
		{Kinds: []Kind{DeleteRecord, DeleteRecord, Compact}, Gap: 3 * time.Second},
		{Kinds: []Kind{SlowDisk}, Gap: 10 * time.Second},
	}
	if pauseEvery == 0 {
		return append(lanes, Lane{Kinds: []Kind{KillWorker, FreezeWorker}, Gap: 5 * time.Second})
	}
	return append(lanes,
		Lane{Kinds: []Kind{KillWorker}, Gap: 12 * time.Second},
		Lane{Kinds: []Kind{FreezeWorker}, Every: pauseEvery})
}

// Provoking returns lanes that leave etcd alone, and so pack a short run with the faults that expose a careless client.
func Provoking() []Lane {
	return []Lane{
		{Kinds: []Kind{FreezeWorker}, Gap: 500 * time.Millisecond},
		{Kinds: []Kind{FadeLink, LoseReplies, HoldRequests}, Gap: 500 * time.Millisecond},
		{Kinds: []Kind{DeleteRecord}, Gap: time.Second},
	}
}

// New returns the faults that fit into a run's length, lane by lane. Each lane deals its kinds like a deck of
// cards, so that none comes again before all have come.
func New(seed uint64, lanes []Lane, length, ttl time.Duration) [][]Fault {
	faults := make([][]Fault, len(lanes))
	for i, lane := range lanes {
		rng := rand.New(rand.NewPCG(seed, uint64(i)))
		var deck []int
		for at := lane.next(rng, Fault{}); at < length; deck = deck[1:] {
			if len(deck) == 0 {
				deck = rng.Perm(len(lane.Kinds))
			}
			kind := lane.Kinds[deck[0]]
			f := Fault{Kind: kind, At: at, For: kind.length(rng, ttl), Pick: rng.IntN(1 << 20)}
			if f.At+f.For > length {
				f.For = 0 // cut short, it would not be the fault that it is counted as
			} else {
				faults[i] = append(faults[i], f)
			}
			at = lane.next(rng, f)
		}
	}
	return faults
}

func (l Lane) next(rng *rand.Rand, last Fault) time.Duration {
	if l.Every > 0 {
		return last.At + l.Every
	}
	return last.At + last.For + between(rng, l.Gap/2, l.Gap*3/2)
}

func (k Kind) length(rng *rand.Rand, ttl time.Duration) time.Duration {
	switch k {
	case DeleteRecord, Compact:
		return 0
	case KillWorker:
		return between(rng, 0, time.Second)
	case FreezeWorker:
		return ttl + between(rng, time.Second, 3*time.Second)
	case FreezeLeader:
		return between(rng, 12500*time.Millisecond, 15*time.Second)
	case KillMember, FreezeMember, PartitionMember, LoseQuorum:
		return between(rng, time.Second, 6*time.Second)
	case SlowDisk:
		return between(rng, 3*time.Second, 12*time.Second)
	case FadeLink:
		return 2*ttl + time.Second
	default: // a link's fault, which a lock may or may not outlive
		return between(rng, ttl/4, ttl+2*time.Second)
	}
}

func between(rng *rand.Rand, least, most time.Duration) time.Duration {
	return least + time.Duration(rng.Int64N(int64(most-least)))
}
