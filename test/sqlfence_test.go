package test

import (
	"database/sql"
	"errors"
	"strings"
	"testing"

	"github.com/etcdlock/etcdlock"
)

// What needs a database is in testbed/sqlfence, so that no driver is in this module.

func TestNewSQLFenceRejectsWhatIsNotATableName(t *testing.T) {
	t.Parallel()
	long := strings.Repeat("t", 64)
	for _, dialect := range []etcdlock.Dialect{etcdlock.Postgres, etcdlock.MySQL, etcdlock.SQLite} {
		for _, table := range []string{
			"", ".", "a.", ".a", "a..b", "a.b.c", "1a", "a.1", "a b", " a", "a\n", "a\x00", "a-b", "a$", "é", "\u212a",
			`"a"`, "`a`", "[a]", "a;", "a; DROP TABLE b", "a--", "a/**/", long, long + ".a", "a." + long,
		} {
			if f, err := etcdlock.NewSQLFence(dialect, table); f != nil || !errors.Is(err, etcdlock.ErrInvalid) {
				t.Errorf("NewSQLFence(%d, %q) = %v, %v; want ErrInvalid", dialect, table, f, err)
			}
		}
	}
}

func TestNewSQLFenceRejectsUnknownDialects(t *testing.T) {
	t.Parallel()
	for _, dialect := range []etcdlock.Dialect{-1, 0, etcdlock.SQLite + 1} {
		if _, err := etcdlock.NewSQLFence(dialect, "fences"); !errors.Is(err, etcdlock.ErrInvalid) {
			t.Errorf("dialect %d: got %v, want ErrInvalid", dialect, err)
		}
	}
}

func TestSQLFenceRejectsBadArgumentsBeforeAnyQuery(t *testing.T) {
	t.Parallel()
	fence, err := etcdlock.NewSQLFence(etcdlock.Postgres, "fences")
	if err != nil {
		t.Fatal(err)
	}
	tx := new(sql.Tx) // unusable
	for what, err := range map[string]error{
		"nil fence":      (*etcdlock.SQLFence)(nil).Check(t.Context(), tx, "a", 1),
		"zero fence":     new(etcdlock.SQLFence).Check(t.Context(), tx, "a", 1),
		"nil tx":         fence.Check(t.Context(), nil, "a", 1),
		"empty name":     fence.Check(t.Context(), tx, "", 1),
		"long name":      fence.Check(t.Context(), tx, strings.Repeat("a", 1025), 1),
		"name with NUL":  fence.Check(t.Context(), tx, "a\x00", 1),
		"zero token":     fence.Check(t.Context(), tx, "a", 0),
		"negative token": fence.Check(t.Context(), tx, "a", -1),
	} {
		if !errors.Is(err, etcdlock.ErrInvalid) {
			t.Errorf("%s: got %v, want ErrInvalid", what, err)
		}
	}
}

// unusablePgxTx has the methods that CheckPgx wants, and panics in them.
type unusablePgxTx struct{ etcdlock.PgxTx[*sql.Row] }

func TestCheckPgxRejectsBadArgumentsBeforeAnyQuery(t *testing.T) {
	t.Parallel()
	postgres, err := etcdlock.NewSQLFence(etcdlock.Postgres, "fences")
	noError(t, err)
	sqlite, err := etcdlock.NewSQLFence(etcdlock.SQLite, "fences")
	noError(t, err)
	ctx, tx := t.Context(), unusablePgxTx{}
	for what, err := range map[string]error{
		"nil fence":       etcdlock.CheckPgx(ctx, nil, tx, "a", 1),
		"zero fence":      etcdlock.CheckPgx(ctx, new(etcdlock.SQLFence), tx, "a", 1),
		"another dialect": etcdlock.CheckPgx(ctx, sqlite, tx, "a", 1),
		"nil tx":          etcdlock.CheckPgx[*sql.Row](ctx, postgres, nil, "a", 1),
		"empty name":      etcdlock.CheckPgx(ctx, postgres, tx, "", 1),
		"zero token":      etcdlock.CheckPgx(ctx, postgres, tx, "a", 0),
	} {
		if !errors.Is(err, etcdlock.ErrInvalid) {
			t.Errorf("%s: got %v, want ErrInvalid", what, err)
		}
	}
}
