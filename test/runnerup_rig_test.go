package test

// What the tests of waiting use to see hints, and to count what a waiter costs etcd.

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/etcdlock/etcdlock"
)

// aboutASecond bounds how long a runner-up may keep a free name idle.
const aboutASecond = 1500 * time.Millisecond

// A contender is another Client on the same locks, which has a lease and renews nothing during a test.
type contender struct {
	*rig
	lease int64
}

func (r *rig) contender() contender {
	r.t.Helper()
	other := newRigOn(r.t, r.cluster, etcdlock.Config{Prefix: r.cfg.Prefix, TTL: longTTL}, nil)
	return contender{other, int64(other.warm())}
}

// awaitHint returns a name's hint once it is this Client's.
func (c contender) awaitHint(name string) (hint *mvccpb.KeyValue) {
	c.t.Helper()
	eventually(c.t, "the Client to be the runner-up of "+name, func() bool {
		hint = c.hintOf(name)
		return hint != nil && hint.Lease == c.lease
	})
	return hint
}

func (r *rig) hintKey(name string) string { return r.cfg.Prefix + "/next/" + name }

// hintOf reads a name's hint past the link. It is nil if there is none.
func (r *rig) hintOf(name string) *mvccpb.KeyValue {
	r.t.Helper()
	resp, err := r.cluster.Client().Get(within(r.t, soon), r.hintKey(name))
	if noError(r.t, err); len(resp.Kvs) == 0 {
		return nil
	}
	return resp.Kvs[0]
}

func (r *rig) awaitRunnerUp(name string) (hint *mvccpb.KeyValue) {
	r.t.Helper()
	eventually(r.t, "a runner-up of "+name, func() bool { hint = r.hintOf(name); return hint != nil })
	return hint
}

// plantHints gives names a runner-up that is earlier than any other waiter, and never comes.
func (r *rig) plantHints(names ...string) {
	r.t.Helper()
	for _, name := range names {
		r.put(r.hintKey(name), "0")
	}
}

// claimsIn returns a request's puts of hints.
func claimsIn(txn *pb.TxnRequest) (puts []*pb.PutRequest) {
	for _, op := range slices.Concat(txn.GetSuccess(), txn.GetFailure()) {
		if put := op.GetRequestPut(); strings.Contains(string(put.GetKey()), "/next/") && len(put.Value) > 0 {
			puts = append(puts, put)
		} else if nested := op.GetRequestTxn(); nested != nil {
			puts = append(puts, claimsIn(nested)...)
		}
	}
	return puts
}

// claims returns the Client's puts of hints so far.
func (r *rig) claims() (puts []*pb.PutRequest) {
	for _, txn := range r.sentTxns() {
		puts = append(puts, claimsIn(txn)...)
	}
	return puts
}

// onClaim runs before each request that would put a hint. If it returns an error, the request is not sent.
func (r *rig) onClaim(before func(context.Context) error) {
	r.interceptFirst(func(ctx context.Context, _ string, message any) error {
		if txn, ok := message.(*pb.TxnRequest); ok && len(claimsIn(txn)) > 0 {
			return before(ctx)
		}
		return nil
	})
}

// isWrite reports whether etcd sends a transaction through raft, as it does unless both branches only read.
func isWrite(txn *pb.TxnRequest) bool {
	return slices.ContainsFunc(slices.Concat(txn.Success, txn.Failure), func(op *pb.RequestOp) bool { return op.GetRequestRange() == nil })
}

// raftEntries counts the Client's requests that cost a raft entry.
func (r *rig) raftEntries() int {
	return len(slices.DeleteFunc(r.sentTxns(), func(txn *pb.TxnRequest) bool { return !isWrite(txn) })) + r.sent("LeaseGrant")
}

// keysRead counts the records and hints that the Client has read without writing.
func (r *rig) keysRead() (n int) {
	for _, txn := range slices.DeleteFunc(r.sentTxns(), isWrite) {
		for _, op := range txn.Success {
			if !strings.HasSuffix(string(op.GetRequestRange().GetKey()), "/leases/") {
				n++
			}
		}
	}
	return n
}

// limited logs a measurement, and returns an error if it is over its limit.
func limited[T cmp.Ordered](t *testing.T, what string, got, limit T) error {
	t.Helper()
	if t.Logf("%s: %v", what, got); got > limit {
		return fmt.Errorf("%s: %v; want at most %v", what, got, limit)
	}
	return nil
}

func atMost[T cmp.Ordered](t *testing.T, what string, got, limit T) {
	t.Helper()
	noError(t, limited(t, what, got, limit))
}

// holdFor is work that takes some time.
func holdFor(d time.Duration) work {
	return func(context.Context, etcdlock.Grant) error { <-time.After(d); return nil }
}

// keepBusy takes a lock again and again, until stop is called.
func (r *rig) keepBusy(take way, w work) (stop func()) {
	ctx, cancel := context.WithCancel(r.t.Context())
	result := later(func() error {
		for {
			if err := take(ctx, r.Client, w); ctx.Err() != nil {
				return nil
			} else if err != nil {
				return err
			}
		}
	})
	stop = func() { cancel(); noError(r.t, result()) }
	r.t.Cleanup(stop)
	return stop
}

// waitOf returns how long a call waited before its work began.
func (r *rig) waitOf(take way) (waited time.Duration) {
	r.t.Helper()
	began := time.Now()
	noError(r.t, take(within(r.t, soon), r.Client, func(context.Context, etcdlock.Grant) error {
		waited = time.Since(began)
		return nil
	}))
	return waited
}
