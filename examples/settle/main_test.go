package main

import (
	"errors"
	"regexp"
	"strconv"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/etcdtest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// runSettle runs the command with a short lease, checks its exit status, and returns all that it printed.
func runSettle(t *testing.T, wantStatus int, args ...string) string {
	t.Helper()
	var out strings.Builder
	if status := command(t.Context(), append([]string{"--ttl=5s"}, args...), &out, &out); status != wantStatus {
		t.Fatalf("exit status %d; want %d. Output:\n%s", status, wantStatus, &out)
	}
	return out.String()
}

// find returns the numbers that the pattern's groups match.
func find(t *testing.T, out, pattern string) (numbers []float64) {
	t.Helper()
	match := regexp.MustCompile(pattern).FindStringSubmatch(out)
	if match == nil {
		t.Fatalf("no %q in the output:\n%s", pattern, out)
	}
	for _, group := range match[1:] {
		n, err := strconv.ParseFloat(group, 64)
		if err != nil {
			t.Fatal(err)
		}
		numbers = append(numbers, n)
	}
	return numbers
}

func wantRefusal(t *testing.T, out string) {
	t.Helper()
	stalled := find(t, out, `worker-1  account/1  token (\d+) +reads 300, then stalls`)[0]
	rival := find(t, out, `worker-2  account/1  token (\d+) +settles: 300 -> 400`)[0]
	refusal := find(t, out, `token (\d+) +is REFUSED: the ledger has seen token (\d+)`)
	retry := find(t, out, `worker-1  account/1  token (\d+) +settles: 400 -> 500`)[0]
	if stalled >= rival || rival >= retry || refusal[0] != stalled || refusal[1] != rival {
		t.Errorf("the tokens do not tell the story:\n%s", out)
	}
	find(t, out, `account/1  5 payments of 100, balance 500: right\n  account/2  3 payments of 100, balance 300: right`)
}

func TestStaleWriteIsRefusedAndTheBooksAreRight(t *testing.T) {
	t.Parallel()
	wantRefusal(t, runSettle(t, 0))
}

func TestWithoutTheFenceAPaymentIsLostAndTheCommandFails(t *testing.T) {
	t.Parallel()
	out := runSettle(t, 1, "--no-fence")
	find(t, out, `account/1  5 payments of 100, balance 400: WRONG, 100 is missing`)
	find(t, out, `account/2  3 payments of 100, balance 300: right`)
}

func TestGivenEndpointsAreUsedAndLeftClean(t *testing.T) {
	t.Parallel()
	cluster := etcdtest.New(t)
	out := runSettle(t, 0, "--endpoints", cluster.Endpoints()[0]+", "+cluster.Link().Endpoints()[0])
	wantRefusal(t, out)

	// The printed token is a revision of this etcd, at which the rival's record was written.
	token := int64(find(t, out, `token (\d+) +settles: 300 -> 400`)[0])
	then, err := cluster.Client().Get(t.Context(), "", clientv3.WithPrefix(), clientv3.WithRev(token))
	if err != nil || len(then.Kvs) != 1 || then.Kvs[0].ModRevision != token || string(then.Kvs[0].Value) != "worker-2" {
		t.Errorf("at revision %d etcd had %v, error %v; want worker-2's record", token, then, err)
	}
	now, err := cluster.Client().Get(t.Context(), "", clientv3.WithPrefix())
	if err != nil || len(now.Kvs) != 0 {
		t.Errorf("etcd has %v, error %v; want no keys", now, err)
	}
}

func TestUnreachableEtcdIsReported(t *testing.T) {
	t.Parallel()
	cluster := etcdtest.New(t)
	cluster.StopMember(0)
	find(t, runSettle(t, 1, "--endpoints", cluster.Endpoints()[0]), `etcd at http://127.0.0.1:\d+: .*unavailable`)
}

func TestBadArgumentsAreExplained(t *testing.T) {
	t.Parallel()
	find(t, runSettle(t, 2, "--fence"), `not defined: -fence`)
	find(t, runSettle(t, 2, "now"), `unexpected argument "now"`)
	find(t, runSettle(t, 1, "--ttl=1s"), `TTL`)
	find(t, runSettle(t, 1, "--endpoints=,"), `no available endpoints`)
}

func TestNewHoldersReadShutsOutTheOldHolder(t *testing.T) {
	t.Parallel()
	books := newLedger(true)
	if _, err := books.read(accounts[0], 2); err != nil {
		t.Fatal(err)
	}
	if err := books.write(accounts[0], 1, payment); !errors.Is(err, etcdlock.ErrStale) {
		t.Errorf("the old holder's write returned %v; want ErrStale", err)
	}
}
