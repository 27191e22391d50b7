package sqlfence

import (
	"context"
	"database/sql"
	"encoding/hex"
	"errors"
	"os"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

// settleAccount is the README's first example.
func settleAccount(
	ctx context.Context, etcd *clientv3.Client, db *sql.DB, settle func(context.Context, *sql.Tx) error,
) error {
	fence, err := etcdlock.NewSQLFence(etcdlock.Postgres, "fences") // fence.Schema() is its CREATE TABLE
	if err != nil {
		return err
	}
	locks, err := etcdlock.New(etcd, etcdlock.Config{}) // etcd is your *clientv3.Client
	if err != nil {
		return err
	}
	defer locks.Close()

	return locks.Do(ctx, "account/42", func(ctx context.Context, token etcdlock.Token) error {
		tx, err := db.BeginTx(ctx, nil) // ctx ends if the lock is lost
		if err != nil {
			return err
		}
		defer tx.Rollback() //nolint:errcheck // as in the README
		if err := fence.Check(ctx, tx, "account/42", token); err != nil {
			return err // ErrStale if the database has seen a larger token
		}
		if err := settle(ctx, tx); err != nil {
			return err
		}
		return tx.Commit()
	})
}

func TestReadmeExampleShutsOutAnEarlierHolder(t *testing.T) {
	t.Parallel()
	b := newBank(t, plainPgx, sql.LevelDefault)
	servers, err := cluster.Start(t.Context(), cluster.Config{Members: 1})
	must(t, err)
	defer func() { must(t, servers.Close()) }()
	etcd := servers.Client()
	locks, err := etcdlock.New(etcd, etcdlock.Config{})
	must(t, err)
	defer locks.Close()
	var earlier etcdlock.Token
	must(t, locks.Do(t.Context(), "account/42", func(_ context.Context, token etcdlock.Token) error {
		earlier = token
		return b.transact(b.check("account/42", token))
	}))

	must(t, settleAccount(t.Context(), etcd, b.db, func(ctx context.Context, tx *sql.Tx) error {
		_, err := tx.ExecContext(ctx, "UPDATE account SET balance = 100")
		return err
	}))
	if err := b.transact(b.check("account/42", earlier), deposit(new(int64))); !errors.Is(err, etcdlock.ErrStale) {
		t.Errorf("the earlier holder's write got %v, want ErrStale", err)
	}
	if got := b.balance(); got != 100 {
		t.Errorf("balance is %d, want 100", got)
	}
}

// publishedStatements returns the statements that follow the dialect's comment in the manual.
func publishedStatements(t *testing.T, dialect etcdlock.Dialect) []string {
	manual, err := os.ReadFile("../../docs/fencing.md")
	must(t, err)
	heading := map[etcdlock.Dialect]string{
		etcdlock.Postgres: "\n-- PostgreSQL", etcdlock.MySQL: "\n-- MySQL", etcdlock.SQLite: "\n-- SQLite",
	}[dialect]
	_, text, found := strings.Cut(string(manual), heading)
	if !found {
		t.Fatalf("the manual has no %q", heading)
	}
	_, text, _ = strings.Cut(text, "\n")
	text, _, _ = strings.Cut(text, "\n```")
	text, _, _ = strings.Cut(text, "\n--")
	return strings.Split(strings.TrimSuffix(strings.TrimSpace(text), ";"), ";")
}

// checkAsPublished is a program that knows only the manual.
func checkAsPublished(statements []string, name string, token etcdlock.Token) func(transaction) error {
	return func(t transaction) error {
		tx := t.(sqlTransaction)
		args := []any{[]byte(name), token}
		if len(statements) == 2 {
			args = []any{hex.EncodeToString([]byte(name))}
			if _, err := tx.Exec(statements[0], args[0], token, token); err != nil {
				return err
			}
		}
		var largest etcdlock.Token
		if err := tx.QueryRow(statements[len(statements)-1], args...).Scan(&largest); err != nil {
			return err
		}
		if largest != token {
			return &etcdlock.StaleError{Token: token, Largest: largest}
		}
		return nil
	}
}

func TestPublishedStatementsShareTheFenceWithCheck(t *testing.T) {
	t.Parallel()
	for _, s := range []store{plainSQLite, postgres{}.store("postgres", viaSQL), plainMySQL, snapshotIsolation} {
		t.Run(s.name, func(t *testing.T) {
			const name = `\x61 日`
			b, statements := newBank(t, s, sql.LevelRepeatableRead), publishedStatements(t, s.dialect)
			acknowledged, refused := race(b, func(token etcdlock.Token) func(transaction) error {
				if token%2 == 0 {
					return checkAsPublished(statements, name, token)
				}
				return b.check(name, token)
			})
			if got := b.balance(); got != acknowledged || acknowledged < rounds || refused == 0 {
				t.Errorf("balance is %d after %d deposits and %d refusals", got, acknowledged, refused)
			}
			b.wantLargest(name, holders*rounds)
			must(t, b.transact(b.check(name, 100)))
			wantStale(t, b.transact(checkAsPublished(statements, name, 99)), 99, 100)
		})
	}
}
