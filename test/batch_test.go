package test

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/etcdtest"
)

// crowd leaves the Client with an idle lease that n locks have used, on a link so slow that calls made together queue
// behind the first.
func (r *rig) crowd(n int) {
	r.t.Helper()
	locks := r.lockMany(n)
	noError(r.t, errors.Join(together(n, func(i int) error { return locks[i].Release(r.t.Context()) })...))
	r.link.Delay(50 * time.Millisecond)
}

func TestWaitingGrantsAndReleasesAreBatchedWithTheirOwnResults(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	const names, callers = 20, 3
	taken := r.rival().lock("0")
	r.crowd(names * callers)
	before := r.sent("Nested")

	locks := make([]*etcdlock.Lock, names*callers)
	errs := together(len(locks), func(i int) (err error) {
		locks[i], err = r.TryAcquire(t.Context(), fmt.Sprint(i%names), etcdlock.WithHolder(fmt.Sprint("caller ", i)))
		return err
	})
	if r.sent("Nested") == before {
		t.Fatal("no grants were batched")
	}
	records := map[string]etcdlock.Grant{}
	for _, g := range listed(t, r) {
		records[g.Name] = g
	}
	equal(t, "the rival's record", records["0"], taken.Grant())
	var granted []etcdlock.Grant
	for i, err := range errs {
		record := records[fmt.Sprint(i%names)]
		if held, ok := errors.AsType[*etcdlock.HeldError](err); ok {
			equal(t, "the refusal", etcdlock.Grant{Name: held.Name, Holder: held.Holder, Token: held.Token}, record)
			continue
		}
		noError(t, err)
		equal(t, "the grant", locks[i].Grant(), record)
		granted = append(granted, record)
	}
	equal(t, "the number of grants", len(granted), names-1)

	before = r.sent("Nested")
	for i, err := range together(2*len(granted), func(i int) error {
		g := granted[i/2]
		g.Token += etcdlock.Token(i%2) << 40
		return r.Release(t.Context(), g)
	}) {
		if i%2 == 0 {
			noError(t, err)
		} else {
			isError(t, err, etcdlock.ErrLost)
		}
	}
	if r.sent("Nested") == before {
		t.Fatal("no releases were batched")
	}
	equal(t, "the number of records", len(listed(t, r)), 1)
}

func TestOneDeadLeaseFailsNoOtherCallerEvenOnASlowLink(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	const callers = 30
	for i := range 3 {
		noError(t, r.Do(t.Context(), "x", nothing, nthTTL(i)))
	}
	r.link.Delay(1200 * time.Millisecond)
	_, err := shared.Client().Revoke(t.Context(), r.leasesGranted()[1])
	noError(t, err)
	before := r.sent("Nested")
	noError(t, errors.Join(together(callers, func(i int) error {
		_, err := r.TryAcquire(t.Context(), fmt.Sprint(i), nthTTL(i%3))
		return err
	})...))
	if r.sent("Nested") == before {
		t.Fatal("no grants were batched")
	}
}

func TestOneDeniedKeyFailsNoOtherCaller(t *testing.T) {
	t.Parallel()
	cluster, login := withAuth(t, "/app/0") // Shards 0 to 9.
	root := cluster.NewClient(func(c *clientv3.Config) { c.Username, c.Password = "root", "secret" })
	_, err := root.RoleGrantPermission(t.Context(), "app", "/app/leases/", "/app/leases0", clientv3.PermissionType(clientv3.PermReadWrite))
	noError(t, err)
	r := newRigOn(t, cluster, etcdlock.Config{Prefix: "/app", TTL: longTTL}, login)
	r.lock(neighbourOf("4")) // A Client with no lease would be denied its reads, before any batch.
	r.link.Delay(50 * time.Millisecond)
	for i, err := range together(30, func(i int) error { _, err := r.TryAcquire(t.Context(), fmt.Sprint(i)); return err }) {
		if etcdlock.Shard(fmt.Sprint(i)) < 10 {
			noError(t, err)
		} else {
			isError(t, err, rpctypes.ErrPermissionDenied)
		}
	}
	if r.sent("Nested") == 0 {
		t.Fatal("no grants were batched")
	}
}

// With auth, etcd checks each key on the lease for each put, while it serves nobody.
func TestBatchHasAtMost128Puts(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.crowd(1)
	noError(t, errors.Join(together(40, func(i int) error {
		return r.DoAll(within(t, soon), numbered(fmt.Sprint(i, "/"), 6), nothing, etcdlock.WithNote("why"))
	})...))
	most := 0
	for _, txn := range r.sentTxns() {
		most = max(most, len(slices.DeleteFunc(opsOf(txn), func(op *pb.RequestOp) bool { return op.GetRequestPut() == nil })))
	}
	if most <= 12 || most > 128 {
		t.Fatalf("the largest request has %d puts; want a batch, with at most 128", most)
	}
}

func TestWorksWithALowMaxTxnOps(t *testing.T) {
	t.Parallel()
	for _, limit := range []uint{2, 8} {
		cluster := etcdtest.New(t, etcdtest.WithConfig(func(cfg *embed.Config) { cfg.MaxTxnOps = limit }))
		r := newRigOn(t, cluster, etcdlock.Config{RenewEvery: time.Second}, nil)
		r.link.Delay(10 * time.Millisecond)
		useEverything(t, r)
		if r.sent("Nested") == 0 {
			t.Fatal("nothing was batched")
		}
	}
}
