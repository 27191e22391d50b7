package sqlfence

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/etcdlock/etcdlock"
)

// postgres is a way of connecting to PostgreSQL.
type postgres struct {
	mode    pgx.QueryExecMode // pgx's default if zero
	latin1  bool              // the database's encoding, in place of UTF8
	bouncer bool              // through PgBouncer
}

// An api says which kind of transaction a store begins.
type api int

const (
	viaSQL api = iota
	viaPgx
	viaBoth // by turns, as two services that share a fence
)

func (p postgres) store(name string, via api) store {
	return store{name, etcdlock.Postgres, func(t *testing.T) database {
		db, pool := p.open(t)
		var started atomic.Int64
		return database{db, "public", func(level sql.IsolationLevel) (transaction, error) {
			if via == viaSQL || via == viaBoth && started.Add(1)%2 == 0 {
				return startSQL(db)(level)
			}
			return startPgx(pool)(level)
		}}
	}}
}

// open connects to one empty database in both ways.
func (p postgres) open(t *testing.T) (*sql.DB, *pgxpool.Pool) {
	variable := "ETCDLOCK_POSTGRES_DSN"
	if p.bouncer {
		variable = "ETCDLOCK_PGBOUNCER_DSN"
	}
	cfg, err := pgxpool.ParseConfig(serverDSN(t, variable))
	must(t, err)
	cfg.MaxConns = holders
	conn := cfg.ConnConfig
	conn.DefaultQueryExecMode = cmp.Or(p.mode, pgx.QueryExecModeCacheStatement)
	conn.RuntimeParams["client_encoding"] = "UTF8"
	if p.bouncer && p.mode == 0 && !bouncerKeepsPreparedStatements(t) {
		t.Skip("pgx's default mode needs max_prepared_statements, which PgBouncer has from 1.21")
	}
	encoding := "UTF8"
	if p.latin1 {
		encoding = "LATIN1"
	}
	conn.Database = borrowDatabase(t, encoding)

	// Outside a transaction, PgBouncer can send the two halves of this mode's query to different connections.
	sqlConn := *conn
	if p.bouncer && p.mode == pgx.QueryExecModeDescribeExec {
		sqlConn.DefaultQueryExecMode = pgx.QueryExecModeExec
	}
	db := stdlib.OpenDB(sqlConn)
	t.Cleanup(func() { must(t, db.Close()) })
	_, err = db.Exec("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
	must(t, err)
	pool, err := pgxpool.NewWithConfig(context.Background(), cfg)
	must(t, err)
	t.Cleanup(pool.Close)
	return db, pool
}

func bouncerKeepsPreparedStatements(t *testing.T) bool {
	cfg, err := pgx.ParseConfig(serverDSN(t, "ETCDLOCK_PGBOUNCER_DSN"))
	must(t, err)
	cfg.Database, cfg.DefaultQueryExecMode = "pgbouncer", pgx.QueryExecModeSimpleProtocol
	console, err := pgx.ConnectConfig(t.Context(), cfg)
	must(t, err)
	defer console.Close(t.Context())
	rows, _ := console.Query(t.Context(), "SHOW CONFIG") // CollectRows returns the error
	settings, err := pgx.CollectRows(rows, pgx.RowToMap)
	must(t, err)
	for _, setting := range settings {
		if setting["key"] == "max_prepared_statements" {
			return setting["value"] != "0"
		}
	}
	return false
}

// To create a database costs more than most tests do, so tests take turns with a few.
var postgresDatabases = struct {
	sync.Mutex
	idle map[string][]string // by encoding
}{idle: map[string][]string{}}

func borrowDatabase(t *testing.T, encoding string) (name string) {
	dsn, all := serverDSN(t, "ETCDLOCK_POSTGRES_DSN"), &postgresDatabases
	all.Lock()
	defer all.Unlock()
	if idle := all.idle[encoding]; len(idle) > 0 {
		name, all.idle[encoding] = idle[0], idle[1:]
	} else {
		name = databaseName()
		must(t, administer(dsn, "CREATE DATABASE "+name+" TEMPLATE template0 LOCALE 'C' ENCODING "+encoding))
	}
	t.Cleanup(func() {
		all.Lock()
		defer all.Unlock()
		all.idle[encoding] = append(all.idle[encoding], name)
	})
	return name
}

func dropPostgresDatabases() (err error) {
	dsn := os.Getenv("ETCDLOCK_POSTGRES_DSN")
	for _, names := range postgresDatabases.idle {
		for _, name := range names { // FORCE, because PgBouncer keeps its connections
			err = errors.Join(err, administer(dsn, "DROP DATABASE "+name+" WITH (FORCE)"))
		}
	}
	return err
}

func administer(dsn, statement string) error {
	ctx := context.Background()
	conn, err := pgx.Connect(ctx, dsn)
	if err != nil {
		return err
	}
	_, err = conn.Exec(ctx, statement)
	return errors.Join(err, conn.Close(ctx))
}

// Without a transaction the check would commit by itself, and guard nothing.
func TestCheckPgxTakesOnlyTransactions(t *testing.T) {
	for _, c := range []struct {
		value any
		fits  bool
	}{{new(pgxpool.Tx), true}, {new(pgxpool.Pool), false}, {new(pgxpool.Conn), false}, {new(pgx.Conn), false}} {
		if _, fits := c.value.(etcdlock.PgxTx[pgx.Row]); fits != c.fits {
			t.Errorf("%T is a PgxTx: %t, want %t", c.value, fits, c.fits)
		}
	}
}
