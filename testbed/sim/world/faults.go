package world

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/testbed/campaign/history"
	"github.com/etcdlock/etcdlock/testbed/campaign/observer"
	"github.com/etcdlock/etcdlock/testbed/campaign/resource"
	"github.com/etcdlock/etcdlock/testbed/campaign/workload"
	"github.com/etcdlock/etcdlock/testbed/sim/model"
)

// A fault breaks something, heals it, and returns what it hit, or "" if it found nothing to hit.
type fault struct {
	kind   string
	costs  loser
	inject func(injection) (target string)
}

// A loser is whose renewals a fault may stop. Nobody else may lose a lock to it whose record is in place.
type loser int

const (
	nobody    loser = iota
	itsVictim       // the worker whose name its target begins with
	anyWorker
)

// aftermath is how long etcd may take to serve again once its members are healed.
const aftermath = 3 * time.Second

// An injection is one occurrence of a fault.
type injection struct {
	*world
	rng    *rand.Rand
	length time.Duration
}

// The faults of a lane come one at a time, and the lanes run side by side.
var lanes = [][]fault{{
	{"kill-member", anyWorker, breakMembers(model.Down, 1)},
	{"freeze-member", anyWorker, breakMembers(model.Frozen, 1)},
	{"partition-member", anyWorker, breakMembers(model.Isolated, 1)},
	{"lose-quorum", anyWorker, breakMembers(model.Down, 2)},
	{"freeze-leader", anyWorker, depose(model.Frozen)},
	{"stall-leader", anyWorker, depose(model.Stalled)},
}, {
	{"cut-link", itsVictim, breakLink(model.Trouble{Refused: true})},
	{"hold-requests", itsVictim, breakLink(model.Trouble{HoldRequests: true})},
	{"hold-replies", itsVictim, breakLink(model.Trouble{HoldReplies: true})},
	{"silence-watches", nobody, breakLink(model.Trouble{HoldWatches: true})},
	{"compact-watches", nobody, injection.compactWatches},
	{"delay-link", itsVictim, injection.delayLink},
	{"fade-link", itsVictim, injection.fadeLink},
}, {
	{"lose-requests", itsVictim, risk(model.LoseRequest)},
	{"lose-replies", itsVictim, risk(model.LoseReply)},
	{"overload", nobody, risk(model.Overload)},
	{"apply-late", nobody, risk(model.ApplyLate)},
	{"double", nobody, risk(model.Double)},
	{"double-late", nobody, risk(model.DoubleLate)},
	{"strand-puts", nobody, injection.strandPuts},
}, {
	{"delete-record", nobody, injection.deleteRecord},
	{"end-lease", nobody, injection.endLease},
	{"fill-quota", nobody, injection.fillQuota},
	{"slow-disk", anyWorker, injection.slowDisk},
}, {
	{"pause-worker", itsVictim, injection.pauseWorker},
	{"kill-worker", nobody, injection.killWorker},
}, {
	{"silence-connections", nobody, injection.silenceConnections},
	{"stray-cluster", nobody, injection.strayCluster},
}}

// mostKills leaves a run some workers whose leases grow old.
const mostKills = 2

// injectAll returns when the plan's time is up, and every fault is healed. Each seed leaves out about half of the
// kinds: with all of them at once, little would get far enough to go wrong.
func (w *world) injectAll() {
	end := time.Now().Add(w.length)
	var running sync.WaitGroup
	for i, lane := range lanes {
		rng := rand.New(rand.NewPCG(w.seed, uint64(100+i)))
		kinds := slices.DeleteFunc(slices.Clone(lane), func(fault) bool { return rng.IntN(2) == 0 })
		if len(kinds) == 0 {
			continue
		}
		gap := pick(rng, w.ttl, 2*w.ttl, 4*w.ttl)
		running.Go(func() {
			for {
				time.Sleep(min(between(rng, 0, gap), time.Until(end)))
				f, length := pick(rng, kinds...), between(rng, w.ttl/20, 3*w.ttl/2)
				if time.Until(end) < w.ttl/2 {
					return
				}
				start := w.log.Now()
				if target := f.inject(injection{w, rand.New(rand.NewPCG(rng.Uint64(), 0)), length}); target != "" {
					w.log.Add(history.Event{Kind: history.Fault, Start: start, Detail: f.kind + " " + target})
					w.noteHazard(f.costs, start, target)
				}
			}
		})
	}
	time.Sleep(w.length)
	running.Wait()
}

func (w *world) noteHazard(costs loser, start history.Time, target string) {
	switch victim, _, _ := strings.Cut(target, " "); costs {
	case itsVictim:
		w.log.Add(history.Event{Kind: history.Hazard, Start: start, Until: w.log.Now(), Detail: victim})
	case anyWorker:
		w.log.Add(history.Event{Kind: history.Hazard, Start: start, Until: w.log.Now().Add(aftermath)})
	}
}

// breakMembers hits the leader half of the time.
func breakMembers(state model.State, count int) func(injection) string {
	return func(in injection) string {
		first := in.cluster.Leader() + pick(in.rng, 0, 0, 1, 2)
		return in.setMembers(state, []int{first % model.Members, (first + 1) % model.Members}[:count]...)
	}
}

// depose lasts beyond an election, and often beyond a lease as well.
func depose(state model.State) func(injection) string {
	return func(in injection) string {
		in.length += 2 * time.Second
		return in.setMembers(state, in.cluster.Leader())
	}
}

func (in injection) setMembers(state model.State, members ...int) string {
	target := fmt.Sprint(members, " with leader ", in.cluster.Leader())
	for _, m := range members {
		in.cluster.Set(m, state)
		defer in.cluster.Set(m, model.Healthy)
	}
	time.Sleep(in.length)
	return target
}

// holder waits a moment for somebody to be between a read and a write of one of the names.
func (in injection) holder(names []string) (resource.Reader, bool) {
	choice := in.rng.IntN(1 << 20)
	for range 25 {
		if readers := in.resource.Readers(names); len(readers) > 0 {
			return readers[choice%len(readers)], true
		}
		time.Sleep(in.ttl / 100)
	}
	return resource.Reader{}, false
}

// victim prefers a holder half of the time.
func (in injection) victim() (slot int, k *worker) {
	slot = in.rng.IntN(in.crew)
	var holder resource.Reader
	if in.rng.IntN(2) == 0 {
		holder, _ = in.holder(workload.BusyNames())
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	if i := slices.IndexFunc(in.workers, func(k *worker) bool { return k.name == holder.Worker }); i >= 0 {
		slot = i
	}
	return slot, in.workers[slot]
}

// breakLink hits the way to one member half of the time, and else to all.
func breakLink(trouble model.Trouble) func(injection) string {
	return func(in injection) string {
		_, k := in.victim()
		members := pick(in.rng, []int{0, 1, 2}, []int{in.rng.IntN(model.Members)})
		k.link.Set(trouble, members...)
		defer k.link.Set(model.Trouble{})
		time.Sleep(in.length)
		return fmt.Sprint(k.name, " to ", members)
	}
}

func (in injection) delayLink() string {
	return breakLink(model.Trouble{Delay: between(in.rng, in.ttl/100, in.ttl/4)})(in)
}

// fadeLink makes a link slow, yet quick enough for renewals to count, and then silent.
func (in injection) fadeLink() string {
	_, k := in.victim()
	defer k.link.Set(model.Trouble{})
	k.link.Set(model.Trouble{Delay: in.ttl / 5})
	time.Sleep(in.ttl)
	k.link.Set(model.Trouble{HoldRequests: true, HoldReplies: true})
	time.Sleep(in.length)
	return k.name
}

// silenceConnections outlasts every lease, so that a lock is kept only by a new connection. Then the silent connections are
// closed, as TCP would at last close them, since the worker can take no new lock without them.
func (in injection) silenceConnections() string {
	_, k := in.victim()
	defer k.link.Silence()()
	time.Sleep(in.ttl + time.Second + in.length/2)
	return k.name
}

// strayCluster puts another cluster behind one endpoint. Half of them have a higher revision than the right one.
func (in injection) strayCluster() string {
	stray := model.New(model.Config{Seed: in.seed, Latency: in.latency, Stray: true})
	defer stray.Close()
	member, busy := in.rng.IntN(model.Members), in.rng.IntN(2) == 0
	if busy {
		stray.Churn(in.cluster.Revision() + 200)
	}
	in.cluster.Divert(member, stray)
	defer in.cluster.Divert(member, nil)
	time.Sleep(in.ttl/2 + in.length)
	return fmt.Sprint("behind member ", member, ", with a higher revision: ", busy)
}

// compactWatches lets a worker's watches fall behind, compacts what they missed, and makes them resume.
func (in injection) compactWatches() string {
	_, k := in.victim()
	defer k.link.Set(model.Trouble{})
	k.link.Set(model.Trouble{HoldWatches: true})
	time.Sleep(in.length)
	compacted := in.operate(k.name, func(ctx context.Context) (bool, error) {
		now, err := in.operator.Get(ctx, "/")
		if err != nil {
			return false, err
		}
		_, err = in.operator.Compact(ctx, now.Header.Revision)
		k.link.Set(model.Trouble{Refused: true})
		return true, err
	})
	return cmp.Or(compacted, k.name+" without the compaction") // The watches were silent all the same.
}

func risk(mishap model.Mishap) func(injection) string {
	return func(in injection) string {
		_, k := in.victim()
		chance := pick(in.rng, 0.1, 0.3, 0.6)
		k.link.SetRisk(model.Risk{Mishap: mishap, Chance: chance, Lateness: in.lateness})
		defer k.link.SetRisk(model.Risk{})
		time.Sleep(in.length)
		return fmt.Sprint(k.name, " with a chance of ", chance)
	}
}

// strandPuts lasts until the library has given a request up, hedges and all, while its reads and renewals go through.
func (in injection) strandPuts() string {
	_, k := in.victim()
	k.link.SetRisk(model.Risk{Mishap: model.Strand, Chance: 1})
	defer k.link.SetRisk(model.Risk{})
	time.Sleep(6*time.Second + in.length/2)
	return k.name
}

// operate returns target if an operator's request hit it. Another lane may have taken the quorum.
func (in injection) operate(target string, request func(context.Context) (hit bool, err error)) string {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	if hit, err := request(ctx); !hit || err != nil {
		return ""
	}
	return target
}

// deleteRecord names its victim by token beforehand, so that it excuses the end of no other record. Half of them are
// long holds, which leave time to see whether the holder is told.
func (in injection) deleteRecord() string {
	holder, ok := in.holder(pick(in.rng, workload.BusyNames(), workload.SlowNames()))
	if !ok {
		return ""
	}
	g, key := holder.Grant, observer.RecordKey(holder.Grant.Name)
	in.log.Add(history.Event{Kind: history.Remove, Grant: g})
	return in.operate(g.String(), func(ctx context.Context) (bool, error) {
		resp, err := in.operator.Txn(ctx).If(clientv3.Compare(clientv3.ModRevision(key), "=", int64(g.Token))).
			Then(clientv3.OpDelete(key)).Commit()
		return err == nil && resp.Succeeded, err
	})
}

// endLease ends any lease early, idle or not, as a leader that wakes can.
func (in injection) endLease() string {
	var id clientv3.LeaseID
	choice := in.rng.IntN(1 << 20)
	if in.operate("a lease", func(ctx context.Context) (bool, error) {
		all, err := in.operator.Leases(ctx)
		if err != nil || len(all.Leases) == 0 {
			return false, err
		}
		id = all.Leases[choice%len(all.Leases)].ID
		_, err = in.operator.Revoke(ctx, id)
		return true, err
	}) == "" {
		return ""
	}
	return fmt.Sprintf("%x", int64(id))
}

func (in injection) fillQuota() string {
	applied := in.rng.IntN(4)
	in.cluster.FillQuota(applied)
	defer in.cluster.FreeQuota()
	time.Sleep(in.length)
	return fmt.Sprint("after ", applied, " more writes")
}

func (in injection) slowDisk() string {
	fdatasync := pick[time.Duration](in.rng, 5, 30, 200) * time.Millisecond
	in.cluster.SlowDisk(fdatasync)
	defer in.cluster.SlowDisk(0)
	time.Sleep(in.length)
	return fdatasync.String()
}

func (in injection) pauseWorker() string {
	_, k := in.victim()
	start, resume := in.log.Now(), k.pause()
	time.Sleep(in.length)
	in.log.Add(history.Event{Kind: history.Frozen, Start: start, Detail: k.name})
	resume()
	return k.name
}

func (in injection) killWorker() string {
	if in.started >= in.crew+mostKills {
		return ""
	}
	slot, k := in.victim()
	k.kill()
	in.dying.Go(k.bury)
	time.Sleep(in.length / 2)
	next := in.startWorker()
	in.mu.Lock()
	defer in.mu.Unlock()
	in.workers[slot] = next
	return k.name
}
