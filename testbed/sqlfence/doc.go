// Package sqlfence tests etcdlock.SQLFence and the manual's recipes for it against SQLite, PostgreSQL, PgBouncer and
// MariaDB. From the testbed folder:
//
//	./with-databases go test -race ./sqlfence
//
// To use servers of your own, set ETCDLOCK_POSTGRES_DSN and ETCDLOCK_MYSQL_DSN to accounts that may create databases.
// Set ETCDLOCK_PGBOUNCER_DSN to a PgBouncer in transaction mode that reaches every database of that PostgreSQL, and an
// account among its stats_users. A server without a DSN is skipped, or fails the tests when CI is true.
package sqlfence
