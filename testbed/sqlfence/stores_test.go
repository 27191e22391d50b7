package sqlfence

import (
	"crypto/rand"
	"database/sql"
	"errors"
	"log"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5"
	"go.uber.org/goleak"

	"github.com/etcdlock/etcdlock"
)

func TestMain(m *testing.M) {
	code := m.Run()
	gormCache := goleak.IgnoreTopFunction("gorm.io/gorm/internal/lru.NewLRU[...].func1") // GORM cannot stop it.
	if err := errors.Join(dropPostgresDatabases(), goleak.Find(gormCache)); err != nil {
		log.Fatal(err)
	}
	os.Exit(code)
}

// A store is a database and a way of connecting to it. Its open makes an empty database for one test.
type store struct {
	name    string
	dialect etcdlock.Dialect
	open    func(*testing.T) database
}

// A database has connections for setting up, and a way to begin the transactions that are under test.
type database struct {
	db     *sql.DB
	schema string
	start  func(sql.IsolationLevel) (transaction, error)
}

var stores = []store{
	{"sqlite", etcdlock.SQLite, openSQLite("_pragma=journal_mode(wal)")},
	{"sqlite-immediate", etcdlock.SQLite, openSQLite("_pragma=journal_mode(wal)&_txlock=immediate")},
	{"sqlite-journal-utf16", etcdlock.SQLite, openSQLite("_pragma=encoding('UTF-16')")},
	postgres{}.store("postgres", viaSQL),
	postgres{mode: pgx.QueryExecModeSimpleProtocol, latin1: true}.store("postgres-simple-latin1", viaSQL),
	postgres{}.store("pgx-cache-statement", viaPgx),
	postgres{mode: pgx.QueryExecModeCacheDescribe}.store("pgx-cache-describe", viaPgx),
	postgres{mode: pgx.QueryExecModeDescribeExec}.store("pgx-describe-exec", viaPgx),
	postgres{mode: pgx.QueryExecModeExec, latin1: true}.store("pgx-exec-latin1", viaPgx),
	postgres{mode: pgx.QueryExecModeSimpleProtocol}.store("pgx-simple", viaPgx),
	postgres{}.store("pgx-beside-sql", viaBoth),
	postgres{bouncer: true}.store("pgbouncer-cache-statement", viaPgx),
	postgres{bouncer: true, mode: pgx.QueryExecModeCacheDescribe}.store("pgbouncer-cache-describe", viaPgx),
	postgres{bouncer: true, mode: pgx.QueryExecModeDescribeExec}.store("pgbouncer-describe-exec", viaPgx),
	postgres{bouncer: true, mode: pgx.QueryExecModeExec}.store("pgbouncer-exec-beside-sql", viaBoth),
	postgres{bouncer: true, mode: pgx.QueryExecModeSimpleProtocol}.store("pgbouncer-simple", viaPgx),
	{"mysql", etcdlock.MySQL, openMySQL("")},
	snapshotIsolation,
	{"mysql-found-rows", etcdlock.MySQL, openMySQL("clientFoundRows=true")},
	{"mysql-interpolated", etcdlock.MySQL, openMySQL("interpolateParams=true&sql_mode='ANSI,NO_BACKSLASH_ESCAPES'")},
	{"mysql-lax", etcdlock.MySQL,
		openMySQL("sql_mode=''&default_storage_engine=MyISAM&charset=gbk&character_set_connection=latin1")},
}

var snapshotIsolation = store{"mariadb-snapshot-isolation", etcdlock.MySQL, func(t *testing.T) database {
	var version string
	admin := connect(t, "mysql", serverDSN(t, "ETCDLOCK_MYSQL_DSN"))
	must(t, admin.QueryRow("SELECT VERSION()").Scan(&version))
	if !strings.Contains(version, "MariaDB") {
		unavailable(t, "the server is MySQL "+version+", and only MariaDB has innodb_snapshot_isolation")
	}
	return openMySQL("innodb_snapshot_isolation=ON")(t) // an older MariaDB refuses the connection
}}

func openSQLite(params string) func(*testing.T) database {
	return func(t *testing.T) database {
		file := filepath.Join(t.TempDir(), "test.db")
		db := connect(t, "sqlite", file+"?_pragma=busy_timeout(60000)&_pragma=synchronous(off)&"+params)
		return database{db, "main", startSQL(db)}
	}
}

func openMySQL(params string) func(*testing.T) database {
	return func(t *testing.T) database {
		dsn := serverDSN(t, "ETCDLOCK_MYSQL_DSN")
		cfg, err := mysql.ParseDSN(dsn)
		must(t, err)
		admin, name := connect(t, "mysql", dsn), databaseName()
		// This collation ignores case, accents and trailing spaces.
		_, err = admin.Exec("CREATE DATABASE " + name + " COLLATE utf8mb4_unicode_ci")
		must(t, err)
		t.Cleanup(func() {
			_, err := admin.Exec("DROP DATABASE " + name)
			must(t, err)
		})
		cfg.DBName = name
		cfg.ParseTime = true // so that the DSN has a query to add to
		db := connect(t, "mysql", cfg.FormatDSN()+"&"+params)
		return database{db, name, startSQL(db)}
	}
}

func databaseName() string { return "etcdlock_" + strings.ToLower(rand.Text()) }

func serverDSN(t *testing.T, variable string) string {
	dsn := os.Getenv(variable)
	if dsn == "" {
		unavailable(t, variable+" is not set: run the tests through testbed/with-databases")
	}
	return dsn
}

// unavailable skips a test that has no server, but not in CI.
func unavailable(t *testing.T, why string) {
	if ci, _ := strconv.ParseBool(os.Getenv("CI")); ci {
		t.Fatal(why)
	}
	t.Skip(why)
}

func connect(t *testing.T, driver, dsn string) *sql.DB {
	db, err := sql.Open(driver, dsn)
	must(t, err)
	t.Cleanup(func() { must(t, db.Close()) })
	return db
}
