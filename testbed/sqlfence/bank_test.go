package sqlfence

import (
	"database/sql"
	"errors"
	"strconv"
	"testing"

	"github.com/etcdlock/etcdlock"
)

// A bank is a database with a fence and one balance for it to guard.
type bank struct {
	database
	t       *testing.T
	store   string
	dialect etcdlock.Dialect
	level   sql.IsolationLevel
	fence   *etcdlock.SQLFence
}

func eachStore(t *testing.T, test func(*testing.T, *bank)) {
	t.Parallel()
	for _, s := range stores {
		t.Run(s.name, func(t *testing.T) { test(t, newBank(t, s, sql.LevelDefault)) })
	}
}

func eachStoreAndLevel(t *testing.T, test func(*testing.T, *bank)) {
	t.Parallel()
	for _, s := range stores {
		levels := []sql.IsolationLevel{
			sql.LevelSerializable, sql.LevelRepeatableRead, sql.LevelReadCommitted, sql.LevelReadUncommitted,
		}
		switch s.dialect {
		case etcdlock.SQLite:
			levels = levels[:1]
		case etcdlock.Postgres: // It runs READ UNCOMMITTED as READ COMMITTED.
			levels = levels[:3]
		}
		for _, level := range levels {
			t.Run(s.name+"/"+level.String(), func(t *testing.T) { test(t, newBank(t, s, level)) })
		}
	}
}

func newBank(t *testing.T, s store, level sql.IsolationLevel) *bank {
	b := &bank{t: t, store: s.name, dialect: s.dialect, level: level}
	b.database = s.open(t)
	b.db.SetMaxIdleConns(holders)
	b.useTable("fences")
	b.exec(b.fence.Schema())
	engine := ""
	if s.dialect == etcdlock.MySQL {
		engine = " ENGINE=InnoDB"
	}
	b.exec("CREATE TABLE account (balance BIGINT NOT NULL)" + engine)
	b.exec("INSERT INTO account VALUES (0)")
	return b
}

func (b *bank) useTable(table string) {
	b.t.Helper()
	var err error
	b.fence, err = etcdlock.NewSQLFence(b.dialect, table)
	must(b.t, err)
}

func (b *bank) exec(statement string) {
	b.t.Helper()
	_, err := b.db.ExecContext(b.t.Context(), statement)
	must(b.t, err)
}

func (b *bank) begin() transaction {
	b.t.Helper()
	tx, err := b.start(b.level)
	must(b.t, err)
	b.t.Cleanup(func() { _ = tx.Rollback() })
	return tx
}

// transact runs the steps in one transaction, again after each conflict.
func (b *bank) transact(steps ...func(transaction) error) error {
	attempt := func() error {
		tx, err := b.start(b.level)
		if err != nil {
			return err
		}
		defer func() { _ = tx.Rollback() }()
		for _, step := range steps {
			if err := step(tx); err != nil {
				return err
			}
		}
		return tx.Commit()
	}
	for {
		if err := attempt(); !retryable(err) {
			return err
		}
	}
}

func (b *bank) check(name string, token etcdlock.Token) func(transaction) error {
	return func(tx transaction) error { return tx.check(b.t.Context(), b.fence, name, token) }
}

func read(balance *int64) func(transaction) error {
	return func(tx transaction) error { return tx.query("SELECT balance FROM account", balance) }
}

// deposit writes one more than the balance that was read, and so loses any update made since that read.
func deposit(balance *int64) func(transaction) error {
	return func(tx transaction) error {
		return tx.exec("UPDATE account SET balance = " + strconv.FormatInt(*balance+1, 10))
	}
}

func (b *bank) balance() (balance int64) {
	b.t.Helper()
	must(b.t, b.transact(read(&balance)))
	return balance
}

// wantLargest looks at a name's mark, which must be above 1, through a refusal.
func (b *bank) wantLargest(name string, largest etcdlock.Token) {
	b.t.Helper()
	wantStale(b.t, b.transact(b.check(name, 1)), 1, largest)
}

func wantStale(t *testing.T, err error, token, largest etcdlock.Token) {
	t.Helper()
	want := etcdlock.StaleError{Token: token, Largest: largest}
	if got, ok := errors.AsType[*etcdlock.StaleError](err); !ok || *got != want {
		t.Fatalf("got %v, want %v", err, &want)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
