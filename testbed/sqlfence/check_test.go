package sqlfence

import (
	"context"
	"database/sql"
	"errors"
	"math"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	"github.com/etcdlock/etcdlock"
)

func TestEqualAndLargerTokensPassAndSmallerOnesAreStale(t *testing.T) {
	eachStore(t, func(t *testing.T, b *bank) {
		// 9 and 10 would be out of order as text, and the last two would be equal as floats.
		for _, token := range []etcdlock.Token{9, 10, 1 << 32, math.MaxInt64 - 1, math.MaxInt64} {
			must(t, b.transact(b.check("a", token), b.check("a", token)))
			must(t, b.transact(b.check("a", token)))
			wantStale(t, b.transact(b.check("a", token-1)), token-1, token)
		}
	})
}

func TestRollbackUndoesTheRaiseWithTheWrite(t *testing.T) {
	eachStore(t, func(t *testing.T, b *bank) {
		giveUp := func(transaction) error { return context.Canceled }
		for _, token := range []etcdlock.Token{5, 6} { // a new row, then an old one
			if err := b.transact(b.check("a", 9), deposit(new(int64)), giveUp); !errors.Is(err, context.Canceled) {
				t.Fatal(err)
			}
			must(t, b.transact(b.check("a", token)))
		}
		if got := b.balance(); got != 0 {
			t.Errorf("balance is %d, want 0", got)
		}
	})
}

func TestCommittingAfterARefusalKeepsTheMark(t *testing.T) {
	eachStore(t, func(t *testing.T, b *bank) {
		must(t, b.transact(b.check("a", 9)))
		tx := b.begin()
		wantStale(t, b.check("a", 5)(tx), 5, 9)
		must(t, b.check("b", 5)(tx))
		must(t, tx.Commit())
		b.wantLargest("a", 9)
		b.wantLargest("b", 5)
	})
}

func TestNamesAreComparedByteForByte(t *testing.T) {
	long := strings.Repeat("x", 1023)
	var varied strings.Builder // 1,024 bytes that PostgreSQL's index cannot compress
	for i := range rune(256) {
		varied.WriteRune(0x10000 + i*i*15)
	}
	names := []string{
		"a", "A", "a ", "a  ", " a", " ", "a/", "61", "\u00e1", "a\u0301", "ss", "\u00df", "a\u200b", "😀", "😁", "??", "日", "本",
		"1", "01", "1.0", "1e0", "NULL", "%", "_", "?", "$1", `\`, `\\`, `\x61`, `'`, `''`, `"`, "`", `日\`, `日'`,
		`x'); DROP TABLE account; --`, long, long + "a", long + "b", long + " ", varied.String(),
	}
	eachStore(t, func(t *testing.T, b *bank) {
		for i, name := range names {
			must(t, b.transact(b.check(name, etcdlock.Token(i+2))))
		}
		for i, name := range names {
			b.wantLargest(name, etcdlock.Token(i+2))
		}
	})
}

// Later versions, and programs in other languages, read and write these rows.
func TestRowsHoldTheNamesBytesAndTheToken(t *testing.T) {
	eachStore(t, func(t *testing.T, b *bank) {
		const name = "é/日"
		literal := "x'c3a92fe697a5'"
		if b.dialect == etcdlock.Postgres {
			literal = "decode('c3a92fe697a5', 'hex')"
		}
		b.exec("INSERT INTO fences (name, token) VALUES (" + literal + ", 7)")
		b.exec(b.fence.Schema()) // running it again is harmless
		b.wantLargest(name, 7)
		must(t, b.transact(b.check(name, 8)))
		var token int64
		must(t, b.db.QueryRow("SELECT token FROM fences WHERE name = "+literal).Scan(&token))
		if token != 8 {
			t.Errorf("the row has token %d, want 8", token)
		}
	})
}

func TestNameWrittenAsTextIsRejectedOrSharesTheMark(t *testing.T) {
	eachStore(t, func(t *testing.T, b *bank) {
		_, err := b.db.Exec("INSERT INTO fences (name, token) VALUES ('a', 9)")
		if b.dialect != etcdlock.SQLite {
			must(t, err)
			b.wantLargest("a", 9)
		} else if err == nil || !strings.Contains(err.Error(), "CHECK constraint") {
			t.Errorf("got %v, want the row rejected: Check would never see it", err)
		}
	})
}

func TestEveryAcceptedTableNameWorks(t *testing.T) {
	eachStore(t, func(t *testing.T, b *bank) {
		long := strings.Repeat("t", 62)
		tables := []string{"order", "select", "user", "excluded", "fence", "token", "_1", long + "a", long + "b", b.schema + ".table"}
		for i, table := range tables {
			b.useTable(table)
			b.exec(b.fence.Schema())
			token := etcdlock.Token(100 - i) // falling, so that two names for one table would show
			must(t, b.transact(b.check("a", token)))
			b.wantLargest("a", token)
		}
	})
}

func TestTableNameMeansWhatItDoesUnquoted(t *testing.T) {
	eachStore(t, func(t *testing.T, b *bank) {
		b.useTable("MixedCase")
		b.exec(b.fence.Schema())
		must(t, b.transact(b.check("a", 5)))
		b.exec("UPDATE MixedCase SET token = 6")
		b.useTable(b.schema + ".MixedCase")
		b.wantLargest("a", 6)
	})
}

func TestFailuresAreNeitherPassesNorRefusals(t *testing.T) {
	eachStore(t, func(t *testing.T, b *bank) {
		tx := b.begin()
		ended, cancel := context.WithCancel(t.Context())
		cancel()
		if err := tx.check(ended, b.fence, "a", 5); !errors.Is(err, context.Canceled) {
			t.Errorf("with an ended context: %v", err)
		}
		must(t, tx.Rollback())
		if err := b.check("a", 5)(tx); !errors.Is(err, sql.ErrTxDone) && !errors.Is(err, pgx.ErrTxClosed) {
			t.Errorf("with an ended transaction: %v", err)
		}
		b.useTable("absent")
		if err := b.transact(b.check("a", 5)); err == nil || errors.Is(err, etcdlock.ErrStale) {
			t.Errorf("without the table: %v", err)
		}
	})
}

func TestTableThatCutsValuesIsAnError(t *testing.T) {
	t.Parallel()
	b := newBank(t, store{dialect: etcdlock.MySQL, open: openMySQL("sql_mode=''")}, sql.LevelDefault)
	b.exec("CREATE TABLE narrow (name VARBINARY(4) PRIMARY KEY, token INT NOT NULL)")
	b.useTable("narrow")
	for name, token := range map[string]etcdlock.Token{"too long": 5, "a": 1 << 40} {
		err := b.transact(b.check(name, token))
		if err == nil || errors.Is(err, sql.ErrNoRows) || !strings.Contains(err.Error(), "Schema") {
			t.Errorf("Check(%q, %d) = %v, want an error that points to Schema", name, token, err)
		}
	}
}
