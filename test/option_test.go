package test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/etcdlock/etcdlock"
)

func TestMaxWaitEndsWithTheRefusalAndNoContextError(t *testing.T) {
	eachWay(t, func(t *testing.T, take way) {
		r := newRig(t, etcdlock.Config{TTL: longTTL})
		r.warm()
		j := r.rival().begin(byDoAll("x", "y"))
		for _, d := range []time.Duration{0, 1, 100 * time.Millisecond} {
			promptly(t, d+notice, func() time.Duration {
				began := time.Now()
				err := take(within(t, soon), r.Client, noWork, etcdlock.WithMaxWait(d))
				took := time.Since(began)
				if took > time.Second && errors.Is(err, etcdlock.ErrUnavailable) { // A pause used up etcd's time to answer.
					return took
				}
				equal(t, "the token in the way", refusedBy(t, err).Token, j.Token)
				equal(t, "its having waited", took >= d, true)
				return took
			})
		}
	})
}

func TestMaxWaitEndsWithTheOutageAndNoContextError(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.warm()
	r.link.Cut()
	takes := []way{byHand("a"), byDo("b"), byDo("b"), byDoAll("c", "d"), byDoAny("e", "f")}
	promptly(t, 2*time.Second, func() time.Duration {
		began := time.Now()
		for _, err := range together(len(takes), func(i int) error {
			return takes[i](within(t, soon), r.Client, noWork, etcdlock.WithMaxWait(100*time.Millisecond))
		}) {
			isError(t, err, etcdlock.ErrUnavailable)
		}
		return time.Since(began)
	})
	r.link.Heal()
}

func TestMaxWaitHoweverShortGetsAFreeLockAndDoesNotBoundTheWork(t *testing.T) {
	eachWay(t, func(t *testing.T, take way) {
		r := newRig(t, etcdlock.Config{RenewEvery: 200 * time.Millisecond})
		r.warm()
		r.link.Delay(15 * time.Millisecond)
		mostly(t, func() error {
			err := take(t.Context(), r.Client, func(ctx context.Context, _ etcdlock.Grant) error {
				_, bounded := ctx.Deadline()
				equal(t, "the work's having a deadline", bounded, false)
				return ctx.Err()
			}, etcdlock.WithMaxWait(1))
			if err != nil { // A pause can use up etcd's time to answer.
				isError(t, err, etcdlock.ErrUnavailable)
			}
			return err
		})
	})
}

func TestMinHoldKeepsTheNameAfterAnEarlyReleaseAndAnExit(t *testing.T) {
	t.Parallel()
	eachWay(t, func(t *testing.T, take way) {
		r := newRig(t, etcdlock.Config{Holder: "a"})
		j := r.begin(take, etcdlock.WithMinHold(time.Hour), etcdlock.WithNote("why"))
		taken := r.stored()
		noError(t, j.finish())
		equal(t, "the locks held", r.Stats().Held, 0)
		noError(t, r.Close())

		equal(t, "the keys being the same", slices.Equal(r.stored(), taken), true)
		equal(t, "the old token's hold", r.holds(j.Name, j.Token), false)
		record, err := r.rival().Inspect(t.Context(), j.Name)
		noError(t, err)
		equal(t, "the holder and note", record.Grant.Holder+" "+record.Note, "a why")
		if record.ExpiresIn < time.Hour-soon || record.ExpiresIn > time.Hour+time.Second {
			t.Fatalf("the record expires in %v", record.ExpiresIn)
		}
	})
}

func TestMinHoldFreesTheNameAfterItsTimeAndNoSooner(t *testing.T) {
	t.Parallel()
	const d = 2500 * time.Millisecond
	for name, release := range map[string]func(*rig, *etcdlock.Lock){
		"the process exits": func(r *rig, l *etcdlock.Lock) { noError(r.t, errors.Join(l.Release(r.t.Context()), r.Close())) },
		"the release comes after Close": func(r *rig, l *etcdlock.Lock) {
			noError(r.t, errors.Join(r.Close(), l.Release(r.t.Context())))
		},
		"the reply is lost": func(r *rig, l *etcdlock.Lock) {
			r.loseNextReply("Txn")
			noError(r.t, l.Release(r.t.Context()))
		},
		"the move's outcome is unknown": func(r *rig, l *etcdlock.Lock) {
			r.fail(puts(r.key("x")), rpctypes.ErrGRPCNoSpace)
			isError(r.t, l.Release(r.t.Context()), rpctypes.ErrNoSpace)
		},
		"etcd has no space for the move": func(r *rig, l *etcdlock.Lock) {
			r.intercept(func(_ context.Context, request string, _ any) error {
				if request == "LeaseGrant" {
					return rpctypes.ErrGRPCNoSpace
				}
				return nil
			})
			isError(r.t, l.Release(r.t.Context()), rpctypes.ErrNoSpace)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, etcdlock.Config{TTL: longTTL, RenewEvery: often}) // No sweep may take the record either.
			r.warm()
			began := time.Now()
			release(r, r.lock("x", etcdlock.WithMinHold(d)))
			r.awaitEmpty()
			if took := time.Since(began); took < d {
				t.Fatalf("it was free after %v", took)
			}
		})
	}
}

func TestMinHoldOutlastsTheLossOfAnotherName(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL, RenewEvery: often})
	const d = 1500 * time.Millisecond
	began := time.Now()
	j := r.begin(byDoAll("x", "y"), etcdlock.WithMinHold(d))
	r.deleteRecord("x")
	await(t, "the work's context to end", j.ctx.Done())
	isError(t, j.finish(), etcdlock.ErrLost)
	r.awaitEmpty()
	if took := time.Since(began); took < d {
		t.Fatalf("it was free after %v", took)
	}
}

// The lease that the record is moved to lasts at least a second.
func TestMinHoldIsExactWhileTheClientLives(t *testing.T) {
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	const d = 200 * time.Millisecond
	promptly(t, d+2*notice, func() time.Duration {
		began := time.Now()
		noError(t, r.DoAll(t.Context(), []string{"x", "y"}, nothing, etcdlock.WithMinHold(d)))
		r.awaitEmpty()
		return time.Since(began)
	})
	r.costs("Txn Txn", func() { noError(t, r.Do(t.Context(), "x", nothing, etcdlock.WithMinHold(1))) })
}

func TestEndOfAMinHoldLeavesALaterGrantAlone(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	noError(t, r.Do(t.Context(), "x", nothing, etcdlock.WithMinHold(1500*time.Millisecond)))
	r.deleteRecord("x")
	next := r.rival().lock("x")
	var onTime int
	eventually(t, "the delete", func() bool { onTime = slices.IndexFunc(r.sentTxns(), deletes); return onTime >= 0 })
	r.resend(r.sentTxns()[onTime])
	noError(t, next.Release(t.Context()))
}

func TestJobOnThreeHostsRunsOnceInEachMinHold(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	const period = 300 * time.Millisecond
	hosts := []*etcdlock.Client{r.Client, r.sibling(), r.sibling()}
	var lastAsked time.Time
	runs, tick := 0, 0
	eventually(t, "four runs", func() bool {
		asked := time.Now()
		tick++
		err := hosts[tick%3].Do(t.Context(), "job", func(context.Context, etcdlock.Token) error {
			if gap := time.Since(lastAsked); gap < period {
				t.Errorf("it ran again after %v", gap)
			}
			runs, lastAsked = runs+1, asked
			return nil
		}, etcdlock.WithMaxWait(0), etcdlock.WithMinHold(period))
		if err != nil {
			isError(t, err, etcdlock.ErrHeld)
		}
		return runs == 4
	})
}

func TestDetachIsInvalidWithinAMinHold(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{})
	lock := r.lock("x", etcdlock.WithMinHold(time.Hour))
	_, err := lock.Detach()
	isInvalid(t, err, "WithMinHold")
	noError(t, lock.Err())
}

func TestNoteShowsWhyAndSinceWhenAndGoesWithTheLock(t *testing.T) {
	t.Parallel()
	eachWay(t, func(t *testing.T, take way) {
		r := newRig(t, etcdlock.Config{Holder: "a"})
		note, before := " Zoë's  move "+strings.Repeat("n", 242), time.Now().Round(0)
		j := r.begin(take, etcdlock.WithNote(note))
		records := listed(t, r)
		for _, g := range records {
			equal(t, "the record's value and revision", g, etcdlock.Grant{Name: g.Name, Holder: "a", Token: j.Token})
			record, err := r.Inspect(t.Context(), g.Name)
			noError(t, err)
			equal(t, "the note", record.Note, note)
			if record.Since.Before(before) || record.Since.After(time.Now()) {
				t.Fatalf("held since %v, and asked for at %v", record.Since, before)
			}
		}
		equal(t, "the keys for each record", len(r.stored())/len(records), 2)
		noError(t, j.finish())
		equal(t, "the keys", len(r.stored()), 0)
	})
}

func TestNoteCountsOnlyForTheGrantThatWroteIt(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	rival := r.rival()
	inspect := func() etcdlock.Record {
		record, err := r.Inspect(t.Context(), "x")
		noError(t, err)
		return record
	}
	first := r.lock("x", etcdlock.WithNote("first"))
	_, err := rival.TryAcquire(t.Context(), "x", etcdlock.WithNote("refused"))
	isError(t, err, etcdlock.ErrHeld)
	equal(t, "the note", inspect().Note, "first")
	_, err = first.Detach()
	noError(t, err)
	noError(t, rival.Release(t.Context(), first.Grant()))

	plain := rival.lock("x")
	equal(t, "the note of a grant without one", inspect().Note, "")
	equal(t, "its Since", inspect().Since, time.Time{})
	noError(t, plain.Release(t.Context()))

	noError(t, r.etcd.Watcher.Close())
	unaware := r.lock("x", etcdlock.WithNote("lost"))
	r.deleteRecord("x")
	rival.lock("x", etcdlock.WithNote("last"))
	isError(t, unaware.Release(t.Context()), etcdlock.ErrLost)
	equal(t, "the note after the former holder's release", inspect().Note, "last")
}
