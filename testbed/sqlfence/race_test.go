package sqlfence

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/etcdlock/etcdlock"
)

const holders, rounds = 4, 8

// race has holders read the balance in one transaction and deposit in another. In each round all but one have been
// overtaken without knowing it. It returns how many deposits were acknowledged, and how many holders were refused.
func race(b *bank, guard func(etcdlock.Token) func(transaction) error) (acknowledged, refused int64) {
	var granted, passed, stale atomic.Int64
	for round := range rounds {
		var reading, running sync.WaitGroup
		reading.Add(holders)
		for range holders {
			running.Go(func() {
				token := etcdlock.Token(granted.Add(1))
				var balance int64
				err := b.transact(guard(token), read(&balance))
				reading.Done()
				if round%2 == 0 { // these rounds are sure to overlap; the others are left to chance
					reading.Wait()
				}
				if err == nil {
					err = b.transact(guard(token), deposit(&balance))
				}
				switch {
				case err == nil:
					passed.Add(1)
				case errors.Is(err, etcdlock.ErrStale):
					stale.Add(1)
				default:
					b.t.Error(err)
				}
			})
		}
		running.Wait()
	}
	return passed.Load(), stale.Load()
}

func TestNoUpdateIsLostWithTheFence(t *testing.T) {
	eachStoreAndLevel(t, func(t *testing.T, b *bank) {
		acknowledged, refused := race(b, func(token etcdlock.Token) func(transaction) error {
			return b.check("a", token)
		})
		if got := b.balance(); got != acknowledged {
			t.Errorf("balance is %d after %d deposits", got, acknowledged)
		}
		if acknowledged < rounds || refused == 0 {
			t.Errorf("%d passed and %d were refused; want each round's newest holder to pass, and some refusals", acknowledged, refused)
		}
		t.Logf("%d deposits acknowledged, %d refused", acknowledged, refused)
	})
}

func TestUpdatesAreLostWithoutTheFence(t *testing.T) {
	eachStoreAndLevel(t, func(t *testing.T, b *bank) {
		acknowledged, _ := race(b, func(etcdlock.Token) func(transaction) error {
			return func(transaction) error { return nil }
		})
		lost := acknowledged - b.balance()
		if lost <= 0 {
			t.Error("no update was lost, so the race proves nothing about the fence")
		}
		t.Logf("%d deposits acknowledged, %d lost", acknowledged, lost)
	})
}

// A transaction that waited for the row must see what the one before it wrote, even when no token changed.
func TestTransactionsWithOneTokenTakeTurns(t *testing.T) {
	eachStoreAndLevel(t, func(t *testing.T, b *bank) {
		var running sync.WaitGroup
		for range holders {
			running.Go(func() {
				for range rounds {
					var balance int64
					if err := b.transact(b.check("a", 5), read(&balance), deposit(&balance)); err != nil {
						t.Error(err)
					}
				}
			})
		}
		running.Wait()
		if got := b.balance(); got != holders*rounds {
			t.Errorf("balance is %d after %d deposits", got, holders*rounds)
		}
	})
}

func TestRowIsHeldUntilTheTransactionEnds(t *testing.T) {
	eachStoreAndLevel(t, func(t *testing.T, b *bank) {
		for _, c := range []struct {
			name          string
			first, second etcdlock.Token
			commit        bool
			largest       etcdlock.Token
		}{
			{"new, then stale", 9, 5, true, 9},
			{"new, then larger", 5, 9, true, 9},
			{"new, then rolled back", 9, 5, false, 5},
			{"new, then rolled back", 5, 6, true, 6}, // an old row by now, which the first does not change
		} {
			first := b.begin()
			must(t, b.check(c.name, c.first)(first))
			second := make(chan error, 1)
			go func() { second <- b.transact(b.check(c.name, c.second)) }()
			select {
			case err := <-second:
				t.Fatalf("%v: the second check did not wait: %v", c, err)
			case <-time.After(30 * time.Millisecond):
			}
			if c.commit {
				must(t, first.Commit())
			} else {
				must(t, first.Rollback())
			}
			if err := <-second; c.second < c.largest {
				wantStale(t, err, c.second, c.largest)
			} else {
				must(t, err)
			}
			b.wantLargest(c.name, c.largest)
		}
	})
}

func TestHoldersThatMeetANewNameCommitInTokenOrder(t *testing.T) {
	eachStoreAndLevel(t, func(t *testing.T, b *bank) {
		for round := range rounds {
			name := fmt.Sprint("name/", round)
			var running sync.WaitGroup
			for i := range holders {
				token := int64(round*holders + i + 1)
				running.Go(func() {
					err := b.transact(b.check(name, etcdlock.Token(token)), deposit(&token))
					if err != nil && !errors.Is(err, etcdlock.ErrStale) {
						t.Error(err)
					}
				})
			}
			running.Wait()
			largest := int64((round + 1) * holders)
			b.wantLargest(name, etcdlock.Token(largest))
			if last := b.balance() - 1; last != largest {
				t.Fatalf("token %d wrote after token %d", last, largest)
			}
		}
	})
}

func TestAnOldSnapshotDoesNotHideANewerToken(t *testing.T) {
	eachStoreAndLevel(t, func(t *testing.T, b *bank) {
		if b.dialect == etcdlock.SQLite && b.store != "sqlite" {
			t.Skip("in this mode an open reader keeps every writer out, so it cannot be overtaken")
		}
		must(t, b.transact(b.check("old", 5)))
		for _, name := range []string{"old", "new"} {
			tx := b.begin()
			must(t, read(new(int64))(tx))
			must(t, b.transact(b.check(name, 9)))
			if err := b.check(name, 5)(tx); !retryable(err) {
				wantStale(t, err, 5, 9)
			}
			must(t, tx.Rollback())
		}
	})
}

// A gap lock or a scan would let a holder that pauses in its transaction stop the holders of other names.
func TestOtherNamesDoNotWait(t *testing.T) {
	eachStoreAndLevel(t, func(t *testing.T, b *bank) {
		if b.dialect == etcdlock.SQLite {
			t.Skip("SQLite has one writer at a time")
		}
		ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
		defer cancel()
		for _, token := range []etcdlock.Token{5, 6} { // new rows, then old ones
			paused := b.begin()
			must(t, b.check("b", token)(paused))
			for _, name := range []string{"a", "c"} {
				must(t, b.transact(func(tx transaction) error { return tx.check(ctx, b.fence, name, token) }))
			}
			must(t, paused.Commit())
		}
	})
}
