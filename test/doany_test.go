package test

import (
	"context"
	"errors"
	"path"
	"slices"
	"sync"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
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
	r.costs("Read Txn Txn", func() { noError(t, r.DoAny(t.Context(), numbered("slot ", 3), noWork)) })
	r.costs("Txn Txn", func() { noError(t, r.DoAny(t.Context(), []string{"x", "x"}, noWork)) })

	names := numbered("", 1024)
	for chunk := range slices.Chunk(slices.Delete(slices.Clone(names), 700, 701), 128) {
		var puts []clientv3.Op
		for _, name := range chunk {
			puts = append(puts, clientv3.OpPut(r.key(name), "another"))
		}
		_, err := shared.Client().Txn(t.Context()).Then(puts...).Commit()
		noError(t, err)
	}
	r.costs("Read Read Read Read Read Read Read Read Read Txn Txn", func() {
		noError(t, r.DoAny(within(t, soon), names, func(_ context.Context, g etcdlock.Grant) error {
			equal(t, "the name", g.Name, "700")
			return nil
		}))
	})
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

func TestDoAnyTakesNoSecondNameByALateCopy(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	_, deliver := r.steal(true)
	rivals := r.loseFirstRace()
	raise := r.block("Raise")
	r.interceptFirst(func(context.Context, string, any) error {
		if r.sent("Raise") >= 3 { // By now a call that did not wait for the guard has its second name.
			raise()
		}
		return nil
	})
	j := r.begin(byDoAny("x", "y"))
	noError(t, (<-rivals).Release(t.Context()))
	equal(t, "the late copy's success", deliver(), false)
	equal(t, "the names taken", len(r.stored()), 1)
	noError(t, j.finish())
}

// The etcd client or a proxy can send a request twice, and show only the answer that refused it.
func TestDoAnyTakesNoSecondNameByACopyThatItNeverSaw(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	rivals := r.loseFirstRace()
	r.begin(byDoAny("x", "y"))
	noError(t, (<-rivals).Release(t.Context()))
	for _, txn := range r.sentTxns() {
		r.resend(txn)
	}
	equal(t, "the names taken", len(r.stored()), 1)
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
