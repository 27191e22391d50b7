package test

// Faults that meet one kind of request, so that a test can put the steps of a race in the order that it wants.

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdlock/etcdlock"
)

var errReset = status.Error(codes.Unavailable, "the connection was reset")

// A matcher picks unary requests by their message.
type matcher func(message any) bool

// opsOf returns what a transaction does if its compares hold, with those of a batch spread out.
func opsOf(txn *pb.TxnRequest) (ops []*pb.RequestOp) {
	for _, op := range txn.GetSuccess() {
		if nested := op.GetRequestTxn(); nested != nil {
			ops = append(ops, opsOf(nested)...)
		} else {
			ops = append(ops, op)
		}
	}
	return ops
}

func hasOp(match func(*pb.RequestOp) bool) matcher {
	return func(message any) bool {
		txn, _ := message.(*pb.TxnRequest)
		return slices.ContainsFunc(opsOf(txn), match)
	}
}

func reads(key string) matcher {
	return hasOp(func(op *pb.RequestOp) bool { return string(op.GetRequestRange().GetKey()) == key })
}

func puts(key string) matcher {
	return hasOp(func(op *pb.RequestOp) bool { return string(op.GetRequestPut().GetKey()) == key })
}

var anyDelete = hasOp(func(op *pb.RequestOp) bool { return op.GetRequestDeleteRange() != nil })

func deletes(txn *pb.TxnRequest) bool { return anyDelete(txn) }

func listsKeys(message any) bool {
	req, _ := message.(*pb.LeaseTimeToLiveRequest)
	return req.GetKeys()
}

func grantsALease(message any) bool {
	_, ok := message.(*pb.LeaseGrantRequest)
	return ok
}

// firstSent returns the first transaction that matches.
func (r *rig) firstSent(match matcher) *pb.TxnRequest {
	r.t.Helper()
	for _, txn := range r.sentTxns() {
		if match(txn) {
			return txn
		}
	}
	r.t.Fatal("no such request was sent")
	return nil
}

// fail keeps the requests that match from etcd, and fails them with err, until mend is called.
func (r *rig) fail(match matcher, err error) (mend func()) {
	var mended atomic.Bool
	r.interceptFirst(func(_ context.Context, _ string, message any) error {
		if match(message) && !mended.Load() {
			return err
		}
		return nil
	})
	return func() { mended.Store(true) }
}

// beforeFirst runs action before the first request that matches is sent. Its hedged attempts wait for that too.
func (r *rig) beforeFirst(match matcher, action func(message any)) {
	var first sync.Once
	r.interceptFirst(func(_ context.Context, _ string, message any) error {
		if match(message) {
			first.Do(func() { action(message) })
		}
		return nil
	})
}

// resetFirst keeps the first request that matches from etcd, and fails it with an error that leaves its outcome unknown.
func (r *rig) resetFirst(match matcher) {
	var taken atomic.Bool
	r.fail(func(message any) bool { return match(message) && !taken.Swap(true) }, errReset)
}

// holdFirst keeps the first request that matches from etcd, until send is called. Later ones pass.
func (r *rig) holdFirst(match matcher) (caught <-chan struct{}, send func()) {
	var taken atomic.Bool
	held, sent := make(chan struct{}), make(chan struct{})
	r.interceptFirst(func(ctx context.Context, _ string, message any) error {
		if !match(message) || taken.Swap(true) {
			return nil
		}
		close(held)
		return pause(ctx, sent)
	})
	return held, sync.OnceFunc(func() { close(sent) })
}

// holdReply lets etcd apply the first request that matches, and keeps the answer until deliver is called. Those that match
// meanwhile, such as its hedged attempts, never reach etcd.
func (r *rig) holdReply(match matcher) (applied <-chan struct{}, deliver func()) {
	var first atomic.Value
	answered, delivered := make(chan struct{}), make(chan struct{})
	r.replied.Store(new(interceptor(func(ctx context.Context, _ string, message any) error {
		if first.Load() != message {
			return nil
		}
		close(answered)
		return pause(ctx, delivered)
	})))
	r.interceptFirst(func(ctx context.Context, _ string, message any) error {
		if !match(message) || closed(delivered) || first.Load() == nil && first.CompareAndSwap(nil, message) {
			return nil
		}
		return pause(ctx, nil)
	})
	return answered, sync.OnceFunc(func() { close(delivered) })
}

// pause holds a request until done is closed, or fails it as gRPC would when its context ends.
func pause(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
}

// abandon makes a call whose grant is held back, and cancels it.
func (r *rig) abandon(take way, caught <-chan struct{}) {
	r.t.Helper()
	ctx, cancel := context.WithCancel(r.t.Context())
	defer cancel()
	result := later(func() error { return take(ctx, r.Client, noWork, etcdlock.WithNote("why")) })
	await(r.t, "the grant to be sent", caught)
	cancel()
	if err := result(); !errors.Is(err, context.Canceled) {
		r.t.Fatalf("the call returned %v", err)
	}
}
