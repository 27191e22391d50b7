package recipes

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-co-op/gocron/v2"
	"github.com/google/uuid"
	"github.com/jonboulle/clockwork"

	"github.com/etcdlock/etcdlock"
)

// Each host's scheduler has a fake clock. They strike the hour 50 ms apart, each after the last host's job has ended.
func TestThreeSkewedHostsRunEachTickOnce(t *testing.T) {
	t.Parallel()
	for margin, want := range map[time.Duration]int64{4 * time.Second: 4, 0: 12} {
		t.Run("margin "+margin.String(), func(t *testing.T) {
			t.Parallel()
			var runs atomic.Int64
			ticked := make(chan error, 12)
			clocks := make([]*clockwork.FakeClock, 3)
			for i := range clocks {
				locks := host(t)
				clocks[i] = clockwork.NewFakeClockAt(time.Date(2030, 1, 1, 0, 0, 1, 0, time.UTC))
				scheduler, err := gocron.NewScheduler(gocron.WithClock(clocks[i]), gocron.WithLocation(time.UTC),
					gocron.WithGlobalJobOptions(gocron.WithEventListeners(
						gocron.AfterJobRuns(func(uuid.UUID, string) { ticked <- nil }),
						gocron.AfterJobRunsWithError(func(_ uuid.UUID, _ string, err error) { ticked <- err }))))
				must(t, err)
				t.Cleanup(func() { must(t, scheduler.Shutdown()) })
				must(t, hourly(scheduler, locks, margin, func(context.Context, etcdlock.Token) error {
					runs.Add(1)
					return nil
				}))
				scheduler.Start()
			}
			operator := host(t)
			for range 4 {
				eventually(t, "the last tick's hold ends", func() bool {
					_, err := operator.Inspect(t.Context(), "report")
					return errors.Is(err, etcdlock.ErrNotHeld)
				})
				for _, clock := range clocks {
					must(t, receive(t, background(t, func(ctx context.Context) error { return clock.BlockUntilContext(ctx, 1) })))
					clock.Advance(time.Hour)
					must(t, receive(t, ticked))
					time.Sleep(50 * time.Millisecond)
				}
			}
			equal(t, "runs in 4 ticks", runs.Load(), want)
		})
	}
}
