package sqlfence

import (
	"context"
	"database/sql"
	"fmt"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/etcdlock/etcdlock"
)

// createTable is the manual's recipe.
func createTable(ctx context.Context, db *sql.DB, fence *etcdlock.SQLFence) error {
	_, err := db.ExecContext(ctx, fence.Schema())
	if err != nil { // Another replica may just have created it.
		_, err = db.ExecContext(ctx, fence.Schema())
	}
	return err
}

func TestReplicasThatStartTogetherCreateTheTable(t *testing.T) {
	eachStore(t, func(t *testing.T, b *bank) {
		for round := range 10 {
			b.useTable(fmt.Sprint("fences_", round))
			var replicas errgroup.Group
			for range holders {
				replicas.Go(func() error {
					if err := createTable(t.Context(), b.db, b.fence); err != nil {
						return err
					}
					return b.transact(b.check("a", 5))
				})
			}
			must(t, replicas.Wait())
			b.wantLargest("a", 5)
		}
	})
}

// This leaves nothing to chance: both replicas have found the table absent when its creator commits.
func TestOnPostgresOneAttemptAtTheTableIsNotEnough(t *testing.T) {
	t.Parallel()
	b := newBank(t, plainPgx, sql.LevelDefault)
	b.useTable("contested")
	creator := b.begin()
	must(t, creator.exec(b.fence.Schema()))
	once, recipe := make(chan error, 1), make(chan error, 1)
	go func() { _, err := b.db.Exec(b.fence.Schema()); once <- err }()
	go func() { recipe <- createTable(t.Context(), b.db, b.fence) }()
	limit := time.Now().Add(30 * time.Second)
	for waiting := 0; waiting < 2; time.Sleep(5 * time.Millisecond) {
		must(t, b.db.QueryRow("SELECT count(*) FROM pg_stat_activity "+
			"WHERE datname = current_database() AND wait_event_type = 'Lock'").Scan(&waiting))
		if time.Now().After(limit) {
			t.Fatalf("%d replicas wait for the creator, want 2", waiting)
		}
	}
	must(t, creator.Commit())
	if err := <-once; errorCode(err) != "23505" {
		t.Errorf("one attempt got %v, want a unique violation", err)
	}
	must(t, <-recipe)
}
