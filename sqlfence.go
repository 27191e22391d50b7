package etcdlock

import (
	"context"
	"database/sql"
	"encoding/hex"
	"errors"
	"fmt"
	"regexp"
	"strings"
)

// Dialect is the kind of database that holds a [SQLFence]'s table. The zero Dialect is invalid.
type Dialect int

// The dialects, with the versions that have the SQL that the fence uses. Any database/sql driver for them will do.
const (
	Postgres Dialect = iota + 1 // PostgreSQL 9.5 or later
	MySQL                       // MySQL 5.7 or later, or MariaDB 10.2 or later
	SQLite                      // SQLite 3.35 or later
)

// SQLFence guards data in a SQL database. It keeps the largest token of each lock name in a table of the same
// database. Make one with [NewSQLFence]. It holds no connection, and is safe for concurrent use.
type SQLFence struct {
	dialect Dialect
	table   string // quoted
	schema  string
	upsert  string
}

// Each dialect's upsert locks the name's row, making it if need be, and raises its token. A check starts with the upsert,
// since a read cannot lock a row that is not there yet. Starting with a write also takes SQLite's write lock in a
// deferred transaction. Names are stored as bytes, out of reach of any collation, padding, character set or type affinity.
const (
	// upsertPostgres writes the row even for an equal token. Above READ COMMITTED, a transaction takes its snapshot before
	// it waits for the row's lock. PostgreSQL fails that transaction only if the row was written meanwhile. Without the
	// write, the transaction would go on, and read data from before its wait.
	//
	// The name must travel as bytes. As a string it would be read as a bytea literal, in which a backslash is an escape.
	upsertPostgres = "INSERT INTO %s AS fence (name, token) VALUES ($1, $2)" +
		" ON CONFLICT (name) DO UPDATE SET token = GREATEST(fence.token, excluded.token) RETURNING token"
	// upsertMySQL takes the name in hex, because drivers send bytes as text, which the server may convert from the client's
	// character set. The cast is for drivers that quote parameters: MySQL would then compare as text, in which 999 is above
	// 1000, and MariaDB as floating point.
	upsertMySQL = "INSERT INTO %s (name, token) VALUES (UNHEX(?), ?)" +
		" ON DUPLICATE KEY UPDATE token = GREATEST(token, CAST(? AS SIGNED))"
	upsertSQLite = "INSERT INTO %s AS fence (name, token) VALUES (?, ?)" +
		" ON CONFLICT (name) DO UPDATE SET token = max(fence.token, excluded.token) RETURNING token"
)

// PostgreSQL cuts an identifier at 63 bytes without an error, so two longer names could refer to the same table.
var tableName = regexp.MustCompile(`^([A-Za-z_]\w{0,62}\.)?[A-Za-z_]\w{0,62}$`)

// NewSQLFence returns a fence that keeps its tokens in table, which [SQLFence.Schema] creates. It does no I/O.
//
// The table is "name" or "schema.name". Each part is 1 to 63 ASCII letters, digits and underscores, and does not start
// with a digit; anything else is [ErrInvalid]. Reserved words are allowed. Case is treated as the database treats it in
// an unquoted name, so PostgreSQL folds it to lower case.
func NewSQLFence(d Dialect, table string) (*SQLFence, error) {
	if !tableName.MatchString(table) {
		return nil, invalid(fmt.Sprintf("table is %.140q; want name or schema.name, "+
			"each of 1 to 63 ASCII letters, digits and underscores and not starting with a digit", table))
	}
	var upsert, nameType, options string
	switch d {
	case Postgres:
		table, upsert = quoteTable(strings.ToLower(table), `"`), upsertPostgres
		nameType = "BYTEA"
	case MySQL:
		// The server's defaults will not do: MyISAM has no transactions, and older row formats stop keys at 767 bytes.
		table, upsert = quoteTable(table, "`"), upsertMySQL
		nameType, options = "VARBINARY(1024)", " ENGINE=InnoDB ROW_FORMAT=DYNAMIC"
	case SQLite:
		// A BLOB column takes text too, and text never equals bytes: another program could add a second row for a name.
		table, upsert = quoteTable(table, `"`), upsertSQLite
		nameType, options = "BLOB CHECK (typeof(name) = 'blob')", " WITHOUT ROWID"
	default:
		return nil, invalid(fmt.Sprintf("dialect is %d; want Postgres, MySQL or SQLite", d))
	}
	schema := fmt.Sprintf(
		"CREATE TABLE IF NOT EXISTS %s (\n  name %s NOT NULL PRIMARY KEY,\n  token BIGINT NOT NULL\n)%s;",
		table, nameType, options)
	return &SQLFence{dialect: d, table: table, schema: schema, upsert: fmt.Sprintf(upsert, table)}, nil
}

func quoteTable(table, quote string) string {
	return quote + strings.ReplaceAll(table, ".", quote+"."+quote) + quote
}

// Schema returns the statement that creates the fence's table if it is absent. Run it, or copy it into a migration.
// The table's layout is a stored format that later versions keep.
//
// On PostgreSQL the statement can fail when another session is creating the table, though only once that session has
// committed. Replicas that start together should therefore run it a second time if it fails, outside a transaction.
func (f *SQLFence) Schema() string { return f.schema }

// Check stores token as the largest seen for name, or returns a [*StaleError] if a larger token is already stored. An equal
// token passes. The name's row stays locked until tx ends, so the check and the writes of tx commit or roll back together.
//
// Call Check first in tx: what tx read earlier is not fenced, and on MySQL an earlier read fixes the snapshot that
// later reads see. If a later transaction will write data based on what tx reads, call Check in tx too, and commit tx:
// a rollback would discard the stored token. On MySQL, run no DDL in tx, because DDL commits tx and unlocks the row.
//
// On any error, roll tx back. Check does not end tx, so it cannot stop a caller that writes in spite of a refusal. An
// error from the database is wrapped. Run the whole transaction again after a conflict, a deadlock or a lock timeout:
// PostgreSQL's 40001, 40P01 and 55P03, MySQL's and MariaDB's 1020, 1213 and 1205, or SQLITE_BUSY.
func (f *SQLFence) Check(ctx context.Context, tx *sql.Tx, name string, token Token) error {
	if err := f.checkArguments(tx != nil, name, token); err != nil {
		return err
	}
	largest, err := f.raise(ctx, tx, name, int64(token))
	return f.verdict(name, token, largest, err)
}

// raise runs the upsert, and returns the token that the name's row then has.
func (f *SQLFence) raise(ctx context.Context, tx *sql.Tx, name string, token int64) (largest int64, err error) {
	if f.dialect != MySQL {
		err = tx.QueryRowContext(ctx, f.upsert, []byte(name), token).Scan(&largest)
		return largest, err
	}
	key := hex.EncodeToString([]byte(name))
	if _, err := tx.ExecContext(ctx, f.upsert, key, token, token); err != nil {
		return 0, err
	}
	// The token is read back, because the count of affected rows cannot tell an equal token from a stale one. The read is a
	// locking one: a plain read could answer from an old snapshot.
	err = tx.QueryRowContext(ctx, "SELECT token FROM "+f.table+" WHERE name = UNHEX(?) FOR UPDATE", key).Scan(&largest)
	return largest, err
}

// PgxTx is what [CheckPgx] needs of a pgx.Tx, where R is pgx.Row. CheckPgx never calls Rollback. The method is listed so that
// passing a pool or a connection does not compile: outside a transaction the check would commit by itself and guard nothing.
type PgxTx[R interface{ Scan(...any) error }] interface {
	QueryRow(ctx context.Context, sql string, args ...any) R
	Rollback(ctx context.Context) error
}

// CheckPgx is [SQLFence.Check] for a transaction of github.com/jackc/pgx/v5, in any of its query modes. It runs the
// same statement on the same table, so services that use Check and services that use CheckPgx share one fence. The
// dialect of f must be [Postgres].
func CheckPgx[R interface{ Scan(...any) error }](
	ctx context.Context, f *SQLFence, tx PgxTx[R], name string, token Token,
) error {
	if err := f.checkArguments(tx != nil, name, token); err != nil {
		return err
	}
	if f.dialect != Postgres {
		return invalid("the SQLFence is for another database; want one from NewSQLFence(Postgres, table)")
	}
	var largest int64
	err := tx.QueryRow(ctx, f.upsert, []byte(name), int64(token)).Scan(&largest)
	return f.verdict(name, token, largest, err)
}

func (f *SQLFence) checkArguments(haveTx bool, name string, token Token) error {
	if f == nil || f.dialect == 0 {
		return invalid("the SQLFence is not set up; want one from NewSQLFence")
	}
	if !haveTx {
		return invalid("tx is nil; want the transaction that the fence is to guard")
	}
	if err := checkName(name); err != nil {
		return err
	}
	return checkToken(token)
}

// verdict turns the token that the row has after the upsert into the result of a check.
func (f *SQLFence) verdict(name string, token Token, largest int64, err error) error {
	switch {
	case errors.Is(err, sql.ErrNoRows), err == nil && Token(largest) < token:
		// Outside strict mode, MySQL cuts a value to fit a narrow column. ErrNoRows is not wrapped, because callers
		// take it to mean that their own row is absent.
		return fmt.Errorf("etcdlock: table %s did not keep token %d for %q: create it as Schema says",
			f.table, token, name)
	case err != nil:
		return fmt.Errorf("etcdlock: check token %d for %q in table %s: %w", token, name, f.table, err)
	case Token(largest) > token:
		return &StaleError{Token: token, Largest: Token(largest)}
	}
	return nil
}
