package sqlfence

import (
	"context"
	"database/sql"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/etcdlock/etcdlock"
)

// A transaction is one of database/sql, which Check fences, or one of pgx, which CheckPgx fences.
type transaction interface {
	check(ctx context.Context, fence *etcdlock.SQLFence, name string, token etcdlock.Token) error
	exec(statement string) error
	query(statement string, result *int64) error
	Commit() error
	Rollback() error
}

type sqlTransaction struct{ *sql.Tx }

func startSQL(db *sql.DB) func(sql.IsolationLevel) (transaction, error) {
	return func(level sql.IsolationLevel) (transaction, error) {
		tx, err := db.BeginTx(context.Background(), &sql.TxOptions{Isolation: level})
		return sqlTransaction{tx}, err
	}
}

func (t sqlTransaction) check(ctx context.Context, f *etcdlock.SQLFence, name string, token etcdlock.Token) error {
	return f.Check(ctx, t.Tx, name, token)
}

func (t sqlTransaction) exec(statement string) error {
	_, err := t.Exec(statement)
	return err
}

func (t sqlTransaction) query(statement string, result *int64) error {
	return t.QueryRow(statement).Scan(result)
}

type pgxTransaction struct{ tx pgx.Tx }

func startPgx(pool *pgxpool.Pool) func(sql.IsolationLevel) (transaction, error) {
	return func(level sql.IsolationLevel) (transaction, error) {
		var options pgx.TxOptions
		if level != sql.LevelDefault {
			options.IsoLevel = pgx.TxIsoLevel(strings.ToLower(level.String()))
		}
		tx, err := pool.BeginTx(context.Background(), options)
		return pgxTransaction{tx}, err
	}
}

func (t pgxTransaction) check(ctx context.Context, f *etcdlock.SQLFence, name string, token etcdlock.Token) error {
	return etcdlock.CheckPgx(ctx, f, t.tx, name, token)
}

func (t pgxTransaction) exec(statement string) error {
	_, err := t.tx.Exec(context.Background(), statement)
	return err
}

func (t pgxTransaction) query(statement string, result *int64) error {
	return t.tx.QueryRow(context.Background(), statement).Scan(result)
}

func (t pgxTransaction) Commit() error   { return t.tx.Commit(context.Background()) }
func (t pgxTransaction) Rollback() error { return t.tx.Rollback(context.Background()) }
