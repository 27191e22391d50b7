package recipes

import (
	"context"
	"database/sql"
	"testing"

	"github.com/pressly/goose/v3"

	"github.com/etcdlock/etcdlock"
)

// migrateUnaware never hears of a loss, as with a SessionLocker.
func migrateUnaware(ctx context.Context, locks *etcdlock.Client, provider *goose.Provider) error {
	return locks.Do(ctx, "migrations", func(context.Context, etcdlock.Token) error {
		_, err := provider.Up(ctx)
		return err
	})
}

func TestAMigrationWhoseLockIsFreedIsAppliedOnce(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		migrate func(context.Context, *etcdlock.Client, *goose.Provider) error
		index   bool
		applied int
	}{
		"the recipe":                   {migrate, false, 1},
		"unaware, with a unique index": {migrateUnaware, true, 1},
		"unaware, which is the trap":   {migrateUnaware, false, 2},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db := openDatabase(t, "CREATE TABLE bonus (amount)")
			provider := func(midway func()) *goose.Provider {
				p, err := goose.NewProvider(goose.DialectSQLite3, db, nil, goose.WithGoMigrations(
					goose.NewGoMigration(1, &goose.GoFunc{RunTx: func(_ context.Context, tx *sql.Tx) error {
						midway()
						_, err := tx.Exec("INSERT INTO bonus VALUES (10)")
						return err
					}}, nil)))
				must(t, err)
				return p
			}
			first := host(t)
			err := c.migrate(t.Context(), first, provider(func() {
				if c.index {
					_, err := db.Exec("CREATE UNIQUE INDEX once ON goose_db_version (version_id)")
					must(t, err)
				}
				takeAway(t, "migrations")
				must(t, c.migrate(t.Context(), host(t), provider(func() {})))
				eventually(t, "the first Client hears of its loss", func() bool { return first.Stats().Lost == 1 })
			}))
			isError(t, err, etcdlock.ErrLost)
			equal(t, "times applied", queryInt(t, db, "SELECT count(*) FROM bonus"), c.applied)
		})
	}
}
