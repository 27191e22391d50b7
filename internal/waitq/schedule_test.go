package waitq_test

import (
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/etcdlock/etcdlock/internal/waitq"
)

const ms = time.Millisecond

// A walk takes a Schedule through events, on a clock of its own.
type walk struct {
	waitq.Schedule
	*rand.Rand
	now       time.Time
	roundTrip time.Duration
	revision  int64
	way       waitq.Sighting
	queues    int
}

func newWalk(seed uint64) *walk {
	w := &walk{Rand: rand.New(rand.NewPCG(seed, 0)), now: time.Unix(1e9, 0), queues: 1}
	w.roundTrip = w.upTo(4 * ms)
	return w
}

func forSeeds(t *testing.T, property func(w *walk)) {
	t.Helper()
	for seed := range uint64(100) {
		if property(newWalk(seed)); t.Failed() {
			t.Fatalf("with seed %d", seed)
		}
	}
}

func (w *walk) upTo(d time.Duration) time.Duration { return 1 + time.Duration(w.Int64N(int64(d))) }

func (w *walk) pass(d time.Duration) { w.now = w.now.Add(d) }

func (w *walk) moment() waitq.Moment {
	return waitq.Moment{Now: w.now, Chance: w.Float64(), Queues: w.queues}
}

func (w *walk) pause() time.Duration { at, _ := w.Next(); return max(at.Sub(w.now), 0) }

func (w *walk) looks() bool { _, look := w.Next(); return look }

// ask waits until a request is due, and then for its answer.
func (w *walk) ask() (sent time.Time) {
	w.pass(w.pause())
	sent = w.now
	w.pass(w.roundTrip)
	return sent
}

// rivalTakes changes the grant in the way, without telling the Schedule.
func (w *walk) rivalTakes(rival int) {
	w.revision++
	w.way = waitq.Sighting{Token: w.revision, Rival: int32(rival), Revision: w.revision}
}

func (w *walk) refused() { sent := w.ask(); w.Schedule = w.Refused(w.moment(), sent, w.way) }

func (w *walk) granted() {
	sent := w.ask()
	w.revision++
	w.Schedule = w.Granted(w.moment(), sent, w.revision, true)
}

func (w *walk) released() { w.revision++; w.Schedule = w.Released(w.moment(), w.revision) }

func (w *walk) freed() { w.revision++; w.Schedule = w.Freed(w.moment(), w.revision) }

func (w *walk) differs(s waitq.Schedule) bool { return !reflect.DeepEqual(s, w.Schedule) }

// meet has the queue refused by each of some rivals.
func (w *walk) meet(rivals int) {
	for rival := range rivals {
		w.rivalTakes(rival + 1)
		w.refused()
	}
}

// stand has one grant stay in the way.
func (w *walk) stand(d time.Duration) {
	for until := w.now.Add(d); w.now.Before(until); {
		w.refused()
	}
}

func TestFirstRequestIsAGrantAtOnce(t *testing.T) {
	if w := newWalk(0); w.pause() != 0 || w.looks() || w.Watches() {
		t.Fatalf("pauses for %v; reads is %v, and watches %v", w.pause(), w.looks(), w.Watches())
	}
}

func TestRefusedQueueReadsAgainSoonAndWatchesOnlyAGrantThatStands(t *testing.T) {
	forSeeds(t, func(w *walk) {
		w.meet(1)
		for since := w.now; !w.Watches(); w.refused() {
			if w.pause() < ms || w.pause() > 10*ms || !w.looks() || w.now.Sub(since) >= 15*ms {
				t.Errorf("after %v with no watch, pauses for %v; reads is %v", w.now.Sub(since), w.pause(), w.looks())
				return
			}
		}
		w.stand(5 * time.Second)
		if w.pause() < 300*ms || w.pause() > 900*ms || !w.looks() || !w.Watches() {
			t.Errorf("with a watch, pauses for %v", w.pause())
		}
	})
}

func TestLoneWaiterAsksAtOnceAfterAReleaseButNotAfterOldNews(t *testing.T) {
	forSeeds(t, func(w *walk) {
		w.meet(1)
		w.stand(time.Second)
		if w.differs(w.Freed(w.moment(), w.revision)) || w.differs(w.Taken(w.moment(), waitq.Sighting{Revision: w.revision})) {
			t.Error("old news counts")
		}
		gap := *w
		if gap.Schedule = gap.Freed(w.moment(), 0); gap.pause() != 0 || !gap.looks() {
			t.Errorf("after a gap, pauses for %v; reads is %v", gap.pause(), gap.looks())
		}
		if w.freed(); w.pause() != 0 || w.looks() {
			t.Errorf("after a release, pauses for %v; reads is %v", w.pause(), w.looks())
		}
		if w.refused(); w.pause() != 0 {
			t.Errorf("after a refusal that the news had overtaken, pauses for %v", w.pause())
		}
		w.rivalTakes(1)
		if w.Schedule = w.Taken(w.moment(), w.way); w.pause() < 50*ms {
			t.Errorf("having heard of the next holder, asks in %v", w.pause())
		}
	})
}

func TestLockTakenAgainAndAgainGivesWayEveryThreeSecondsAtACostOfUnderFivePercent(t *testing.T) {
	forSeeds(t, func(w *walk) {
		hold := 5*ms + w.upTo(400*ms)
		began, gaveWay, idle := w.now, w.now, time.Duration(0)
		for w.now.Sub(began) < 20*time.Second {
			w.granted()
			w.pass(hold)
			w.released()
			if pause := w.pause(); pause >= 100*ms { // Enough for a rival 40 ms away to hear and ask.
				gaveWay, idle = w.now, idle+pause
			} else if pause > 0 || w.looks() || w.now.Sub(gaveWay) > 3200*ms {
				t.Errorf("pauses for %v, %v after it last gave way; reads is %v", pause, w.now.Sub(gaveWay), w.looks())
				return
			}
		}
		if idle > w.now.Sub(began)/20 {
			t.Errorf("gave way for %v of %v", idle, w.now.Sub(began))
		}
	})
}

func TestCallerWhoLeavesGapsNeverGivesWay(t *testing.T) {
	forSeeds(t, func(w *walk) {
		for range 20 {
			w.granted()
			w.pass(w.upTo(2 * time.Second))
			if w.released(); w.pause() > 0 {
				t.Errorf("pauses for %v", w.pause())
			}
			w.pass(100 * ms)
		}
	})
}

func TestHolderLetsARivalThatItHasSeenGoFirstAndForgetsOneThatHasGone(t *testing.T) {
	forSeeds(t, func(w *walk) {
		w.meet(1 + w.IntN(3))
		w.granted()
		if w.released(); w.pause() < 2*w.roundTrip || w.pause() > 100*ms {
			t.Errorf("pauses for %v, with round trips of %v", w.pause(), w.roundTrip)
		}
		for range 8 {
			w.granted()
			w.released()
		}
		if w.pause() > 0 || w.looks() {
			t.Errorf("with the rivals gone, pauses for %v; reads is %v", w.pause(), w.looks())
		}
	})
}

func TestNoPauseIsLongerThanASecondOrLeavesNoTimeForAnAnswer(t *testing.T) {
	forSeeds(t, func(w *walk) {
		w.roundTrip = w.upTo(50 * ms)
		w.granted()
		steps := []func(){
			w.refused, w.granted, w.released, w.freed,
			func() { w.meet(w.IntN(10)) },
			func() { w.pass(w.upTo(2 * time.Second)) },
			func() { w.ask(); w.Schedule = w.Unavailable(w.moment()) },
			func() { w.rivalTakes(w.IntN(200)); w.Schedule = w.Taken(w.moment(), w.way) },
		}
		for range 200 {
			steps[w.IntN(len(steps))]()
			left := w.upTo(time.Second)
			if w.pause() > 900*ms || w.pause() > 0 && w.pause()+2*w.roundTrip > left && !w.Hurried(w.now.Add(left)) ||
				w.Hurried(time.Time{}) || w.Hurried(w.now.Add(2*time.Second)) {
				t.Errorf("pauses for %v, with %v left and round trips of %v", w.pause(), left, w.roundTrip)
				return
			}
		}
	})
}

func TestOutageIsPolledByReadsAtGrowingPausesWhateverTheNews(t *testing.T) {
	forSeeds(t, func(w *walk) {
		for i := range 20 {
			w.ask()
			w.Schedule = w.Unavailable(w.moment())
			if !w.looks() {
				t.Error("sends a grant into an outage")
			}
			if w.freed(); w.pause() < 50*ms || i > 6 && w.pause() < 300*ms {
				t.Errorf("pause %d is %v", i, w.pause())
			}
		}
	})
}

func TestThousandsOfQueuesTogetherPollAtMostFourThousandTimesASecond(t *testing.T) {
	forSeeds(t, func(w *walk) {
		w.queues = 50_000
		w.meet(1)
		if w.stand(time.Second); w.pause() < time.Duration(w.queues)*time.Second/4000 {
			t.Errorf("pauses for %v", w.pause())
		}
	})
}

func TestCrowdDoesNotWatchAHotLockAndRetriesLessOften(t *testing.T) {
	forSeeds(t, func(w *walk) {
		if w.meet(64); w.Watches() || !w.looks() || w.pause() < 25*ms {
			t.Errorf("pauses for %v; reads is %v, and watches %v", w.pause(), w.looks(), w.Watches())
		}
		if w.stand(2 * time.Second); !w.Watches() {
			t.Error("does not watch a grant that stands")
		}
	})
}

// Only those who ask within two round trips of the first can find the lock free, and so cost etcd a raft entry.
func TestHerdThatHearsOfOneReleaseIsThinnedToAFew(t *testing.T) {
	const roundTrip = 2 * ms
	var pauses []time.Duration
	for seed := range uint64(200) {
		w := newWalk(seed)
		w.roundTrip = roundTrip
		w.meet(64)
		w.stand(time.Second)
		if w.freed(); !w.looks() {
			t.Fatal("sends a grant without reading")
		}
		pauses = append(pauses, w.pause())
	}
	slices.Sort(pauses)
	if racing, _ := slices.BinarySearch(pauses, pauses[0]+2*roundTrip); racing > 20 || pauses[0] > 20*ms {
		t.Fatalf("%d of 200 race, after %v", racing, pauses[0])
	}
}

func TestOwnReleaseCountsOnlyFirstHandAndNotOnceARivalHasTheLock(t *testing.T) {
	forSeeds(t, func(w *walk) {
		w.granted()
		w.revision++
		if w.differs(w.Freed(w.moment(), w.revision)) {
			t.Error("a watch's news of its own release counts, and so it would not give way")
		}
		released := w.revision
		w.meet(1)
		if w.differs(w.Released(w.moment(), released)) {
			t.Error("old news counts")
		}
	})
}
