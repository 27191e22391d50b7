package etcdlock_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/etcdlock/etcdlock"
)

func ExampleNewFence() {
	var saved etcdlock.Token // A service keeps this beside its data. examples/reindex uses a file.
	save := func(token etcdlock.Token) error {
		saved = token
		return nil
	}
	write := func() error { return nil }

	fence := etcdlock.NewFence(saved, save)
	fmt.Println(fence.Do(34, write))

	fence = etcdlock.NewFence(saved, save) // after a restart
	fmt.Println(fence.Do(33, write))
	// Output:
	// <nil>
	// etcdlock: stale fencing token 33: the resource has accepted 34, so the lock has a newer holder
}

func ExampleFenceHandler() {
	var fence etcdlock.Fence
	index := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusNoContent) })
	server := httptest.NewServer(etcdlock.FenceHandler(func(*http.Request) *etcdlock.Fence { return &fence }, index))
	defer server.Close()

	req, err := http.NewRequest(http.MethodPut, server.URL, nil)
	if err != nil {
		log.Print(err)
		return
	}
	for _, token := range []etcdlock.Token{33, 34, 33} {
		resp, err := etcdlock.SendFenced(server.Client(), req, token)
		switch {
		case errors.Is(err, etcdlock.ErrStale):
			fmt.Println(err)
		case err != nil:
			log.Print(err)
		default:
			fmt.Println(token, resp.Status)
			resp.Body.Close()
		}
	}
	// Output:
	// 33 204 No Content
	// 34 204 No Content
	// etcdlock: stale fencing token 33: the resource has accepted 34, so the lock has a newer holder
}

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

func TestFencingPagePrintsOnlyCodeFromTheseExamples(t *testing.T) {
	unindented := func(path string) string {
		text, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		return regexp.MustCompile(`(?m)^\t+`).ReplaceAllString(string(text), "")
	}
	blocks := regexp.MustCompile("(?s)```go(\n.*?)```").FindAllStringSubmatch(unindented("docs/fencing.md"), -1)
	if len(blocks) == 0 {
		t.Error("docs/fencing.md has no Go code")
	}
	for _, block := range blocks {
		if !strings.Contains(unindented("fencing_example_test.go"), block[1]) {
			t.Errorf("this code is in no example:%s", block[1])
		}
	}
}
