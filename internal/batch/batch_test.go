package batch_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/etcdlock/etcdlock/internal/batch"
	"github.com/etcdlock/etcdlock/internal/faketime"
	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/task"
)

const delay, roundTrip, never = 300 * time.Millisecond, 10 * time.Millisecond, time.Hour

// An answer says which attempt gave it, counting from 1, and to which query.
type answer struct{ query, attempt int }

// A fixture is a Batcher with one slot. Its probes are answered at once.
type fixture struct {
	batch.Batcher[int, answer]
	t     *testing.T
	began time.Time
	// script says how long an attempt takes, and how it fails.
	script  func(ctx context.Context, attempt int, queries []int) (time.Duration, error)
	callers sync.WaitGroup

	mu       sync.Mutex
	attempts [][]int
}

func onFakeTime(t *testing.T, test func(*testing.T, *fixture)) {
	t.Helper()
	faketime.Test(t, func(t *testing.T) {
		f := &fixture{t: t, began: time.Now(), script: each(roundTrip)}
		f.Hedger = &hedge.Hedger{Delay: delay, Tasks: new(task.Group), Probe: func(context.Context) error { return nil }}
		f.Send, f.Slots, f.Worth = f.send, 1, 16
		defer func() {
			f.callers.Wait()
			over := time.Now()
			if f.Hedger.Tasks.Wait(); time.Since(over) > 0 {
				t.Errorf("a batch outlived its callers by %v", time.Since(over))
			}
		}()
		test(t, f)
	})
}

func each(d time.Duration) func(context.Context, int, []int) (time.Duration, error) {
	return func(context.Context, int, []int) (time.Duration, error) { return d, nil }
}

func silent(ctx context.Context) error { <-ctx.Done(); return ctx.Err() }

func (f *fixture) send(ctx context.Context, queries []int) ([]answer, error) {
	f.mu.Lock()
	f.attempts = append(f.attempts, queries)
	attempt := len(f.attempts)
	f.mu.Unlock()
	takes, err := f.script(ctx, attempt, queries)
	task.Sleep(ctx, takes)
	answers := make([]answer, len(queries))
	for i, query := range queries {
		answers[i] = answer{query, attempt}
	}
	return answers, cmp.Or(ctx.Err(), err)
}

// sent returns what each attempt carried, once the callers have returned.
func (f *fixture) sent() [][]int {
	f.callers.Wait()
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Clone(f.attempts)
}

func (f *fixture) wantSent(want string) {
	f.t.Helper()
	if sent := fmt.Sprint(f.sent()); sent != want {
		f.t.Fatalf("sent %s; want %s", sent, want)
	}
}

type result struct {
	answer
	unknown bool
	err     error
	at      time.Duration
}

// call starts a caller, whose result is there once the callers have returned.
func (f *fixture) call(query int, patience time.Duration) *result {
	res := new(result)
	f.callers.Go(func() {
		ctx, cancel := context.WithTimeout(f.t.Context(), patience)
		defer cancel()
		res.answer, res.unknown, res.err = f.Do(ctx, time.Now(), query)
		if res.at = time.Since(f.began); res.err == nil && res.query != query {
			f.t.Errorf("query %d got the answer to %d", query, res.query)
		}
	})
	synctest.Wait()
	return res
}

func upTo(n int) (queries []int) {
	for i := range n {
		queries = append(queries, i)
	}
	return queries
}

// submit returns the sizes of the attempts that it took to answer n queries.
func (f *fixture) submit(n int) (sizes []int) {
	f.t.Helper()
	before := len(f.sent())
	answers, err := f.DoAll(f.t.Context(), upTo(n)...)
	if err != nil || !slices.EqualFunc(answers, upTo(n), func(a answer, query int) bool { return a.query == query }) {
		f.t.Fatalf("got %v: %v", answers, err)
	}
	for _, queries := range f.sent()[before:] {
		sizes = append(sizes, len(queries))
	}
	return sizes
}

func TestLoneCallGoesAtOnceAndACallerWhoLeavesFailsNoOther(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		wants := map[*result]result{}
		for i, c := range []struct {
			patience time.Duration
			want     result
		}{
			{never, result{at: roundTrip}},
			{0, result{err: hedge.ErrNoAnswer}},
			{roundTrip / 2, result{err: hedge.ErrNoAnswer, at: roundTrip / 2}},                        // It leaves the queue.
			{roundTrip * 3 / 2, result{err: hedge.ErrNoAnswer, unknown: true, at: roundTrip * 3 / 2}}, // It leaves after being sent.
			{never, result{at: 2 * roundTrip}},
		} {
			wants[f.call(i, c.patience)] = c.want
		}
		f.wantSent("[[0] [3 4]]")
		for got, want := range wants {
			if got.unknown != want.unknown || !errors.Is(got.err, want.err) || got.at != want.at {
				t.Errorf("got %+v; want %+v", *got, want)
			}
		}
	})
}

func TestBatchIsCancelledWhenItsLastCallerLeaves(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.script = each(100 * time.Millisecond)
		f.call(0, never)
		f.call(1, 110*time.Millisecond)
		f.call(2, 120*time.Millisecond)
		f.wantSent("[[0] [1 2]]")
		if f.Hedger.Tasks.Wait(); time.Since(f.began) != 120*time.Millisecond {
			t.Fatalf("the batch ended at %v", time.Since(f.began))
		}
	})
}

func TestOutcomeIsUnknownExactlyWhenAnotherAttemptMayBeApplied(t *testing.T) {
	for name, c := range map[string]struct {
		first, second, patience time.Duration
		failure, then           error // of the first attempt, and of the others
		winner                  int
		unknown                 bool
	}{
		"is answered":              {patience: never, winner: 1},
		"hangs":                    {first: never, patience: never, winner: 2, unknown: true},
		"is slow":                  {first: time.Second, second: never, patience: never, winner: 1, unknown: true},
		"times out":                {failure: rpctypes.ErrTimeout, patience: never, winner: 2, unknown: true},
		"is turned away":           {failure: rpctypes.ErrTooManyRequests, patience: never, winner: 2},
		"is denied":                {failure: rpctypes.ErrPermissionDenied, patience: never},
		"finds no space":           {failure: rpctypes.ErrNoSpace, patience: never, unknown: true},
		"hangs, and one is denied": {first: never, then: rpctypes.ErrPermissionDenied, patience: never, unknown: true},
		"is left":                  {first: never, patience: time.Millisecond, unknown: true},
		"is left later":            {first: never, second: never, patience: time.Second, unknown: true},
		"meets an outage":          {first: never, second: never, patience: never, unknown: true},
	} {
		t.Run(name, func(t *testing.T) {
			onFakeTime(t, func(t *testing.T, f *fixture) {
				f.script = func(_ context.Context, attempt int, queries []int) (time.Duration, error) {
					if queries[0] == 1 {
						return 0, nil
					} else if attempt == 1 {
						return c.first, c.failure
					}
					return c.second, c.then
				}
				got := f.call(0, c.patience)
				attempts := len(f.sent())
				if got.attempt != c.winner || got.unknown != c.unknown || (got.err == nil) != (c.winner > 0) || got.at > min(c.patience, hedge.Timeout) {
					t.Fatalf("got %+v", *got)
				}
				next := f.call(1, never)
				if time.Sleep(time.Minute); len(f.sent()) != attempts+1 || next.at != got.at {
					t.Fatalf("an attempt started after its call had returned, or its slot was kept: %v", f.sent())
				}
			})
		})
	}
}

func TestMissThatAnotherAttemptMayExplainWaitsForIt(t *testing.T) {
	for name, c := range map[string]struct {
		first        time.Duration
		firstMisses  bool
		hit, unknown bool
	}{
		"the other did it":       {first: 550 * time.Millisecond, hit: true},
		"the other missed too":   {first: 550 * time.Millisecond, firstMisses: true},
		"the other never speaks": {first: never, unknown: true},
	} {
		t.Run(name, func(t *testing.T) {
			onFakeTime(t, func(t *testing.T, f *fixture) {
				f.Missed = func(a answer) bool { return a.attempt > 1 || c.firstMisses }
				f.script = func(_ context.Context, attempt int, _ []int) (time.Duration, error) {
					if attempt == 1 {
						return c.first, nil
					}
					return 0, nil
				}
				got := f.call(0, never)
				if f.wantSent("[[0] [0]]"); got.err != nil || f.Missed(got.answer) == c.hit || got.unknown != c.unknown {
					t.Fatalf("got %+v", *got)
				}
			})
		})
	}
}

func TestHedgedAttemptLeavesOutCallersWhoHaveLeft(t *testing.T) {
	onFakeTime(t, func(_ *testing.T, f *fixture) {
		f.script = func(_ context.Context, attempt int, _ []int) (time.Duration, error) {
			if attempt == 2 {
				return never, nil
			}
			return roundTrip, nil
		}
		f.call(0, never)
		f.call(1, 2*roundTrip)
		f.call(2, never)
		f.wantSent("[[0] [1 2] [2]]")
	})
}

func TestBatchesFitEtcdsLimitAndTheirSlots(t *testing.T) {
	for _, c := range []struct {
		queries, size, slots int
		sizes                []int
		roundTrips           time.Duration
	}{
		{queries: 300, size: 1, slots: 1, sizes: []int{48, 126, 126}, roundTrips: 3},
		{queries: 504, size: 1, slots: 4, sizes: []int{126, 126, 126, 126}, roundTrips: 1},
		{queries: 630, size: 1, slots: 4, sizes: []int{126, 126, 126, 126, 126}, roundTrips: 2},
		{queries: 130, size: 1, slots: 4, sizes: []int{4, 126}, roundTrips: 2}, // Four are not worth a slot.
		{queries: 7, size: 32, slots: 1, sizes: []int{1, 3, 3}, roundTrips: 3},
		{queries: 2, size: 200, slots: 1, sizes: []int{1, 1}, roundTrips: 2},
	} {
		onFakeTime(t, func(t *testing.T, f *fixture) {
			f.Slots, f.Size = c.slots, func(int) int { return c.size }
			sizes := f.submit(c.queries)
			if slices.Sort(sizes); !slices.Equal(sizes, c.sizes) || time.Since(f.began) != c.roundTrips*roundTrip {
				t.Fatalf("%+v: sent %v in %v", c, sizes, time.Since(f.began))
			}
		})
	}
}

func TestRejectedRequestFailsNoOtherInItsBatch(t *testing.T) {
	for _, rejection := range []error{rpctypes.ErrLeaseNotFound, rpctypes.ErrPermissionDenied, rpctypes.ErrRequestTooLarge} {
		onFakeTime(t, func(t *testing.T, f *fixture) {
			f.script = func(_ context.Context, _ int, queries []int) (time.Duration, error) {
				if slices.Contains(queries, 5) {
					return roundTrip, rejection
				}
				return roundTrip, nil
			}
			var results []*result
			for query := range 9 {
				results = append(results, f.call(query, never))
			}
			f.callers.Wait()
			for query, got := range results {
				if got.unknown || (got.err != nil) != (query == 5) || query == 5 && !errors.Is(got.err, rejection) ||
					got.at > 3*roundTrip && !hedge.TooLarge(rejection) {
					t.Errorf("%v: query %d got %+v", rejection, query, *got)
				}
			}
		})
	}
}

func TestOutageSplitsNoBatch(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.script = func(context.Context, int, []int) (time.Duration, error) { return 0, rpctypes.ErrTooManyRequests }
		_, err := f.DoAll(t.Context(), upTo(10)...)
		if synctest.Wait(); !errors.Is(err, hedge.ErrUnavailable) || slices.ContainsFunc(f.sent(), func(q []int) bool { return len(q) != 10 }) {
			t.Fatalf("sent %v: %v", f.sent(), err)
		}
	})
}

func TestLowerLimitOnSizeIsLearntAndBelievedForAMinute(t *testing.T) {
	for _, refusal := range []error{rpctypes.ErrTooManyOps, rpctypes.ErrRequestTooLarge} {
		onFakeTime(t, func(t *testing.T, f *fixture) {
			f.script = func(_ context.Context, _ int, queries []int) (time.Duration, error) {
				if len(queries) > 16 {
					return roundTrip, refusal
				}
				return roundTrip, nil
			}
			f.submit(100)
			time.Sleep(59 * time.Second)
			began := time.Now()
			if sizes := f.submit(96); slices.Max(sizes) > 16 || len(sizes) > 10 || time.Since(began) > 2*roundTrip {
				t.Fatalf("%v: sent %v in %v", refusal, sizes, time.Since(began))
			}
			time.Sleep(2 * time.Second)
			if sizes := f.submit(100); sizes[0] != 100 {
				t.Fatalf("%v: a minute later, sent %v", refusal, sizes)
			}
		})
	}
}

func TestCallerDoesNotHangWithABatchOnAnUnresponsiveMember(t *testing.T) {
	for _, holdBack := range []bool{false, true} {
		onFakeTime(t, func(t *testing.T, f *fixture) {
			f.HoldBack = holdBack
			f.script = func(_ context.Context, _ int, queries []int) (time.Duration, error) {
				if queries[0] == 0 {
					return never, nil
				}
				return 0, nil
			}
			f.call(0, never)
			behind := f.call(1, never)
			if f.callers.Wait(); behind.err != nil || behind.unknown || behind.at > delay*3/2 {
				t.Fatalf("holding back is %v; got %+v", holdBack, *behind)
			}
		})
	}
}

func TestWritesStayInTheQueueWhileEtcdIsSilentAndSoTheirOutcomeIsKnown(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.HoldBack, f.Slots, f.script, f.Hedger.Probe = true, 4, each(never), silent
		f.call(0, never)
		time.Sleep(time.Second)
		behind := f.call(1, 3*time.Second)
		if f.wantSent("[[0]]"); behind.unknown || !errors.Is(behind.err, hedge.ErrNoAnswer) {
			t.Fatalf("got %+v", *behind)
		}
	})
}

func TestBurstIsServedInTurnHoweverLongButGivesUpTogetherInAnOutage(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.Size, f.script = func(int) int { return batch.MaxSize }, each(100*time.Millisecond)
		if f.submit(100); time.Since(f.began) != 10*time.Second || !slices.Equal(slices.Concat(f.sent()...), upTo(100)) {
			t.Fatalf("sent %v in %v", f.sent(), time.Since(f.began))
		}
	})
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.Size, f.script, f.Hedger.Probe = func(int) int { return batch.MaxSize }, each(never), silent
		var results []*result
		for query := range 100 {
			results = append(results, f.call(query, never))
		}
		f.callers.Wait()
		for _, got := range results {
			if !errors.Is(got.err, hedge.ErrUnavailable) || got.at != 5*time.Second {
				t.Fatalf("got %+v", *got)
			}
		}
	})
}

func TestCallersValuesGoOnlyWithARequestThatTravelsAlone(t *testing.T) {
	type traceKey struct{}
	for callers := 1; callers <= 3; callers++ { // The first goes at once, and the others from the queue.
		onFakeTime(t, func(t *testing.T, f *fixture) {
			f.script = func(ctx context.Context, _ int, queries []int) (time.Duration, error) {
				if trace, ok := ctx.Value(traceKey{}).(int); ok != (len(queries) == 1) || ok && trace != queries[0] {
					t.Errorf("%v went with the trace %v", queries, ctx.Value(traceKey{}))
				}
				return roundTrip, nil
			}
			for query := range callers {
				f.callers.Go(func() { _, _, _ = f.Do(context.WithValue(t.Context(), traceKey{}, query), time.Now(), query) })
				synctest.Wait()
			}
			f.wantSent([]string{"[[0]]", "[[0] [1]]", "[[0] [1 2]]"}[callers-1])
		})
	}
}

func TestRequestThatGaveUpInTheQueueIsNeverSent(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.HoldBack, f.script, f.Hedger.Probe = true, each(never), silent
		time.Sleep(4 * time.Second)
		f.call(0, never)
		if _, unknown, err := f.Do(t.Context(), f.began, 1); unknown || err == nil || time.Since(f.began) != 5*time.Second {
			t.Fatalf("got %v, %v after %v", unknown, err, time.Since(f.began))
		}
		time.Sleep(time.Minute)
		f.wantSent("[[0]]")
	})
}

func TestSecondAttemptThatAlsoTookEffectLeavesTheOutcomeUnknown(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.script = each(0)
		f.Send = func(ctx context.Context, queries []int) ([]answer, error) {
			answers, err := f.send(ctx, queries)
			if answers[0].attempt == 1 { // Its answer comes just as it is cancelled.
				<-ctx.Done()
			}
			return answers, err
		}
		if got, unknown, err := f.Do(t.Context(), time.Now(), 0); got.attempt != 2 || !unknown || err != nil {
			t.Fatalf("got %+v, %v, %v", got, unknown, err)
		}
	})
}

func TestSmallBatchesGetAtMost64Slots(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.script = func(_ context.Context, _ int, queries []int) (time.Duration, error) {
			if len(queries) > 1 {
				return 0, rpctypes.ErrTooManyOps
			}
			return roundTrip, nil
		}
		f.submit(2)
		f.submit(64)
		if f.submit(65); time.Since(f.began) != (1+1+2)*roundTrip {
			t.Fatalf("took %v", time.Since(f.began))
		}
	})
}

func TestCallerWhoHasWaitedLongCutsNoOthersTimeShort(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.script, f.Hedger.Probe = each(2*time.Second), silent
		time.Sleep(4 * time.Second)
		f.call(0, never)
		fresh := f.call(1, never)
		_, _, _ = f.Do(t.Context(), f.began, 2)
		if f.wantSent("[[0] [1 2]]"); fresh.err != nil {
			t.Fatal(fresh.err)
		}
	})
}

func TestBurstOfWritesKeepsToItsSlotsWhileEtcdIsSlowForEveryone(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.HoldBack, f.Slots, f.Size = true, 4, func(int) int { return batch.MaxSize }
		f.script, f.Hedger.Probe = each(4*time.Second), silent
		for query := range 20 {
			f.call(query, never)
		}
		time.Sleep(3 * time.Second)
		f.mu.Lock()
		defer f.mu.Unlock()
		if len(f.attempts) != 4 {
			t.Errorf("sent %v", f.attempts)
		}
	})
}
