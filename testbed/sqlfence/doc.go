// Package sqlfence tests etcdlock.SQLFence against SQLite, PostgreSQL and MariaDB. From the testbed folder:
//
//	./with-databases go test -race ./sqlfence
//
// To use servers of your own, set ETCDLOCK_POSTGRES_DSN and ETCDLOCK_MYSQL_DSN to accounts that may create databases.
// A server without a DSN is skipped, or fails the tests when CI is true.
package sqlfence
