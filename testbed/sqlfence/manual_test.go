package sqlfence

import (
	"context"
	"database/sql"
	"encoding/hex"
	"errors"
	"fmt"
	"math"
	"os"
	"regexp"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

// settleAccount is the manual's example of Check, with settle in place of its UPDATE.
func settleAccount(
	ctx context.Context, etcd *clientv3.Client, db *sql.DB, settle func(context.Context, *sql.Tx) error,
) error {
	fence, err := etcdlock.NewSQLFence(etcdlock.Postgres, "fences") // fence.Schema() is its CREATE TABLE
	if err != nil {
		return err
	}
	locks, err := etcdlock.New(etcd, etcdlock.Config{}) // etcd is your *clientv3.Client
	if err != nil {
		return err
	}
	defer locks.Close()

	return locks.Do(ctx, "account/42", func(ctx context.Context, token etcdlock.Token) error {
		tx, err := db.BeginTx(ctx, nil) // ctx ends if the lock is lost
		if err != nil {
			return err
		}
		defer func() { _ = tx.Rollback() }()
		if err := fence.Check(ctx, tx, "account/42", token); err != nil {
			return err // ErrStale if the database has seen a larger token
		}
		if err := settle(ctx, tx); err != nil {
			return err
		}
		return tx.Commit()
	})
}

func TestManualsExampleShutsOutAnEarlierHolder(t *testing.T) {
	t.Parallel()
	b := newBank(t, plainPgx, sql.LevelDefault)
	servers, err := cluster.Start(t.Context(), cluster.Config{Members: 1})
	must(t, err)
	defer func() { must(t, servers.Close()) }()
	etcd := servers.Client()
	locks, err := etcdlock.New(etcd, etcdlock.Config{})
	must(t, err)
	defer locks.Close()
	var earlier etcdlock.Token
	must(t, locks.Do(t.Context(), "account/42", func(_ context.Context, token etcdlock.Token) error {
		earlier = token
		return b.transact(b.check("account/42", token))
	}))

	must(t, settleAccount(t.Context(), etcd, b.db, func(ctx context.Context, tx *sql.Tx) error {
		_, err := tx.ExecContext(ctx, "UPDATE account SET balance = 100")
		return err
	}))
	if err := b.transact(b.check("account/42", earlier), deposit(new(int64))); !errors.Is(err, etcdlock.ErrStale) {
		t.Errorf("the earlier holder's write got %v, want ErrStale", err)
	}
	if got := b.balance(); got != 100 {
		t.Errorf("balance is %d, want 100", got)
	}
}

const manualPath = "../../docs/fencing.md"

// publishedStatements returns the statements that follow the dialect's comment in the manual.
func publishedStatements(t *testing.T, dialect etcdlock.Dialect) []string {
	manual, err := os.ReadFile(manualPath)
	must(t, err)
	heading := map[etcdlock.Dialect]string{
		etcdlock.Postgres: "\n-- PostgreSQL", etcdlock.MySQL: "\n-- MySQL", etcdlock.SQLite: "\n-- SQLite",
	}[dialect]
	_, text, found := strings.Cut(string(manual), heading)
	if !found {
		t.Fatalf("the manual has no %q", heading)
	}
	_, text, _ = strings.Cut(text, "\n")
	text, _, _ = strings.Cut(text, "\n```")
	text, _, _ = strings.Cut(text, "\n--")
	return strings.Split(strings.TrimSuffix(strings.TrimSpace(text), ";"), ";")
}

// A binding is how a client gets parameters to the server. It returns the statement and the arguments to send.
type binding func(statement string, args ...any) (string, []any)

func bound(statement string, args ...any) (string, []any) { return statement, args }

// boundAsText sends numbers as strings, as PHP's PDO does.
func boundAsText(statement string, args ...any) (string, []any) {
	for i, arg := range args {
		if token, ok := arg.(etcdlock.Token); ok {
			args[i] = token.String()
		}
	}
	return statement, args
}

var placeholder = regexp.MustCompile(`\?|\$\d`)

// quoted writes every parameter into the statement as a quoted literal, numbers included.
func quoted(statement string, args ...any) (string, []any) {
	return placeholder.ReplaceAllStringFunc(statement, func(mark string) string {
		arg := args[0]
		args = args[1:]
		switch _, isBytes := arg.([]byte); {
		case !isBytes:
			return fmt.Sprintf("'%v'", arg)
		case mark == "?":
			return fmt.Sprintf("X'%x'", arg)
		}
		return fmt.Sprintf(`'\x%x'`, arg)
	}), nil
}

// checkAsPublished is a program that knows only the manual.
func checkAsPublished(statements []string, bind binding, name string, token etcdlock.Token) func(transaction) error {
	return func(t transaction) error {
		tx := t.(sqlTransaction)
		args := []any{[]byte(name), token}
		if len(statements) == 2 {
			args = []any{hex.EncodeToString([]byte(name))}
			upsert, upsertArgs := bind(statements[0], args[0], token, token)
			if _, err := tx.Exec(upsert, upsertArgs...); err != nil {
				return err
			}
		}
		var largest etcdlock.Token
		query, args := bind(statements[len(statements)-1], args...)
		if err := tx.QueryRow(query, args...).Scan(&largest); err != nil {
			return err
		}
		if largest != token {
			return &etcdlock.StaleError{Token: token, Largest: largest}
		}
		return nil
	}
}

func eachStoreAndBinding(t *testing.T, test func(b *bank, check func(string, etcdlock.Token) func(transaction) error)) {
	t.Parallel()
	for _, s := range []store{plainSQLite, postgres{}.store("postgres", viaSQL), plainMySQL, snapshotIsolation} {
		for how, bind := range map[string]binding{"bound": bound, "bound as text": boundAsText, "quoted": quoted} {
			t.Run(s.name+"/"+how, func(t *testing.T) {
				statements := publishedStatements(t, s.dialect)
				test(newBank(t, s, sql.LevelRepeatableRead), func(name string, token etcdlock.Token) func(transaction) error {
					return checkAsPublished(statements, bind, name, token)
				})
			})
		}
	}
}

func TestPublishedStatementsShareTheFenceWithCheck(t *testing.T) {
	eachStoreAndBinding(t, func(b *bank, published func(string, etcdlock.Token) func(transaction) error) {
		const name = `\x61 日`
		acknowledged, refused := race(b, func(token etcdlock.Token) func(transaction) error {
			if token%2 == 0 {
				return published(name, token)
			}
			return b.check(name, token)
		})
		if got := b.balance(); got != acknowledged || acknowledged < rounds || refused == 0 {
			b.t.Errorf("balance is %d after %d deposits and %d refusals", got, acknowledged, refused)
		}
		b.wantLargest(name, holders*rounds)
		must(b.t, b.transact(b.check(name, 100)))
		wantStale(b.t, b.transact(published(name, 99)), 99, 100)
	})
}

func TestPublishedStatementsCompareTokensAsIntegers(t *testing.T) {
	eachStoreAndBinding(t, func(b *bank, published func(string, etcdlock.Token) func(transaction) error) {
		// As text 999 is above 1000, and as floating point the last two tokens are equal.
		for _, token := range []etcdlock.Token{999, math.MaxInt64 - 1} {
			must(b.t, b.transact(published("a", token)))
			must(b.t, b.transact(published("a", token+1)))
			wantStale(b.t, b.transact(published("a", token)), token, token+1)
			b.wantLargest("a", token+1)
		}
	})
}

func wantInManual(t *testing.T, warning string) {
	manual, err := os.ReadFile(manualPath)
	must(t, err)
	if !strings.Contains(string(manual), warning) {
		t.Errorf("the manual does not say %q", warning)
	}
}

func TestMySQLDDLEndsTheFencedTransactionAsTheManualWarns(t *testing.T) {
	t.Parallel()
	wantInManual(t, "On MySQL and MariaDB, run no DDL")
	b := newBank(t, plainMySQL, sql.LevelDefault)
	old := b.begin()
	must(t, b.check("a", 5)(old))
	must(t, old.exec("CREATE TABLE scratch (n INT)"))
	must(t, b.transact(b.check("a", 6))) // The row is free.
	must(t, deposit(new(int64))(old))
	must(t, old.Rollback())
	if got := b.balance(); got != 1 {
		t.Errorf("balance is %d, want the old holder's unfenced deposit", got)
	}
}

func TestPausedSQLiteTransactionShutsOutEveryNameAsTheManualWarns(t *testing.T) {
	t.Parallel()
	wantInManual(t, "On SQLite, a paused transaction shuts out every name")
	b := newBank(t, plainSQLite, sql.LevelDefault)
	paused, other := b.begin(), b.begin()
	must(t, b.check("a", 5)(paused))
	must(t, other.exec("PRAGMA busy_timeout = 10"))
	if err := b.check("b", 6)(other); errorCode(err) != "SQLITE_BUSY" {
		t.Errorf("another name got %v, want SQLITE_BUSY", err)
	}
}
