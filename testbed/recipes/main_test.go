package recipes

import (
	"context"
	"database/sql"
	"errors"
	"flag"
	"log"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"
	_ "modernc.org/sqlite"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

const (
	soon = 30 * time.Second // bounds a wait for something that must happen
	// aWhile is how long a test looks for something that must not. A slow machine can only hide it.
	aWhile = 300 * time.Millisecond
)

var shared *cluster.Cluster

func TestMain(m *testing.M) {
	if err := flag.Set("test.parallel", "12"); err != nil { // The tests mostly wait.
		log.Fatal(err)
	}
	var err error
	if shared, err = cluster.Start(context.Background(), cluster.Config{Members: 1}); err != nil {
		log.Fatal(err)
	}
	code := m.Run()
	if err := errors.Join(shared.Close(), goleak.Find()); err != nil {
		log.Fatal(err)
	}
	os.Exit(code)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func isError(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("got %v, want %v", err, want)
	}
}

// host returns a Client that shares its locks with the test's other hosts.
func host(t *testing.T) *etcdlock.Client { return hostOn(t, shared.ClientConfig()) }

func hostOn(t *testing.T, cfg clientv3.Config) *etcdlock.Client {
	etcd, err := clientv3.New(cfg)
	must(t, err)
	t.Cleanup(func() { etcd.Close() })
	locks, err := etcdlock.New(etcd, etcdlock.Config{Prefix: "/" + t.Name(), TTL: time.Minute})
	must(t, err)
	t.Cleanup(func() { locks.Close() })
	return locks
}

// takeAway frees a lock under its holder, as an operator would.
func takeAway(t *testing.T, name string) {
	t.Helper()
	operator := host(t)
	record, err := operator.Inspect(t.Context(), name)
	must(t, err)
	must(t, operator.Release(t.Context(), record.Grant))
}

// background makes a call whose context ends with the test, which waits for it.
func background(t *testing.T, call func(context.Context) error) <-chan error {
	result := make(chan error, 1)
	var running sync.WaitGroup
	running.Go(func() { result <- call(t.Context()) })
	t.Cleanup(running.Wait)
	return result
}

func receive[T any](t *testing.T, c <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-c:
	case <-time.After(soon):
		t.Fatalf("nothing came within %v", soon)
	}
	return value
}

func eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(soon); !condition(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("not within %v: %s", soon, what)
		}
	}
}

// A visit is a call whose work lasts until it is told to leave.
type visit struct {
	t           *testing.T
	in, leaving chan struct{}
	result      <-chan error
}

func startVisit(t *testing.T, call func(context.Context, workFunc) error) *visit {
	v := &visit{t: t, in: make(chan struct{}), leaving: make(chan struct{})}
	v.result = background(t, func(ctx context.Context) error {
		return call(ctx, func(ctx context.Context, _ etcdlock.Token) error {
			close(v.in)
			select {
			case <-v.leaving:
				return nil
			case <-ctx.Done():
				return ctx.Err()
			}
		})
	})
	return v
}

func (v *visit) enters() *visit {
	v.t.Helper()
	receive(v.t, v.in)
	return v
}

func (v *visit) waits() *visit {
	v.t.Helper()
	select {
	case <-v.in:
		v.t.Fatal("the work began, and should have waited")
	case err := <-v.result:
		v.t.Fatalf("the call returned %v, and should have waited", err)
	case <-time.After(aWhile):
	}
	return v
}

func (v *visit) leaves() {
	v.t.Helper()
	close(v.leaving)
	must(v.t, receive(v.t, v.result))
}

func openDatabase(t *testing.T, statements ...string) *sql.DB {
	const options = "?_pragma=busy_timeout(30000)&_pragma=synchronous(off)"
	db, err := sql.Open("sqlite", filepath.Join(t.TempDir(), "db")+options)
	must(t, err)
	t.Cleanup(func() { db.Close() })
	for _, statement := range statements {
		_, err := db.Exec(statement)
		must(t, err)
	}
	return db
}

func queryInt(t *testing.T, db *sql.DB, query string) (n int) {
	t.Helper()
	must(t, db.QueryRow(query).Scan(&n))
	return n
}
