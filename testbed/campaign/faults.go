package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/testbed/campaign/history"
	"github.com/etcdlock/etcdlock/testbed/campaign/observer"
	"github.com/etcdlock/etcdlock/testbed/campaign/resource"
	"github.com/etcdlock/etcdlock/testbed/campaign/schedule"
	"github.com/etcdlock/etcdlock/testbed/campaign/workload"
)

const members = 3

// inject carries out a fault, and returns when it is healed. One that finds nothing to hit is left out of the history,
// and so of the totals.
func (r *run) inject(ctx context.Context, f schedule.Fault) error {
	start, inject := r.log.Now(), r.breakLink
	switch f.Kind {
	case schedule.KillWorker, schedule.FreezeWorker:
		inject = r.breakWorker
	case schedule.KillMember, schedule.FreezeMember, schedule.FreezeLeader, schedule.PartitionMember, schedule.LoseQuorum:
		inject = r.breakMembers
	case schedule.SlowDisk:
		inject = r.slowDisk
	case schedule.DeleteRecord:
		inject = r.deleteRecord
	case schedule.Compact:
		inject = r.compact
	}
	target, err := inject(ctx, f)
	if target != "" && err == nil {
		r.log.Add(history.Event{Kind: history.Fault, Start: start, Detail: fmt.Sprint(f.Kind, " ", target)})
	}
	return err
}

// holders returns who is between a read and a write, starting where the fault picks. It waits a moment for somebody.
func (r *run) holders(ctx context.Context, f schedule.Fault) []resource.Reader {
	for range 20 {
		if readers := r.resource.Readers(workload.BusyNames()); len(readers) > 0 {
			n := f.Pick % len(readers)
			return slices.Concat(readers[n:], readers[:n])
		}
		sleep(ctx, 25*time.Millisecond)
	}
	return nil
}

// victim returns a running worker's slot, locked. It prefers a holder.
func (r *run) victim(ctx context.Context, f schedule.Fault) *slot {
	for _, holder := range r.holders(ctx, f) {
		for _, s := range r.slots {
			if s.runs(holder.Worker) && s.mu.TryLock() {
				return s
			}
		}
	}
	for i := f.Pick; ; i++ { // there are fewer lanes than slots
		if s := r.slots[i%len(r.slots)]; s.mu.TryLock() {
			return s
		}
	}
}

func (r *run) breakWorker(ctx context.Context, f schedule.Fault) (string, error) {
	s := r.victim(ctx, f)
	defer s.mu.Unlock()
	name, start := s.name, r.log.Now()
	if err := s.crashed(); err != nil {
		return "", err
	}
	if f.Kind == schedule.KillWorker {
		if err := s.process.Kill(); err != nil {
			return "", err
		}
		sleep(ctx, f.For)
		return name, r.startWorker(s)
	}
	if err := s.process.Freeze(); err != nil {
		return "", err
	}
	sleep(ctx, f.For)
	err := s.process.Resume()
	r.log.Add(history.Event{Kind: history.Frozen, Start: start, Detail: name})
	return name, err
}

func (r *run) breakLink(ctx context.Context, f schedule.Fault) (string, error) {
	s := r.victim(ctx, f)
	name := s.name
	s.mu.Unlock()
	s.deaf.Store(true)
	defer s.deaf.Store(false)
	defer s.link.Heal()
	var only []int // none stands for all
	if f.Pick%3 == 0 && f.Kind != schedule.FadeLink {
		only = []int{f.Pick / 3 % members}
		name += fmt.Sprint(" to member ", only[0])
	}
	switch f.Kind {
	case schedule.CutLink:
		s.link.Cut(only...)
	case schedule.DelayLink:
		s.link.Delay(r.profile.ttl/4*time.Duration(1+f.Pick%100)/100, only...)
	case schedule.FadeLink:
		s.link.Delay(r.profile.ttl * 2 / 5) // slow, yet quick enough for renewals to count
		fading := r.profile.ttl
		sleep(ctx, fading)
		f.For -= fading
		s.link.Cut()
	case schedule.LoseReplies:
		s.link.LoseReplies(only...)
	case schedule.HoldRequests:
		s.link.HoldRequests(only...)
	default:
		return "", errors.New("no such fault")
	}
	sleep(ctx, f.For)
	return name, nil
}

// breakMembers hits the leader half of the time.
func (r *run) breakMembers(ctx context.Context, f schedule.Fault) (string, error) {
	c := r.cluster
	member, err := c.Leader(ctx)
	if err != nil {
		return "", err
	}
	role := "leader"
	if f.Kind != schedule.FreezeLeader && f.Pick%2 == 1 {
		member, role = (member+1+f.Pick/2%2)%members, "follower"
	}
	var heal func() error
	switch f.Kind {
	case schedule.KillMember:
		err, heal = c.Kill(member), func() error { return c.Restart(ctx, member) }
	case schedule.LoseQuorum:
		other := (member + 1) % members
		err = errors.Join(c.Kill(member), c.Kill(other))
		heal = func() error { return errors.Join(c.Restart(ctx, member), c.Restart(ctx, other)) }
	case schedule.PartitionMember:
		err, heal = c.Partition(member), func() error { c.Heal(); return nil }
	default:
		err, heal = c.Freeze(member), func() error { return c.Resume(member) }
	}
	if err != nil {
		return "", err
	}
	sleep(ctx, f.For)
	return fmt.Sprint(role, " ", member), heal()
}

// slowDisk adds from 5 to 160 ms, to every member or to one.
func (r *run) slowDisk(ctx context.Context, f schedule.Fault) (string, error) {
	delay, target := 5*time.Millisecond<<(f.Pick%6), "every member"
	var only []int
	if f.Pick/6%3 == 0 {
		only = []int{f.Pick / 18 % members}
		target = fmt.Sprint("member ", only[0])
	}
	if err := r.cluster.SlowDisk(delay, only...); err != nil {
		return "", err
	}
	sleep(ctx, f.For)
	return fmt.Sprint(target, " by ", delay), r.cluster.SlowDisk(0)
}

// deleteRecord names its victim by token beforehand, so a delete that lands late or unanswered is accounted for, and
// excuses the end of no other record.
func (r *run) deleteRecord(ctx context.Context, f schedule.Fault) (string, error) {
	holders := r.holders(ctx, f)
	if len(holders) == 0 {
		return "", nil
	}
	g, target := holders[0].Grant, ""
	for _, holder := range holders { // one that cannot hear of it goes on believing, beside its successor
		if slices.ContainsFunc(r.slots, func(s *slot) bool { return s.runs(holder.Worker) && s.deaf.Load() }) {
			g = holder.Grant
		}
	}
	key := observer.RecordKey(g.Name)
	r.log.Add(history.Event{Kind: history.Remove, Grant: g})
	r.ifReachable(ctx, func(ctx context.Context, member *clientv3.Client) error {
		resp, err := member.Txn(ctx).If(clientv3.Compare(clientv3.ModRevision(key), "=", int64(g.Token))).
			Then(clientv3.OpDelete(key)).Commit()
		if err == nil && resp.Succeeded {
			target = g.String()
		}
		return err
	})
	return target, nil
}

// compact stops at what the observer has seen, which is nearly everything.
func (r *run) compact(ctx context.Context, _ schedule.Fault) (string, error) {
	revision, target := r.observer.Seen(), ""
	r.ifReachable(ctx, func(ctx context.Context, member *clientv3.Client) error {
		_, err := member.Compact(ctx, revision)
		if err == nil {
			target = fmt.Sprint("revision ", revision)
		}
		if errors.Is(err, rpctypes.ErrCompacted) {
			return nil
		}
		return err
	})
	return target, nil
}

// ifReachable gives up quietly, as another lane may have taken the quorum.
func (r *run) ifReachable(ctx context.Context, request func(context.Context, *clientv3.Client) error) {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	_ = r.observer.Ask(ctx, request)
}
