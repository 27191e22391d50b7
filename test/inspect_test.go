package test

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/etcdtest"
)

func listed(t *testing.T, r *rig) (grants []etcdlock.Grant) {
	t.Helper()
	for g, err := range r.List(within(t, soon)) {
		noError(t, err)
		grants = append(grants, g)
	}
	return grants
}

func TestInspectShowsTheHolderAndTheTimeLeft(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	_, err := r.Inspect(t.Context(), "x")
	isError(t, err, etcdlock.ErrNotHeld)
	lock := r.lock("x")
	record, err := r.rival().Inspect(t.Context(), "x")
	noError(t, err)
	equal(t, "the grant", record.Grant, lock.Grant())
	if record.ExpiresIn < longTTL-soon || record.ExpiresIn > longTTL {
		t.Fatalf("ExpiresIn is %v", record.ExpiresIn)
	}
}

func TestInspectNeverCallsALockFreeThatMovedOffALeaseWhichThenEnded(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	lock, inspector := r.lock("x", etcdlock.WithNote("why")), r.rival()
	first := r.leaseOf("x")
	open := inspector.block("LeaseTimeToLive")
	var record etcdlock.Record
	inspected := later(func() (err error) {
		record, err = inspector.Inspect(within(t, soon), "x")
		return err
	})
	eventually(t, "the lease to be looked up", func() bool { return inspector.sent("LeaseTimeToLive") > 0 })
	_, detached := lock.Detach()
	_, revoked := r.etcd.Revoke(t.Context(), first)
	open()
	noError(t, errors.Join(detached, revoked, inspected()))
	equal(t, "the grant", record.Grant, lock.Grant())
	equal(t, "the note", record.Note, "why")
	equal(t, "whether time is left", record.ExpiresIn > 0, true)
}

func TestListSkipsKeysThatAreNotRecords(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{})
	for _, key := range []string{"/11/account/42", "/00/", "/20/x", "/meta", "x/10/account/42"} {
		_, err := r.etcd.Put(t.Context(), r.cfg.Prefix+key, "not a record")
		noError(t, err)
	}
	want := []etcdlock.Grant{r.lock("x").Grant()}
	if got := listed(t, r); !slices.Equal(got, want) {
		t.Fatalf("listed %v; want %v", got, want)
	}
}

// It is not parallel, so that the heap it measures is its own.
func TestListStreamsManyRecordsInBoundedMemory(t *testing.T) {
	const records, batch = 100_000, 1000
	cluster := etcdtest.New(t, etcdtest.WithConfig(func(cfg *embed.Config) { cfg.MaxTxnOps = batch }))
	r := newRigOn(t, cluster, etcdlock.Config{}, nil)
	for from := 0; from < records; from += batch {
		puts := make([]clientv3.Op, batch)
		for i := range puts {
			puts[i] = clientv3.OpPut(r.key(fmt.Sprint(from+i)), "holder")
		}
		_, err := cluster.Client().Txn(t.Context()).Then(puts...).Commit()
		noError(t, err)
	}
	heap := func() int64 {
		var m runtime.MemStats
		runtime.GC()
		runtime.GC()
		runtime.ReadMemStats(&m)
		return int64(m.HeapAlloc)
	}

	n, before, grown := 0, heap(), int64(0)
	var last etcdlock.Grant
	for g, err := range r.List(within(t, 2*time.Minute)) {
		noError(t, err)
		if shard, prev := etcdlock.Shard(g.Name), etcdlock.Shard(last.Name); shard < prev || shard == prev && g.Name <= last.Name {
			t.Fatalf("%q came after %q", g.Name, last.Name)
		}
		if last, n = g, n+1; n%30_000 == 1 {
			grown = max(grown, heap()-before)
		}
	}
	equal(t, "the number listed", n, records)
	if grown > 4<<20 { // The records are over 10 MiB in memory.
		t.Fatalf("the heap grew by %d bytes", grown)
	}

	requests := r.sent("Range")
	for _, err := range r.List(t.Context()) {
		noError(t, err)
		break
	}
	if n := r.sent("Range") - requests; n > 2*etcdlock.Shards { // A page of each shard, which a pause may have hedged.
		t.Fatalf("%d requests for the first record", n)
	}
}

// No request is let through until every shard has been asked for, so none can have waited for another's answer.
func TestListPrefixIsOneRoundTrip(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	want := r.lock("job/1").Grant()
	open := r.block("Range")
	var mu sync.Mutex
	asked := map[string]bool{}
	r.interceptFirst(func(_ context.Context, _ string, message any) error {
		mu.Lock()
		defer mu.Unlock()
		if page, ok := message.(*pb.RangeRequest); ok {
			if asked[string(page.Key)] = true; len(asked) == etcdlock.Shards {
				open()
			}
		}
		return nil
	})
	var got []etcdlock.Grant
	for g, err := range r.ListPrefix(within(t, soon), "job/") {
		noError(t, err)
		got = append(got, g)
	}
	equal(t, "the grants", fmt.Sprint(got), fmt.Sprint([]etcdlock.Grant{want}))
	mu.Lock()
	defer mu.Unlock()
	equal(t, "the pages asked for", len(asked), etcdlock.Shards)
}

func TestListPrefixReadsOnlyTheNamesThatBeginWithIt(t *testing.T) {
	t.Parallel()
	var others atomic.Int32
	r := newRigOn(t, shared, etcdlock.Config{}, onReply(func(_, reply any) {
		if page, ok := reply.(*pb.RangeResponse); ok {
			for _, kv := range page.Kvs {
				if !strings.Contains(string(kv.Key), "/job/") {
					others.Add(1)
				}
			}
		}
	}))
	want := append(numbered("job/", 8), "job/", "job/é")
	for _, name := range slices.Concat(want, numbered("job0", 4), numbered("a", 4), []string{"job", "Job/1"}) {
		r.lock(name, etcdlock.WithNote("no record"))
	}
	var got []string
	for g, err := range r.ListPrefix(t.Context(), "job/") {
		noError(t, err)
		got = append(got, g.Name)
	}
	slices.Sort(got)
	slices.Sort(want)
	equal(t, "the names", fmt.Sprint(got), fmt.Sprint(want))
	equal(t, "the other keys that were read", others.Load(), 0)
}

// An embedded server's own etcd client has no gRPC connection, and nor has a mock.
func TestClientWithNoConnectionReadsAndReleasesButTakesNoLock(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	grant := r.lock("x").Grant()
	inProcess := &clientv3.Client{KV: r.etcd.KV, Lease: r.etcd.Lease, Watcher: r.etcd.Watcher}
	c, err := etcdlock.New(inProcess, etcdlock.Config{Prefix: r.cfg.Prefix})
	noError(t, err)
	defer c.Close()

	record, err := c.Inspect(t.Context(), "x")
	noError(t, err)
	equal(t, "the grant", record.Grant, grant)
	equal(t, "its having time left", record.ExpiresIn > 0, true)
	for _, grants := range []iter.Seq2[etcdlock.Grant, error]{c.List(t.Context()), c.Observe(t.Context(), "x")} {
		next, stop := iter.Pull2(grants)
		first, err, _ := next()
		stop()
		noError(t, err)
		equal(t, "the first grant", first, grant)
	}
	_, err = c.TryAcquire(t.Context(), "y")
	isError(t, err, etcdlock.ErrInvalid)
	_, err = c.Renew(t.Context(), grant)
	isError(t, err, etcdlock.ErrInvalid)
	isError(t, c.Verify(t.Context()), etcdlock.ErrInvalid)
	noError(t, c.Release(t.Context(), grant))
}
