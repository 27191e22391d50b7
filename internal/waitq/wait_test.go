package waitq_test

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/etcdlock/etcdlock/internal/faketime"
	"github.com/etcdlock/etcdlock/internal/store"
	"github.com/etcdlock/etcdlock/internal/waitq"
)

type kvs = []*mvccpb.KeyValue

var (
	a, both = []string{"a"}, []string{"a", "b"}
	held    = &mvccpb.KeyValue{ModRevision: 5}
)

// refusedAt returns a wait for these names that found them held at a revision.
func refusedAt(revision int64, keys []string) *waitq.Wait {
	q, _ := new(waitq.Queues).Join(keys, false)
	w := q.NewWait(time.Now(), time.Time{}, 0)
	w.See(keys, slices.Repeat(kvs{held}, len(keys)), make(kvs, len(keys)), revision, 0)
	return w
}

// hint has a wait take its hints, and returns one.
func hint(w *waitq.Wait) (kv *mvccpb.KeyValue) {
	for _, claim := range w.Claims(true) {
		w.Claimed(claim, store.Outcome{Wrote: true, Revision: 99})
		kv = &mvccpb.KeyValue{Value: []byte(claim.Put[0].Value), ModRevision: 99}
	}
	return kv
}

func TestEarlierWaitTakesTheHintAndLaterOneGivesWay(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		for name, revisions := range map[string][2]int64{"by revision": {15, 16}, "by the clock": {16, 16}} {
			early := refusedAt(revisions[0], a)
			time.Sleep(time.Millisecond)
			late := refusedAt(revisions[1], a)
			early.See(a, kvs{nil}, kvs{hint(late)}, 20, 0)
			if early.GivesWay(a) {
				t.Errorf("%s: the earlier wait gives way", name)
			}
			if late.See(a, kvs{nil}, kvs{hint(early)}, 21, 0); !late.GivesWay(a) || late.Claims(true) != nil {
				t.Errorf("%s: the later wait does not give way", name)
			}
		}
	})
}

func TestRunnerUpThatLeavesANameFreeIsPassedAfterLessThanASecond(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		dead, w := hint(refusedAt(10, a)), refusedAt(20, a)
		w.See(a, kvs{held}, kvs{dead}, 20, 0)
		time.Sleep(time.Minute) // The time that the name was held does not count.
		freed := time.Now()
		for w.See(a, kvs{nil}, kvs{dead}, 21, 0); w.GivesWay(a); w.See(a, kvs{nil}, kvs{dead}, 21, 0) {
			time.Sleep(w.Pause(false))
		}
		var grant store.Change
		if w.Constrain(&grant, a); time.Since(freed) != 800*time.Millisecond || !slices.Equal(grant.Delete, a) {
			t.Errorf("after %v the grant is %+v", time.Since(freed), grant)
		}
	})
}

func TestCallsWithShortLimitsOutwaitAStaleHintTogether(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		const ms = time.Millisecond
		var queues waitq.Queues
		gaveWay := func(ahead *mvccpb.KeyValue) (time.Duration, []string) {
			q, _ := queues.Join(a, false)
			defer q.Leave()
			w := q.NewWait(time.Now(), time.Now().Add(400*ms), 0)
			for w.See(a, kvs{nil}, kvs{ahead}, 21, 0); w.GivesWay(a); w.See(a, kvs{nil}, kvs{ahead}, 21, 0) {
				time.Sleep(w.Pause(false))
			}
			var grant store.Change
			w.Constrain(&grant, a)
			return time.Since(w.Began), grant.Delete
		}
		dead := hint(refusedAt(10, a))
		for i, want := range []time.Duration{300 * ms, 300 * ms, 200 * ms} {
			if took, deleted := gaveWay(dead); took != want || (deleted != nil) != (i == 2) {
				t.Errorf("call %d gave way for %v, and deletes %v", i, took, deleted)
			}
		}
		if took, _ := gaveWay(&mvccpb.KeyValue{Value: dead.Value, ModRevision: 200}); took != 300*ms {
			t.Errorf("a call gave way to a new hint for %v", took)
		}
	})
}

func TestOneStalledReadDoesNotEndAWaitsPatience(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		ahead, w := hint(refusedAt(10, a)), refusedAt(20, a)
		w.Deadline = time.Now().Add(9 * time.Second)
		if w.See(a, kvs{nil}, kvs{ahead}, 21, 2500*time.Millisecond); !w.GivesWay(a) {
			t.Error("with 9 s left it goes before the runner-up")
		}
	})
}

func TestCallStopsGivingWayBeforeItsDeadline(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		ahead, w := hint(refusedAt(10, a)), refusedAt(20, a)
		w.Deadline = time.Now().Add(500 * time.Millisecond)
		for w.See(a, kvs{nil}, kvs{ahead}, 21, 10*time.Millisecond); w.GivesWay(a); {
			time.Sleep(w.Pause(false))
		}
		var grant store.Change
		if w.Constrain(&grant, a); time.Until(w.Deadline) != 140*time.Millisecond || grant.If != nil {
			t.Errorf("with %v left the grant is %+v", time.Until(w.Deadline), grant)
		}
	})
}

func TestCallThatLostAHintLeavesItAloneWhileItIsStuckAndEverLonger(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		w := refusedAt(10, both)
		own := hint(w)
		for round, pause := range []time.Duration{0, time.Second, 3 * time.Second} {
			stuck, next := &mvccpb.KeyValue{ModRevision: int64(100 + round)}, &mvccpb.KeyValue{ModRevision: int64(200 + round)}
			time.Sleep(time.Second)
			if w.See(both, kvs{stuck, held}, kvs{own, nil}, 300, 0); w.Claims(true) != nil {
				t.Fatalf("round %d: it takes the hint again at once", round)
			}
			evicted := time.Now()
			for w.See(both, kvs{next, held}, kvs{own, nil}, 300, 0); hint(w) == nil; {
				time.Sleep(100 * time.Millisecond)
			}
			if time.Since(evicted) != pause {
				t.Errorf("round %d: it paused for %v; want %v", round, time.Since(evicted), pause)
			}
		}
	})
}

func TestWaiterSleepsForMostOfTheTimeUntilItsTurn(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		ahead, w := hint(refusedAt(800, a)), refusedAt(1000, a)
		time.Sleep(100 * time.Millisecond)
		w.See(a, kvs{held}, kvs{ahead}, 1100, 0) // 100 revisions took 100 ms, and the runner-up began 200 before.
		if pause := w.Pause(false); pause != 100*time.Millisecond {
			t.Errorf("it sleeps for %v; want no longer than it has waited", pause)
		}
		time.Sleep(100 * time.Millisecond)
		w.See(a, kvs{held}, kvs{hint(refusedAt(900, a))}, 1200, 0)
		if pause := w.Pause(false); pause != 80*time.Millisecond {
			t.Errorf("100 ms before its turn it sleeps for %v", pause)
		}
	})
}

func TestClientThatStoodInLineWaitsBeforeItAsksAgainUntilItMeetsNobody(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		var queues waitq.Queues
		next := func(record, hint *mvccpb.KeyValue, waited time.Duration) (firstPause time.Duration) {
			q, _ := queues.Join(a, false)
			defer q.Leave()
			w := q.NewWait(time.Now(), time.Time{}, 1000)
			firstPause = w.FirstPause()
			time.Sleep(waited)
			w.See(a, kvs{record}, kvs{hint}, 1100, 5*time.Millisecond)
			w.Granted()
			return firstPause
		}
		const ms = time.Millisecond
		earlier := hint(refusedAt(800, a))
		pauses := []time.Duration{
			next(held, earlier, 200*ms), next(held, nil, 0), next(nil, nil, 0), next(held, earlier, time.Minute), next(held, earlier, time.Minute),
		}
		time.Sleep(101 * ms)
		if pauses = append(pauses, next(nil, nil, 0)); !slices.Equal(pauses, []time.Duration{0, 160 * ms, 120 * ms, 0, 400 * ms, 0}) {
			t.Errorf("the pauses are %v", pauses)
		}
		next(held, earlier, time.Minute)
		q, _ := queues.Join(a, false)
		if pause := q.NewWait(time.Now(), time.Now().Add(150*ms), 1000).FirstPause(); pause != 30*ms {
			t.Errorf("150 ms before its deadline, a call that is 5 ms from etcd pauses for %v", pause)
		}
	})
}

// Holds are shorter than its pauses, so it never sees one holder twice, and later waiters take the hint again and again.
func TestWaiterTakesTheHintOnceItNoLongerSeesEarlierWaiters(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		old, w := hint(refusedAt(10, a)), refusedAt(10_000, a)
		w.See(a, kvs{held}, kvs{old}, 10_000, 0)
		began := time.Now()
		for revision := int64(10_001); w.Claims(true) == nil && time.Since(began) < time.Minute; revision++ {
			time.Sleep(w.Pause(false))
			w.See(a, kvs{{ModRevision: revision}}, kvs{hint(refusedAt(revision, a))}, revision, 0)
		}
		if time.Since(began) > 1400*time.Millisecond {
			t.Errorf("it took no hint for %v", time.Since(began))
		}
	})
}

func TestWaiterWhoseTurnSeemsNearBacksOffWhileNothingChanges(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		ahead, w := hint(refusedAt(8, a)), refusedAt(10, a)
		reads := 0
		for began := time.Now(); time.Since(began) < 10*time.Second; reads++ { // Other users write every 10 ms.
			w.See(a, kvs{held}, kvs{ahead}, 10+int64(time.Since(began)/(10*time.Millisecond)), 0)
			time.Sleep(w.Pause(false))
		}
		if reads > 70 {
			t.Errorf("it read %d times in 10 s", reads)
		}
	})
}

func TestFewOfACrowdWithNoLeaseGoForTheHintEarly(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		var crowd []*waitq.Wait
		for range 1000 {
			crowd = append(crowd, refusedAt(10, a))
		}
		claiming := func() int {
			return len(slices.DeleteFunc(slices.Clone(crowd), func(w *waitq.Wait) bool { return w.Claims(false) == nil }))
		}
		if time.Sleep(100 * time.Millisecond); claiming() > 60 {
			t.Errorf("%d go within 100 ms", claiming())
		}
		if time.Sleep(300 * time.Millisecond); claiming() != len(crowd) {
			t.Errorf("%d go within 400 ms", claiming())
		}
	})
}

func TestQueueServesItsCallersInOrderAndThenGoes(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		var queues waitq.Queues
		var served []int
		for i := range 5 {
			q, behind := queues.Join(a, false)
			if behind != (i > 0) {
				t.Errorf("caller %d is behind: %v", i, behind)
			}
			go func() {
				defer q.Leave()
				if q.Lead(context.Background()) {
					served = append(served, i)
					time.Sleep(time.Second)
					q.Yield()
				}
			}()
			synctest.Wait()
		}
		if time.Sleep(time.Minute); queues.Len() != 0 || !slices.Equal(served, []int{0, 1, 2, 3, 4}) {
			t.Errorf("served %v, and left %d queues", served, queues.Len())
		}
	})
}

func TestCallerBehindTheHeadLeavesAtMostASecondEarlyAndOnlyIfTheHeadWakesTooLate(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		q, _ := new(waitq.Queues).Join(a, false)
		deadline := time.Now().Add(time.Second)
		q.Answered(nil, 1, 5*time.Second)
		for pause, want := range map[time.Duration]bool{0: false, 120 * time.Millisecond: false, 400 * time.Millisecond: true} {
			q.Pausing(pause)
			if at, asleep := q.LastCall(deadline); deadline.Sub(at) != 900*time.Millisecond || asleep != want {
				t.Errorf("in a pause of %v it leaves %v early: %v", pause, deadline.Sub(at), asleep)
			}
		}
	})
}

func TestRequestsThatCallersGaveUpOnStillShowAnOutage(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		q, _ := new(waitq.Queues).Join(a, false)
		for i := range 4 {
			q.Asking()
			time.Sleep(200 * time.Millisecond)
			if overdue, _ := q.Outcome(700 * time.Millisecond); overdue != (i == 3) {
				t.Errorf("request %d is overdue: %v", i, overdue)
			}
		}
		q.Answered(nil, 1, 0)
		if overdue, _ := q.Outcome(0); overdue {
			t.Error("an answer did not end the outage")
		}
	})
}
