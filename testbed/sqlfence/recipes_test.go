package sqlfence

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	gormpostgres "gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/sqlfence/sqlc/pgxstore"
	"github.com/etcdlock/etcdlock/testbed/sqlfence/sqlc/sqlstore"
)

// The manual's recipes. Each adds 1 to the balance in a fenced transaction, and calls last before it commits.
type recipe func(ctx context.Context, name string, token etcdlock.Token, last func() error) error

func pgxRecipe(fence *etcdlock.SQLFence, pool *pgxpool.Pool) recipe {
	queries := pgxstore.New(pool)
	return func(ctx context.Context, name string, token etcdlock.Token, last func() error) error {
		return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
			if err := etcdlock.CheckPgx(ctx, fence, tx, name, token); err != nil {
				return err
			}
			return errors.Join(queries.WithTx(tx).Deposit(ctx, 1), last())
		})
	}
}

func sqlRecipe(fence *etcdlock.SQLFence, db *sql.DB) recipe {
	queries := sqlstore.New(db)
	return func(ctx context.Context, name string, token etcdlock.Token, last func() error) error {
		tx, err := db.BeginTx(ctx, nil)
		if err != nil {
			return err
		}
		defer func() { _ = tx.Rollback() }()
		if err := fence.Check(ctx, tx, name, token); err != nil {
			return err
		}
		if err := errors.Join(queries.WithTx(tx).Deposit(ctx, 1), last()); err != nil {
			return err
		}
		return tx.Commit()
	}
}

func sqlTx(db *gorm.DB) *sql.Tx {
	for conn := db.Statement.ConnPool; ; {
		prepared, ok := conn.(*gorm.PreparedStmtTX) // with PrepareStmt
		if !ok {
			tx, _ := conn.(*sql.Tx) // nil outside a transaction, which Check refuses
			return tx
		}
		conn = prepared.Tx
	}
}

func gormRecipe(fence *etcdlock.SQLFence, db *gorm.DB, inside *gorm.Session) recipe {
	return func(ctx context.Context, name string, token etcdlock.Token, last func() error) error {
		return db.WithContext(ctx).Transaction(func(tx *gorm.DB) error {
			tx = tx.Session(inside)
			if err := fence.Check(ctx, sqlTx(tx), name, token); err != nil {
				return err
			}
			err := tx.Table("account").Where("TRUE").Update("balance", gorm.Expr("balance + ?", 1)).Error
			return errors.Join(err, last())
		})
	}
}

func openGORM(t *testing.T, db *sql.DB, prepare bool) *gorm.DB {
	orm, err := gorm.Open(gormpostgres.New(gormpostgres.Config{Conn: db}),
		&gorm.Config{PrepareStmt: prepare, Logger: logger.Discard})
	must(t, err)
	return orm
}

func TestRecipesCheckAndWriteInOneTransaction(t *testing.T) {
	t.Parallel()
	recipes := map[string]func(*bank, *pgxpool.Pool) recipe{
		"sqlc on pgx":          func(b *bank, pool *pgxpool.Pool) recipe { return pgxRecipe(b.fence, pool) },
		"sqlc on database/sql": func(b *bank, _ *pgxpool.Pool) recipe { return sqlRecipe(b.fence, b.db) },
	}
	for _, config := range []bool{false, true} {
		for _, session := range []bool{false, true} {
			name := fmt.Sprintf("GORM with PrepareStmt %t in its Config and %t in a Session", config, session)
			recipes[name] = func(b *bank, _ *pgxpool.Pool) recipe {
				orm := openGORM(b.t, b.db, config)
				if err := b.fence.Check(b.t.Context(), sqlTx(orm), "a", 1); !errors.Is(err, etcdlock.ErrInvalid) {
					b.t.Errorf("outside a transaction: got %v, want ErrInvalid", err)
				}
				return gormRecipe(b.fence, orm, &gorm.Session{PrepareStmt: session})
			}
		}
	}
	for what, build := range recipes {
		t.Run(what, func(t *testing.T) {
			db, pool := postgres{}.open(t)
			open := func(*testing.T) database { return database{db, "public", startSQL(db)} }
			b := newBank(t, store{dialect: etcdlock.Postgres, open: open}, sql.LevelDefault)
			const name = `\x61`
			deposit, commit := build(b, pool), func() error { return nil }
			must(t, deposit(t.Context(), name, 5, commit))
			wantStale(t, deposit(t.Context(), name, 4, commit), 4, 5)

			giveUp := errors.New("give up")
			err := deposit(t.Context(), name, 9, func() error {
				if _, err := db.Exec("SELECT FROM fences FOR UPDATE NOWAIT"); errorCode(err) != "55P03" {
					t.Errorf("a rival got %v, want the row held until the transaction ends", err)
				}
				return giveUp
			})
			if !errors.Is(err, giveUp) {
				t.Fatal(err)
			}
			b.wantLargest(name, 5)
			if got := b.balance(); got != 1 {
				t.Errorf("balance is %d, want the first deposit alone", got)
			}
		})
	}
}

// sqlc reads the migrations, so it must be able to parse the statement that is copied into them.
func TestSqlcWasGivenTheFencesSchema(t *testing.T) {
	fence, err := etcdlock.NewSQLFence(etcdlock.Postgres, "fences")
	must(t, err)
	schema, err := os.ReadFile("sqlc/schema.sql")
	must(t, err)
	if !strings.Contains(string(schema), fence.Schema()) {
		t.Errorf("sqlc/schema.sql lacks\n%s", fence.Schema())
	}
}
