package sqlfence

import (
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/stdlib"
	"go.uber.org/goleak"
	"modernc.org/sqlite"
	sqlite3 "modernc.org/sqlite/lib"

	"github.com/etcdlock/etcdlock"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A store is a database and a way of connecting to it. Its open makes an empty database for one test.
type store struct {
	name    string
	dialect etcdlock.Dialect
	open    func(*testing.T) (db *sql.DB, schema string)
}

var stores = []store{
	{"sqlite", etcdlock.SQLite, openSQLite("_pragma=journal_mode(wal)")},
	{"sqlite-immediate", etcdlock.SQLite, openSQLite("_pragma=journal_mode(wal)&_txlock=immediate")},
	{"sqlite-journal-utf16", etcdlock.SQLite, openSQLite("_pragma=encoding('UTF-16')")},
	{"postgres", etcdlock.Postgres, openPostgres("UTF8", pgx.QueryExecModeCacheStatement)},
	{"postgres-simple-latin1", etcdlock.Postgres, openPostgres("LATIN1", pgx.QueryExecModeSimpleProtocol)},
	{"mysql", etcdlock.MySQL, openMySQL("")},
	{"mysql-found-rows", etcdlock.MySQL, openMySQL("clientFoundRows=true")},
	{"mysql-interpolated", etcdlock.MySQL, openMySQL("interpolateParams=true&sql_mode='ANSI,NO_BACKSLASH_ESCAPES'")},
	{"mysql-lax", etcdlock.MySQL,
		openMySQL("sql_mode=''&default_storage_engine=MyISAM&charset=gbk&character_set_connection=latin1")},
}

func openSQLite(params string) func(*testing.T) (*sql.DB, string) {
	return func(t *testing.T) (*sql.DB, string) {
		file := filepath.Join(t.TempDir(), "test.db")
		return connect(t, "sqlite", file+"?_pragma=busy_timeout(60000)&_pragma=synchronous(off)&"+params), "main"
	}
}

func openPostgres(encoding string, mode pgx.QueryExecMode) func(*testing.T) (*sql.DB, string) {
	return func(t *testing.T) (*sql.DB, string) {
		dsn := serverDSN(t, "ETCDLOCK_POSTGRES_DSN")
		cfg, err := pgx.ParseConfig(dsn)
		must(t, err)
		cfg.Database = createDatabase(t, connect(t, "pgx", dsn), "TEMPLATE template0 LOCALE 'C' ENCODING "+encoding)
		cfg.DefaultQueryExecMode = mode
		cfg.RuntimeParams["client_encoding"] = "UTF8"
		db := stdlib.OpenDB(*cfg)
		t.Cleanup(func() { must(t, db.Close()) })
		return db, "public"
	}
}

func openMySQL(params string) func(*testing.T) (*sql.DB, string) {
	return func(t *testing.T) (*sql.DB, string) {
		dsn := serverDSN(t, "ETCDLOCK_MYSQL_DSN")
		cfg, err := mysql.ParseDSN(dsn)
		must(t, err)
		// This collation ignores case, accents and trailing spaces.
		cfg.DBName = createDatabase(t, connect(t, "mysql", dsn), "COLLATE utf8mb4_unicode_ci")
		cfg.ParseTime = true // so that the DSN has a query to add to
		return connect(t, "mysql", cfg.FormatDSN()+"&"+params), cfg.DBName
	}
}

func serverDSN(t *testing.T, variable string) string {
	dsn := os.Getenv(variable)
	if dsn == "" {
		giveUp := t.Skipf
		if ci, _ := strconv.ParseBool(os.Getenv("CI")); ci {
			giveUp = t.Fatalf
		}
		giveUp("%s is not set: run the tests through testbed/with-databases", variable)
	}
	return dsn
}

func connect(t *testing.T, driver, dsn string) *sql.DB {
	db, err := sql.Open(driver, dsn)
	must(t, err)
	t.Cleanup(func() { must(t, db.Close()) })
	return db
}

func createDatabase(t *testing.T, admin *sql.DB, options string) string {
	name := "etcdlock_" + strings.ToLower(rand.Text())
	_, err := admin.ExecContext(t.Context(), "CREATE DATABASE "+name+" "+options)
	must(t, err)
	t.Cleanup(func() {
		_, err := admin.ExecContext(context.Background(), "DROP DATABASE "+name)
		must(t, err)
	})
	return name
}

// conflict reports whether the database asks for the transaction to be run again.
func conflict(err error) bool {
	if e, ok := errors.AsType[*pgconn.PgError](err); ok {
		return e.Code == "40001" || e.Code == "40P01" // serialization failure, deadlock
	}
	if e, ok := errors.AsType[*mysql.MySQLError](err); ok {
		return e.Number == 1020 || e.Number == 1213 // row changed since the snapshot, deadlock
	}
	e, ok := errors.AsType[*sqlite.Error](err)
	return ok && e.Code()&0xff == sqlite3.SQLITE_BUSY
}

// A bank is a database with a fence and one balance for it to guard.
type bank struct {
	t       *testing.T
	store   string
	db      *sql.DB
	dialect etcdlock.Dialect
	schema  string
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
		if s.dialect == etcdlock.SQLite {
			levels = levels[:1]
		}
		for _, level := range levels {
			t.Run(s.name+"/"+level.String(), func(t *testing.T) { test(t, newBank(t, s, level)) })
		}
	}
}

func newBank(t *testing.T, s store, level sql.IsolationLevel) *bank {
	b := &bank{t: t, store: s.name, dialect: s.dialect, level: level}
	b.db, b.schema = s.open(t)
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

func (b *bank) begin() *sql.Tx {
	b.t.Helper()
	tx, err := b.db.BeginTx(context.Background(), &sql.TxOptions{Isolation: b.level})
	must(b.t, err)
	b.t.Cleanup(func() { _ = tx.Rollback() })
	return tx
}

// transact runs the steps in one transaction, again after each conflict.
func (b *bank) transact(steps ...func(*sql.Tx) error) error {
	attempt := func() error {
		tx, err := b.db.BeginTx(context.Background(), &sql.TxOptions{Isolation: b.level})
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
		if err := attempt(); !conflict(err) {
			return err
		}
	}
}

func (b *bank) check(name string, token etcdlock.Token) func(*sql.Tx) error {
	return func(tx *sql.Tx) error { return b.fence.Check(b.t.Context(), tx, name, token) }
}

func read(balance *int64) func(*sql.Tx) error {
	return func(tx *sql.Tx) error { return tx.QueryRow("SELECT balance FROM account").Scan(balance) }
}

// deposit writes one more than the balance that was read, and so loses any update made since that read.
func deposit(balance *int64) func(*sql.Tx) error {
	return func(tx *sql.Tx) error {
		_, err := tx.Exec("UPDATE account SET balance = " + strconv.FormatInt(*balance+1, 10))
		return err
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
