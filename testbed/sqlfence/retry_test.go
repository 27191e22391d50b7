package sqlfence

import (
	"database/sql"
	"errors"
	"fmt"
	"testing"

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5/pgconn"
	"modernc.org/sqlite"
	sqlite3 "modernc.org/sqlite/lib"

	"github.com/etcdlock/etcdlock"
)

// retryable reports whether err is one that the manual names as a reason to run the transaction again.
func retryable(err error) bool {
	switch errorCode(err) {
	case "40001", "40P01", "55P03", "1213", "1205", "1020", "SQLITE_BUSY":
		return true
	}
	return false
}

func errorCode(err error) string {
	if e, ok := errors.AsType[*pgconn.PgError](err); ok {
		return e.Code
	}
	if e, ok := errors.AsType[*mysql.MySQLError](err); ok {
		return fmt.Sprint(e.Number)
	}
	if e, ok := errors.AsType[*sqlite.Error](err); ok && e.Code()&0xff == sqlite3.SQLITE_BUSY {
		return "SQLITE_BUSY"
	}
	return ""
}

var (
	plainSQLite = stores[0]
	plainPgx    = postgres{}.store("pgx", viaPgx)
	plainMySQL  = store{"mysql", etcdlock.MySQL, openMySQL("")}
)

func TestEachRetryableErrorReachesTheCallerAndPassesOnARetry(t *testing.T) {
	t.Parallel()
	overtaken := func(b *bank) error {
		tx := b.begin()
		defer func() { _ = tx.Rollback() }()
		must(b.t, read(new(int64))(tx))
		must(b.t, b.transact(b.check("a", 6)))
		return b.check("a", 7)(tx)
	}
	deadlocked := func(b *bank) error {
		results := make(chan error)
		txs, names := []transaction{b.begin(), b.begin()}, []string{"a", "b"}
		for i, tx := range txs {
			must(b.t, b.check(names[i], 7)(tx))
		}
		for i, tx := range txs {
			go func() {
				err := b.check(names[1-i], 7)(tx)
				_ = tx.Rollback()
				results <- err
			}()
		}
		return errors.Join(<-results, <-results)
	}
	timedOut := func(setting string) func(*bank) error {
		return func(b *bank) error {
			paused, tx := b.begin(), b.begin()
			defer func() { _, _ = paused.Rollback(), tx.Rollback() }()
			must(b.t, b.check("a", 6)(paused))
			must(b.t, tx.exec(setting))
			return b.check("a", 7)(tx)
		}
	}
	for _, c := range []struct {
		code    string
		store   store
		provoke func(*bank) error
	}{
		{"40001", plainPgx, overtaken},
		{"40P01", plainPgx, deadlocked},
		{"55P03", plainPgx, timedOut("SET LOCAL lock_timeout = '10ms'")},
		{"1213", plainMySQL, deadlocked},
		{"1205", plainMySQL, timedOut("SET innodb_lock_wait_timeout = 1")},
		{"1020", snapshotIsolation, overtaken},
		{"SQLITE_BUSY", plainSQLite, overtaken},
	} {
		t.Run(c.code, func(t *testing.T) {
			b := newBank(t, c.store, sql.LevelRepeatableRead)
			must(t, b.transact(b.check("a", 5), b.check("b", 5)))
			if err := c.provoke(b); errorCode(err) != c.code || !retryable(err) || errors.Is(err, etcdlock.ErrStale) {
				t.Fatalf("got %v, want the driver's error %s", err, c.code)
			}
			must(t, b.transact(b.check("a", 7)))
			b.wantLargest("a", 7)
		})
	}
}
