package hedge_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"

	"github.com/etcdlock/etcdlock/internal/faketime"
	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/task"
)

const delay, never = 300 * time.Millisecond, time.Hour

// A fixture is a Hedger whose probes take a set time.
type fixture struct {
	hedge.Hedger
	t                *testing.T
	began            time.Time
	attempts, probes atomic.Int64
}

// onFakeTime runs a test several times, since attempts start at random moments.
func onFakeTime(t *testing.T, probeTakes time.Duration, test func(*testing.T, *fixture)) {
	t.Helper()
	for range 20 {
		faketime.Test(t, func(t *testing.T) {
			f := &fixture{t: t, began: time.Now()}
			f.Delay, f.Tasks = delay, new(task.Group)
			f.Probe = func(ctx context.Context) error {
				f.probes.Add(1)
				return answerAfter(ctx, probeTakes)
			}
			test(t, f)
			over := time.Now()
			if f.Tasks.Wait(); time.Since(over) > 0 {
				t.Fatalf("an attempt or a probe outlived its request by %v", time.Since(over))
			}
		})
	}
}

func answerAfter(ctx context.Context, d time.Duration) error {
	task.Sleep(ctx, d)
	return ctx.Err()
}

// do returns the number of the attempt that won.
func (f *fixture) do(ctx context.Context, attempt func(ctx context.Context, n int64) error) (int64, error) {
	return hedge.Do(ctx, &f.Hedger, time.Now(), func(ctx context.Context) (int64, error) {
		n := f.attempts.Add(1)
		return n, attempt(ctx, n)
	})
}

func each(d time.Duration) func(context.Context, int64) error {
	return func(ctx context.Context, _ int64) error { return answerAfter(ctx, d) }
}

func (f *fixture) took(least, most time.Duration) {
	f.t.Helper()
	if d := time.Since(f.began); d < least || d > most {
		f.t.Fatalf("took %v; want %v to %v", d, least, most)
	}
}

func TestQuickRequestIsOneAttemptAndNoProbe(t *testing.T) {
	onFakeTime(t, 0, func(t *testing.T, f *fixture) {
		_, err := f.do(t.Context(), each(delay/2-1))
		if time.Sleep(time.Minute); err != nil || f.attempts.Load() != 1 || f.probes.Load() != 0 {
			t.Fatalf("%d attempts and %d probes: %v", f.attempts.Load(), f.probes.Load(), err)
		}
	})
}

func TestRequestGetsPastUnresponsiveMembers(t *testing.T) {
	for frozen := int64(1); frozen <= 2; frozen++ {
		onFakeTime(t, time.Millisecond, func(t *testing.T, f *fixture) {
			winner, err := f.do(t.Context(), func(ctx context.Context, n int64) error {
				if n <= frozen {
					return answerAfter(ctx, never)
				}
				return nil
			})
			if err != nil || winner != frozen+1 {
				t.Fatalf("attempt %d won: %v", winner, err)
			}
			f.took(time.Duration(frozen)*delay/2, time.Duration(frozen)*(delay*3/2+5*time.Millisecond))
		})
	}
}

func TestSlowAttemptIsHedgedButNotCancelled(t *testing.T) {
	onFakeTime(t, time.Millisecond, func(t *testing.T, f *fixture) {
		if winner, err := f.do(t.Context(), each(2*time.Second)); err != nil || winner != 1 || f.attempts.Load() < 2 {
			t.Fatalf("attempt %d of %d won: %v", winner, f.attempts.Load(), err)
		}
		f.took(2*time.Second, 2*time.Second)
	})
}

func TestNothingIsHedgedWhileEtcdIsSlowForEveryone(t *testing.T) {
	onFakeTime(t, 2*time.Second, func(t *testing.T, f *fixture) {
		var wg sync.WaitGroup
		for range 50 {
			wg.Go(func() {
				if _, err := f.do(t.Context(), each(2*time.Second)); err != nil {
					t.Error(err)
				}
			})
			time.Sleep(20 * time.Millisecond)
		}
		if wg.Wait(); f.attempts.Load() != 50 {
			t.Fatalf("50 requests made %d attempts", f.attempts.Load())
		}
	})
}

func TestRequestIsHedgedOnceALaterOneIsAnswered(t *testing.T) {
	onFakeTime(t, never, func(t *testing.T, f *fixture) {
		time.AfterFunc(2*time.Second, func() { _, _ = f.do(t.Context(), each(0)) })
		winner, err := f.do(t.Context(), func(ctx context.Context, n int64) error {
			if n == 1 {
				return answerAfter(ctx, never)
			}
			return nil
		})
		if err != nil || winner != 3 {
			t.Fatalf("attempt %d won: %v", winner, err)
		}
		f.took(2*time.Second, 2*time.Second+delay*3/2)
	})
}

func TestWriteThatAReadPassesInABacklogIsNotHedged(t *testing.T) {
	onFakeTime(t, time.Second, func(t *testing.T, f *fixture) {
		// The first probe is answered from 1.15 s on.
		if _, err := f.do(t.Context(), each(1400*time.Millisecond)); err != nil || f.attempts.Load() != 1 {
			t.Fatalf("%d attempts: %v", f.attempts.Load(), err)
		}
	})
}

func TestOutageCostsOneAttemptEachAndSharedProbesThatThinOut(t *testing.T) {
	onFakeTime(t, never, func(t *testing.T, f *fixture) {
		var wg sync.WaitGroup
		for range 50 {
			wg.Go(func() {
				if _, err := f.do(t.Context(), each(never)); !errors.Is(err, hedge.ErrNoAnswer) {
					t.Error(err)
				}
			})
		}
		time.Sleep(2500 * time.Millisecond)
		early := f.probes.Load()
		wg.Wait()
		f.took(5*time.Second, 5*time.Second)
		if late := f.probes.Load() - early; f.attempts.Load() != 50 || early > 12 || late < 1 || late > 4 {
			t.Fatalf("%d attempts, and %d probes and then %d", f.attempts.Load(), early, late)
		}
	})
}

func TestRequestGivesUpAfterFiveSecondsOrOnAPermanentError(t *testing.T) {
	for _, c := range []struct {
		failure, want error
		after         time.Duration
		most          int64 // attempts
	}{
		{context.DeadlineExceeded, hedge.ErrUnavailable, 5 * time.Second, 40},
		{rpctypes.ErrNoLeader, hedge.ErrUnavailable, 5 * time.Second, 40},
		{rpctypes.ErrTooManyRequests, hedge.ErrUnavailable, 5 * time.Second, 40},
		{rpctypes.ErrNoSpace, rpctypes.ErrNoSpace, 0, 1},
		{rpctypes.ErrPermissionDenied, rpctypes.ErrPermissionDenied, 0, 1},
	} {
		onFakeTime(t, 0, func(t *testing.T, f *fixture) {
			_, err := f.do(t.Context(), func(context.Context, int64) error { return c.failure })
			if !errors.Is(err, c.want) || errors.Is(err, context.DeadlineExceeded) ||
				!strings.Contains(err.Error(), c.failure.Error()) || f.attempts.Load() > c.most {
				t.Fatalf("%v became %v after %d attempts", c.failure, err, f.attempts.Load())
			}
			f.took(c.after, c.after)
		})
	}
}

func TestOutdatedAuthIsRetriedButSoonHasItsOwnError(t *testing.T) {
	for _, failures := range []int64{2, 1000} {
		onFakeTime(t, 0, func(t *testing.T, f *fixture) {
			_, err := f.do(t.Context(), func(_ context.Context, n int64) error {
				if n <= failures {
					return rpctypes.ErrAuthOldRevision
				}
				return nil
			})
			if (err == nil) != (failures == 2) || errors.Is(err, hedge.ErrUnavailable) || hedge.Transient(err) {
				t.Fatalf("%d failures gave %v", failures, err)
			}
			f.took(0, 100*time.Millisecond)
		})
	}
}

func TestRefusedAuthTokenIsAnOutageOnlyWithAPassword(t *testing.T) {
	for _, c := range []struct {
		password bool
		refusals int64
		want     error
	}{{false, 1, rpctypes.ErrInvalidAuthToken}, {true, 5, nil}, {true, 1000, hedge.ErrUnavailable}} {
		onFakeTime(t, 0, func(t *testing.T, f *fixture) {
			f.HasPassword = c.password
			_, err := f.do(t.Context(), func(_ context.Context, n int64) error {
				if n <= c.refusals {
					return rpctypes.ErrInvalidAuthToken
				}
				return nil
			})
			if !errors.Is(err, c.want) || err != nil && !strings.Contains(err.Error(), "invalid auth token") {
				t.Fatalf("%+v gave %v", c, err)
			}
		})
	}
}

func TestTimeSpentInAQueueCountsOnlyWhileEtcdWasSilent(t *testing.T) {
	for _, answeredAt := range []time.Duration{0, 3 * time.Second} {
		onFakeTime(t, never, func(t *testing.T, f *fixture) {
			time.AfterFunc(answeredAt, func() { _, _ = f.do(t.Context(), each(0)) })
			time.Sleep(4 * time.Second)
			_, err := hedge.Do(t.Context(), &f.Hedger, f.began, func(ctx context.Context) (int, error) {
				return 0, answerAfter(ctx, never)
			})
			if !errors.Is(err, hedge.ErrNoAnswer) {
				t.Fatal(err)
			}
			f.took(answeredAt+5*time.Second, answeredAt+5*time.Second)
		})
	}
}

func TestCallerWhoLeavesIsAnsweredAtOnceWithNoContextError(t *testing.T) {
	for _, patience := range []time.Duration{time.Millisecond, time.Second} {
		onFakeTime(t, time.Millisecond, func(t *testing.T, f *fixture) {
			ctx, cancel := context.WithTimeout(t.Context(), patience)
			defer cancel()
			if _, err := f.do(ctx, each(never)); !errors.Is(err, hedge.ErrNoAnswer) || errors.Is(err, ctx.Err()) {
				t.Fatal(err)
			}
			f.took(patience, patience)
		})
	}
}

func TestClosedConnectionIsNoOutage(t *testing.T) {
	onFakeTime(t, never, func(t *testing.T, f *fixture) {
		f.Closed = func() bool { return true }
		if _, err := f.do(t.Context(), each(never)); !errors.Is(err, hedge.ErrClosed) || errors.Is(err, hedge.ErrUnavailable) {
			t.Fatal(err)
		}
		f.took(0, delay*3/2)
	})
}

func TestCallersValuesReachEveryRequestButItsMetadataNone(t *testing.T) {
	type traceKey struct{}
	onFakeTime(t, 0, func(t *testing.T, f *fixture) {
		check := func(ctx context.Context) error {
			md, _ := metadata.FromOutgoingContext(ctx)
			if len(md) != 1 || len(md.Get(rpctypes.MetadataRequireLeaderKey)) != 1 || ctx.Value(traceKey{}) == nil {
				t.Errorf("sent with %v, and the trace %v", md, ctx.Value(traceKey{}))
			}
			return ctx.Err()
		}
		f.Probe = check
		ctx := metadata.AppendToOutgoingContext(context.WithValue(t.Context(), traceKey{}, 1), "x-user-name", "Zoë")
		_, err := f.do(ctx, func(ctx context.Context, _ int64) error {
			return errors.Join(check(ctx), answerAfter(ctx, time.Second))
		})
		if err != nil || f.attempts.Load() < 2 {
			t.Fatalf("%d attempts: %v", f.attempts.Load(), err)
		}
	})
}

func TestInconclusiveAnswerWaitsAsLongAgainForTheOtherAttempt(t *testing.T) {
	for _, c := range []struct {
		first       time.Duration
		winner      int64
		least, most time.Duration
	}{
		{550 * time.Millisecond, 1, 550 * time.Millisecond, 550 * time.Millisecond},
		{never, 2, 2 * delay, 4*delay + delay/5},
	} {
		onFakeTime(t, time.Millisecond, func(t *testing.T, f *fixture) {
			winner, err := f.do(t.Context(), func(ctx context.Context, n int64) error {
				if n == 1 {
					return answerAfter(ctx, c.first)
				}
				return hedge.ErrInconclusive
			})
			if err != nil || winner != c.winner || f.attempts.Load() != 2 {
				t.Fatalf("attempt %d of %d won: %v", winner, f.attempts.Load(), err)
			}
			f.took(c.least, c.most)
		})
	}
}

func TestProbesAndAttemptsDoNotTakeTurnsAtTwoMembers(t *testing.T) {
	onFakeTime(t, 0, func(t *testing.T, f *fixture) {
		var calls atomic.Int64
		f.Probe = func(ctx context.Context) error { return answerAfter(ctx, time.Duration(calls.Add(1)%2)*never) }
		if _, err := f.do(t.Context(), func(ctx context.Context, _ int64) error { return f.Probe(ctx) }); err != nil {
			t.Fatal(err)
		}
		f.took(delay, 3*delay)
	})
}

func TestLongOutageCostsAProbeASecondHoweverManyCallersCome(t *testing.T) {
	onFakeTime(t, never, func(t *testing.T, f *fixture) {
		var wg sync.WaitGroup
		defer wg.Wait()
		var early int64
		for i := range 80 {
			if i == 40 {
				early = f.probes.Load()
			}
			wg.Go(func() { _, _ = f.do(t.Context(), each(never)) })
			time.Sleep(250 * time.Millisecond)
		}
		if late := f.probes.Load() - early; late < 5 || late > 11 {
			t.Fatalf("%d probes in the second 10 s", late)
		}
	})
}

func TestWriteThatAnElectionLostIsHedgedAsSoonAsAProbeIsAnswered(t *testing.T) {
	onFakeTime(t, never, func(t *testing.T, f *fixture) {
		f.SawTerm(2)
		f.Probe = func(ctx context.Context) error {
			err := answerAfter(ctx, 1500*time.Millisecond-time.Since(f.began))
			f.SawTerm(3)
			return err
		}
		if _, err := f.do(t.Context(), func(ctx context.Context, n int64) error {
			if n == 1 {
				return answerAfter(ctx, never)
			}
			return nil
		}); err != nil {
			t.Fatal(err)
		}
		f.took(1500*time.Millisecond, 1500*time.Millisecond)
	})
}
