package etcdlock_test

import (
	"context"
	"database/sql"
	"fmt"
	"log"

	"github.com/etcdlock/etcdlock"
)

func ExampleSQLFence_Check() {
	var (
		ctx   = context.Background()
		locks *etcdlock.Client // from etcdlock.New
		db    *sql.DB          // from sql.Open, with the table of fence.Schema()
	)
	fence, err := etcdlock.NewSQLFence(etcdlock.Postgres, "fences")
	if err != nil {
		log.Fatal(err)
	}
	err = locks.Do(ctx, "account/42", func(ctx context.Context, token etcdlock.Token) error {
		tx, err := db.BeginTx(ctx, nil)
		if err != nil {
			return err
		}
		defer func() { _ = tx.Rollback() }()
		if err := fence.Check(ctx, tx, "account/42", token); err != nil {
			return err // matches ErrStale if the lock has a newer holder
		}
		if _, err := tx.ExecContext(ctx, "UPDATE accounts SET settled = true WHERE id = 42"); err != nil {
			return err
		}
		return tx.Commit()
	})
	if err != nil {
		log.Fatal(err)
	}
}

func ExampleSQLFence_Schema() {
	for _, dialect := range []etcdlock.Dialect{etcdlock.Postgres, etcdlock.MySQL, etcdlock.SQLite} {
		fence, err := etcdlock.NewSQLFence(dialect, "billing.fences")
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(fence.Schema())
	}
	// Output:
	// CREATE TABLE IF NOT EXISTS "billing"."fences" (
	//   name BYTEA NOT NULL PRIMARY KEY,
	//   token BIGINT NOT NULL
	// );
	// CREATE TABLE IF NOT EXISTS `billing`.`fences` (
	//   name VARBINARY(1024) NOT NULL PRIMARY KEY,
	//   token BIGINT NOT NULL
	// ) ENGINE=InnoDB ROW_FORMAT=DYNAMIC;
	// CREATE TABLE IF NOT EXISTS "billing"."fences" (
	//   name BLOB CHECK (typeof(name) = 'blob') NOT NULL PRIMARY KEY,
	//   token BIGINT NOT NULL
	// ) WITHOUT ROWID;
}
