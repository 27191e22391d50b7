package task_test

import (
	"context"
	"testing"
	"time"

	"github.com/etcdlock/etcdlock/internal/faketime"
	"github.com/etcdlock/etcdlock/internal/task"
)

func TestWaitOutlastsTasksThatStartDuringItAndCanBeRepeated(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		var g task.Group
		g.Wait()
		for range 2 {
			began := time.Now()
			g.Go(func() {
				time.Sleep(time.Second)
				g.Go(func() { time.Sleep(time.Second) })
			})
			go g.Wait() // Every waiter is woken.
			if g.Wait(); time.Since(began) != 2*time.Second {
				t.Fatalf("waited %v", time.Since(began))
			}
		}
	})
}

func TestBackoffDoublesUpToItsLimitAndNeverStops(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		pauses := task.Backoff(10*time.Millisecond, time.Second)
		for i := range 20 {
			want := min(10*time.Millisecond<<i, time.Second)
			if pause := pauses.NextBackOff(); pause < want/2 || pause > want*3/2+1 {
				t.Fatalf("pause %d is %v; want about %v", i, pause, want)
			}
			time.Sleep(time.Hour)
		}
	})
}

func TestJitterSpansHalfToOneAndAHalf(t *testing.T) {
	least, most := time.Hour, time.Duration(0)
	for range 1000 {
		d := task.Jitter(10)
		least, most = min(least, d), max(most, d)
	}
	if least != 5 || most != 14 {
		t.Fatalf("from %d to %d", least, most)
	}
}

func TestPausesEndWithTheirTimeOrTheirContext(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 3500*time.Millisecond)
		defer cancel()
		began, done := time.Now(), make(chan struct{})
		want := func(what string, got, want bool, at time.Duration) {
			if got != want || time.Since(began) != at {
				t.Fatalf("%s gave %v at %v", what, got, time.Since(began))
			}
		}
		time.AfterFunc(2500*time.Millisecond, func() { close(done) })
		want("a whole sleep", task.Sleep(ctx, time.Second), true, time.Second)
		want("a wait in vain", task.Await(ctx, done, time.Second), false, 2*time.Second)
		want("a wait", task.Await(ctx, done, time.Second), true, 2500*time.Millisecond)
		want("a sleep cut short", task.Sleep(ctx, time.Hour), false, 3500*time.Millisecond)
		want("a wait cut short", task.Await(ctx, nil, time.Hour), false, 3500*time.Millisecond)
		for range 50 { // A select picks at random among what is ready.
			want("no sleep, too late", task.Sleep(ctx, 0), false, 3500*time.Millisecond)
			want("a wait for what is done", task.Await(ctx, done, 0), true, 3500*time.Millisecond)
		}
	})
}
