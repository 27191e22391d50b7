package test

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/internal/task"
)

func TestDoAnyFillsEverySlotAndThenNamesAHolder(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{Holder: "a", TTL: longTTL})
	slots := numbered("slot ", 3)
	var grants []etcdlock.Grant
	for i := range slots {
		g := r.begin(byDoAny(slots...)).Grant
		grants = append(grants, g)
		equal(t, "the holder", g.Holder, "a")
		equal(t, "the token's hold on its slot", r.holds(g.Name, g.Token), true)
		equal(t, "the slots taken", len(r.stored()), i+1)
	}
	for _, caller := range []*rig{r, r.rival()} {
		caller.costs("Read", func() {
			way := refusedBy(t, caller.DoAny(t.Context(), slots, noWork, etcdlock.WithMaxWait(0)))
			equal(t, "the refusal's naming a holder", slices.Contains(grants, way), true)
		})
	}
}

func TestDoAnyIsTwoRoundTripsAndTwoRaftEntries(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.warm()
	r.costs("Read Txn Txn", func() { noError(t, r.DoAny(t.Context(), numbered("slot ", 3), noWork)) })
	r.costs("Txn Txn", func() { noError(t, r.DoAny(t.Context(), []string{"x", "x"}, noWork)) })
}

// fill gives names to a holder that never lets go.
func (r *rig) fill(names []string) {
	r.t.Helper()
	for chunk := range slices.Chunk(names, 128) {
		var puts []clientv3.Op
		for _, name := range chunk {
			puts = append(puts, clientv3.OpPut(r.key(name), "another"))
		}
		_, err := r.cluster.Client().Txn(r.t.Context()).Then(puts...).Commit()
		noError(r.t, err)
	}
}

func TestDoAnyFindsTheOnlyFreeNameAmong1024(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	names := numbered("", 1024)
	r.fill(slices.Delete(slices.Clone(names), 700, 701))
	equal(t, "the name", r.begin(byDoAny(names...), etcdlock.WithMaxWait(0)).Name, "700")
}

func TestDoAnyOfFreeNamesCostsTheSameHoweverLongTheList(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.warm()
	r.fill(numbered("", 4))
	for _, n := range []int{20, 1000} {
		mostly(t, func() error {
			before := r.keysRead()
			noError(t, r.DoAny(within(t, soon), numbered("", n), noWork))
			return limited(t, fmt.Sprint("the keys read for a list of ", n), r.keysRead()-before, 8)
		})
	}
}

func TestDoAnyThatAsksOnceTriesAnotherNameAfterALostRace(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	rivals := r.loseFirstRace()
	j := r.begin(byDoAny("x", "y"), etcdlock.WithMaxWait(0))
	equal(t, "its having the rival's name", j.Name == (<-rivals).Grant().Name, false)
}

// loseFirstRace has a rival take the name of the next grant, just before that is sent.
func (r *rig) loseFirstRace() <-chan *etcdlock.Lock {
	var first sync.Once
	rival, won := r.rival(), make(chan *etcdlock.Lock, 1)
	r.interceptFirst(func(_ context.Context, request string, message any) (err error) {
		if request == "Txn" {
			first.Do(func() {
				var lock *etcdlock.Lock
				lock, err = rival.TryAcquire(r.t.Context(), path.Base(string(message.(*pb.TxnRequest).Compare[0].Key)))
				won <- lock
			})
		}
		return err
	})
	return won
}

// The etcd client or a proxy can send a request twice, and show only the answer that refused it.
func TestSecondNameThatALateCopyGivesDoAnyIsSweptAway(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL, RenewEvery: 200 * time.Millisecond})
	rivals := r.loseFirstRace()
	j, rival := r.begin(byDoAny("x", "y")), <-rivals
	noError(t, rival.Release(t.Context()))
	txns := r.sentTxns()
	equal(t, "the late copy's success", r.resend(txns[slices.IndexFunc(txns, isWrite)]), true)
	r.awaitFree(rival.Grant().Name)
	equal(t, "the token's hold on its own name", r.holds(j.Name, j.Token), true)
	noError(t, j.finish())
}

func TestDoAnyWhoseGrantCameTooLateTakesNoOtherNameUntilThatRecordIsGone(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: 2 * time.Second})
	lease := r.warm()
	r.dropKeepalives.Store(true)
	r.intercept(func(ctx context.Context, _ string, message any) error {
		if anyDelete(message) { // The sweep is slower than a new attempt would be.
			task.Sleep(ctx, time.Second)
		}
		return nil
	})
	_, err := shared.Client().KeepAlive(t.Context(), lease) // The record must not just go with its lease.
	noError(t, err)
	_, deliver := r.holdReply(func(message any) bool { return puts(r.key("x"))(message) || puts(r.key("y"))(message) })
	done := later(func() error {
		return r.DoAny(within(t, soon), []string{"x", "y"}, func(context.Context, etcdlock.Grant) error {
			if stored := r.stored(); len(stored) != 1 {
				return fmt.Errorf("the records are %v", stored)
			}
			return nil
		})
	})
	eventually(t, "the lease's deadline", func() bool { return r.Stats().Leases == 0 })
	r.dropKeepalives.Store(false)
	deliver()
	noError(t, done())
}

func TestDoAnyIsASemaphoreWithATokenForEachSlot(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	clients := []*etcdlock.Client{r.Client, r.sibling(), r.sibling()}
	var audit audit
	noError(t, errors.Join(together(12, func(i int) (err error) {
		for n := 0; n < 4 && err == nil; n++ {
			err = clients[i%3].DoAny(within(t, 2*soon), numbered("slot ", 3), func(ctx context.Context, g etcdlock.Grant) error {
				return audit.hold(ctx, g.Token, g.Name)
			})
		}
		return err
	})...))
	r.awaitEmpty()
}
