package etcdlock

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/etcdlock/etcdlock/internal/faketime"
)

func TestSlowOnEventGetsEventsInOrderAndIsToldWhatItMissed(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		const kept = 1 + 65536 // One is in hand.
		gate, delivered, last := make(chan struct{}), 0, Event{}
		q := eventQueue{deliver: func(e Event) {
			if <-gate; e.Held < last.Held {
				t.Errorf("event %d came after %d", e.Held, last.Held)
			}
			delivered, last = delivered+1, e
		}}
		q.add(Event{})
		synctest.Wait()
		for i := range time.Duration(kept + 2) {
			q.add(Event{Held: i})
		}
		close(gate)
		synctest.Wait()
		for i, dropped := range []int{3, 0} {
			q.add(Event{Held: time.Hour})
			if synctest.Wait(); last.Dropped != dropped || delivered != kept+1+i {
				t.Fatalf("Dropped is %d in event %d", last.Dropped, delivered)
			}
		}
	})
}

func TestCloseGivesQueuedEventsASecondAndTakesNoMore(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		var delivered atomic.Int64
		q := eventQueue{deliver: func(Event) { time.Sleep(300 * time.Millisecond); delivered.Add(1) }}
		for range 10 {
			q.add(Event{})
		}
		began := time.Now()
		q.close()
		took := time.Since(began)
		q.add(Event{})
		if time.Sleep(time.Minute); took != 1200*time.Millisecond || delivered.Load() != 4 {
			t.Fatalf("closing took %v, and %d events were delivered", took, delivered.Load())
		}
	})
}

func TestOnEventThatClosesCannotHangCloseForOverFiveSeconds(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		var q eventQueue
		began, closed := time.Now(), make(chan struct{})
		q.deliver = func(Event) { q.close(); close(closed) }
		q.add(Event{})
		if <-closed; time.Since(began) > 5*time.Second {
			t.Fatalf("closing took %v", time.Since(began))
		}
	})
}
