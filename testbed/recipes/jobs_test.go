package recipes

import (
	"context"
	"database/sql"
	"errors"
	"testing"

	"github.com/etcdlock/etcdlock"
)

func inTransaction(ctx context.Context, db *sql.DB, body func(*sql.Tx) error) error {
	tx, err := db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	if err := body(tx); err != nil {
		return errors.Join(err, tx.Rollback())
	}
	return tx.Commit()
}

func move(ctx context.Context, tx *sql.Tx, from, to string, amount int) error {
	_, err := tx.ExecContext(ctx, "UPDATE account SET balance = balance + ?3 * ((name = ?2) - (name = ?1))", from, to, amount)
	return err
}

func TestCrossingTransfersAllFinishAndFenceBothAccounts(t *testing.T) {
	t.Parallel()
	fence, err := etcdlock.NewSQLFence(etcdlock.SQLite, "fences")
	must(t, err)
	db := openDatabase(t, fence.Schema(), "CREATE TABLE account (name, balance)",
		"INSERT INTO account VALUES ('a', 100), ('b', 100)")
	var results []<-chan error
	for _, p := range []struct {
		from, to string
		amount   int
	}{{"a", "b", 3}, {"b", "a", 1}, {"a", "a", 7}} {
		locks := host(t)
		for range 10 {
			results = append(results, background(t, func(ctx context.Context) error {
				return transfer(ctx, locks, db, fence, p.from, p.to, p.amount)
			}))
		}
	}
	for _, result := range results {
		must(t, receive(t, result))
	}

	for _, name := range []string{"a", "b"} { // The account has seen a later holder, and the other has not.
		must(t, inTransaction(t.Context(), db, func(tx *sql.Tx) error { return fence.Check(t.Context(), tx, name, 1<<60) }))
		isError(t, transfer(t.Context(), host(t), db, fence, "a", "b", 50), etcdlock.ErrStale)
		_, err := db.Exec("DELETE FROM fences")
		must(t, err)
	}
	equal(t, "a", queryInt(t, db, "SELECT balance FROM account WHERE name = 'a'"), 80)
	equal(t, "b", queryInt(t, db, "SELECT balance FROM account WHERE name = 'b'"), 120)
}

func TestAFourthExportWaitsForASlot(t *testing.T) {
	t.Parallel()
	taken := make(chan string, 4)
	export := func() *visit {
		locks := host(t)
		return startVisit(t, func(ctx context.Context, work workFunc) error {
			return threeAtATime(ctx, locks, func(ctx context.Context, slot string, token etcdlock.Token) error {
				taken <- slot
				return work(ctx, token)
			})
		})
	}
	first, freed := export().enters(), <-taken
	export().enters()
	export().enters()
	equal(t, "slots in use", len(map[string]bool{freed: true, <-taken: true, <-taken: true}), 3)
	fourth := export().waits()
	first.leaves()
	fourth.enters()
	equal(t, "the fourth's slot", <-taken, freed)
}

func TestOnlyWorkThatALossCutShortIsRetried(t *testing.T) {
	t.Parallel()
	declined := errors.New("declined")
	for name, c := range map[string]struct {
		lose        bool
		first, want error // of the first attempt, and of the call
		attempts    int
	}{
		"finished, then lost": {lose: true, attempts: 1},
		"cut short":           {lose: true, first: context.Canceled, attempts: 2},
		"failed by itself":    {first: declined, want: declined, attempts: 1},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var attempts int
			err := retry(t.Context(), host(t), "payment", func(ctx context.Context, _ etcdlock.Token) error {
				if attempts++; attempts > 1 {
					return nil
				}
				if c.lose {
					takeAway(t, "payment")
					receive(t, ctx.Done())
				}
				return c.first
			})
			isError(t, err, c.want)
			equal(t, "attempts", attempts, c.attempts)
		})
	}
}
