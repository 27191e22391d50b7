package test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/internal/faketime"
)

// Fence was released as a comparable type.
var _ map[etcdlock.Fence]bool

var errAccess = errors.New("the access failed")

func noAccess(t *testing.T) func() error {
	return func() error { t.Error("an access ran"); return nil }
}

func emptyAccess() error { return nil }

// occupy keeps the fence busy for d, from now. It needs a synctest bubble.
func occupy(t *testing.T, fence *etcdlock.Fence, token etcdlock.Token, d time.Duration) {
	go func() {
		if err := fence.Do(token, func() error { time.Sleep(d); return nil }); err != nil {
			t.Error(err)
		}
	}()
	synctest.Wait()
}

func TestCallerWhoHasLeftNeitherRunsNorRaisesTheMark(t *testing.T) {
	var fence etcdlock.Fence
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	isError(t, fence.DoContext(ended, 9, noAccess(t)), context.Canceled)
	noError(t, fence.Do(5, emptyAccess))
}

func TestCallersStopWaitingForTheFenceWhenTheyLeave(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		var fence etcdlock.Fence
		start := time.Now()
		occupy(t, &fence, 5, time.Minute)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		for _, err := range together(400, func(int) error { return fence.DoContext(ctx, 5, noAccess(t)) }) {
			isError(t, err, context.DeadlineExceeded)
		}
		equal(t, "the time that they waited", time.Since(start), time.Second)
		noError(t, fence.Do(5, emptyAccess))
		equal(t, "the time that the next call waited", time.Since(start), time.Minute)
	})
}

func TestCallerWhoLeavesAsItsTurnComesDoesNotRun(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		var fence etcdlock.Fence
		ctx, cancel := context.WithCancel(t.Context())
		result := make(chan error)
		noError(t, fence.Do(5, func() error {
			go func() { result <- fence.DoContext(unsignalled{ctx}, 5, noAccess(t)) }()
			synctest.Wait()
			cancel()
			return nil
		}))
		isError(t, <-result, context.Canceled)
	})
}

// An unsignalled context always loses the race between its end and the turn.
type unsignalled struct{ context.Context }

func (unsignalled) Done() <-chan struct{} { return nil }

func TestNewHolderWaitsOnlyForTheAccessThatIsRunning(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		var fence etcdlock.Fence
		start := time.Now()
		occupy(t, &fence, 5, time.Minute)
		backlog, next := make(chan []error), make(chan error)
		go func() { backlog <- together(400, func(int) error { return fence.Do(5, noAccess(t)) }) }()
		synctest.Wait()
		go func() {
			next <- fence.Do(6, func() error {
				if waited := time.Since(start); waited != time.Minute {
					t.Errorf("the new holder ran after %v, want a minute", waited)
				}
				return nil
			})
		}()
		synctest.Wait()
		isError(t, fence.Do(5, noAccess(t)), etcdlock.ErrStale)
		equal(t, "the wait for a refusal", time.Since(start), 0)
		noError(t, <-next)
		for _, err := range <-backlog {
			isError(t, err, etcdlock.ErrStale)
		}
	})
}

func TestOneFenceServesSeveralBubbles(t *testing.T) {
	var fence etcdlock.Fence
	for range 2 {
		faketime.Test(t, func(t *testing.T) { noError(t, fence.Do(5, emptyAccess)) })
	}
	noError(t, fence.Do(5, emptyAccess))
}

func TestLargerTokensAreSavedOnceAndBeforeTheirAccess(t *testing.T) {
	var steps []string
	fence := etcdlock.NewFence(5, func(token etcdlock.Token) error {
		steps = append(steps, "save "+token.String())
		return nil
	})
	for _, token := range []etcdlock.Token{4, 5, 7, 7, 6, 8} {
		_ = fence.Do(token, func() error {
			steps = append(steps, "access "+token.String())
			return errAccess
		})
	}
	want := []string{"access 5", "save 7", "access 7", "access 7", "save 8", "access 8"}
	if !slices.Equal(steps, want) {
		t.Errorf("got %q, want %q", steps, want)
	}
}

func TestFailedSaveRunsNoAccessAndIsMadeAgain(t *testing.T) {
	errDisk := errors.New("the disk is full")
	var saves []etcdlock.Token
	fence := etcdlock.NewFence(0, func(token etcdlock.Token) error {
		switch saves = append(saves, token); len(saves) {
		case 1:
			return errDisk
		case 2:
			panic(errDisk)
		}
		return nil
	})
	isError(t, fence.Do(9, noAccess(t)), errDisk)
	// That save may have been applied, so a save of 7 would lower the stored mark.
	isError(t, fence.Do(7, noAccess(t)), etcdlock.ErrStale)
	func() {
		defer func() { _ = recover() }()
		_ = fence.Do(9, noAccess(t))
	}()
	isError(t, fence.Do(9, func() error { return errAccess }), errAccess)
	noError(t, fence.Do(9, emptyAccess))
	if want := []etcdlock.Token{9, 9, 9}; !slices.Equal(saves, want) {
		t.Errorf("saved %v, want %v", saves, want)
	}
}

func TestCallerWhoLeavesDuringTheSaveDoesNotRun(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	fence := etcdlock.NewFence(0, func(etcdlock.Token) error { cancel(); return nil })
	isError(t, fence.DoContext(ctx, 5, noAccess(t)), context.Canceled)
}

// A call is not yet running during its save, so nothing could interrupt it once it had started.
func TestCallThatIsOvertakenDuringItsSaveDoesNotRun(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		fence := etcdlock.NewFence(0, func(etcdlock.Token) error { time.Sleep(time.Second); return nil })
		old := later(func() error { return fence.Do(5, noAccess(t)) })
		synctest.Wait()
		noError(t, fence.Do(6, emptyAccess))
		isError(t, old(), etcdlock.ErrStale)
	})
}

func TestMarkRaisedByACallerWhoLeftIsSavedBeforeItsAccess(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		var saved etcdlock.Token
		fence := etcdlock.NewFence(5, func(token etcdlock.Token) error { saved = token; return nil })
		occupy(t, fence, 5, time.Minute)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		isError(t, fence.DoContext(ctx, 6, noAccess(t)), context.DeadlineExceeded)
		noError(t, fence.Do(6, func() error { equal(t, "the saved token", saved, 6); return nil }))
	})
}

func TestEveryAccessRunsUnderItsOwnSavedToken(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		var saved etcdlock.Token // the fence is the only guard of these
		var saves, accesses int
		fence := etcdlock.NewFence(0, func(token etcdlock.Token) error {
			time.Sleep(3 * time.Millisecond)
			if token < saved {
				t.Errorf("saved %d over %d", token, saved)
			}
			if saves++; saves%3 == 0 {
				return errAccess
			}
			saved = token
			return nil
		})
		together(600, func(i int) error {
			time.Sleep(time.Duration(i) * time.Millisecond)
			token := etcdlock.Token(1 + i/8 + i%3)
			ctx, cancel := context.WithTimeout(t.Context(), time.Duration(i%7)*2*time.Millisecond)
			defer cancel()
			return fence.DoContext(ctx, token, func() error {
				time.Sleep(time.Millisecond)
				if accesses++; saved != token {
					t.Errorf("an access with %d ran with %d saved", token, saved)
				}
				return nil
			})
		})
		if saves < 30 || accesses < 30 {
			t.Errorf("%d saves and %d accesses are too few to show anything", saves, accesses)
		}
	})
}

func TestNewFenceWithoutASaveOrWithADamagedMark(t *testing.T) {
	fence := etcdlock.NewFence(5, nil)
	isError(t, fence.Do(4, noAccess(t)), etcdlock.ErrStale)
	noError(t, fence.Do(6, emptyAccess))
	isError(t, etcdlock.NewFence(-1, nil).Do(6, noAccess(t)), etcdlock.ErrInvalid)
}
