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

func TestALeaderStandsAgainAfterALossAndIsFollowed(t *testing.T) {
	t.Parallel()
	follower, routes := host(t), make(chan string, 100)
	following := background(t, func(ctx context.Context) error {
		return follow(ctx, follower, func(address string) { routes <- address })
	})
	equal(t, "the first route", receive(t, routes), "")
	routedTo := func(address string) {
		t.Helper()
		eventually(t, "a route to "+address, func() bool { return receive(t, routes) == address })
	}
	terms := make(chan etcdlock.Token, 100)
	replica := func(address string) (stop func()) {
		locks := host(t)
		ctx, cancel := context.WithCancel(t.Context())
		result := background(t, func(context.Context) error {
			return stand(ctx, locks, address, func(ctx context.Context, token etcdlock.Token) error {
				terms <- token
				<-ctx.Done()
				return ctx.Err()
			})
		})
		return func() { cancel(); isError(t, receive(t, result), context.Canceled) }
	}

	stopA := replica("a:80")
	first := receive(t, terms)
	routedTo("a:80")
	takeAway(t, "leader")
	if second := receive(t, terms); second <= first {
		t.Errorf("token %d came after %d", second, first)
	}
	stopB := replica("b:80")
	stopA()
	routedTo("b:80")
	stopB()
	routedTo("")
	must(t, follower.Close())
	isError(t, receive(t, following), etcdlock.ErrClosed)
}

func TestAFollowerKeepsItsRouteThroughAnOutage(t *testing.T) {
	t.Parallel()
	link, err := shared.Link()
	must(t, err)
	leader, err := host(t).Acquire(t.Context(), "leader", etcdlock.WithHolder("a:80"))
	must(t, err)
	follower, routes := hostOn(t, link.ClientConfig()), make(chan string, 100)
	background(t, func(ctx context.Context) error {
		return follow(ctx, follower, func(address string) { routes <- address })
	})
	equal(t, "the route", receive(t, routes), "a:80")

	link.Cut()
	for range 2 { // By the end of a second call, the follower's own read has failed too.
		_, err := follower.Inspect(t.Context(), "leader")
		isError(t, err, etcdlock.ErrUnavailable)
	}
	link.Heal()
	equal(t, "the next route", receive(t, routes), "a:80")
	must(t, leader.Release(t.Context()))
	equal(t, "the route after the release", receive(t, routes), "")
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

func TestReadersShareAndPassAWaitingWriterWhoThenIsAlone(t *testing.T) {
	t.Parallel()
	readers, writers := host(t), host(t)
	reader := func() *visit {
		return startVisit(t, func(ctx context.Context, work workFunc) error {
			return read(ctx, readers, func(ctx context.Context, seat etcdlock.Grant) error { return work(ctx, seat.Token) })
		})
	}
	early := reader().enters()
	writer := startVisit(t, func(ctx context.Context, work workFunc) error { return write(ctx, writers, work) }).waits()
	late := reader().enters()
	early.leaves()
	writer.waits()
	late.leaves()
	writer.enters()
	last := reader().waits()
	writer.leaves()
	last.enters().leaves()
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
