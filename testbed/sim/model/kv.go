package model

import (
	"context"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/server/v3/etcdserver/txn"
)

const maxTxnOps = 128

func (service) Range(ctx context.Context, r *pb.RangeRequest) (*pb.RangeResponse, error) {
	return unary[*pb.RangeResponse](ctx, func(c call) (response, error) {
		if len(r.Key) == 0 {
			return nil, rpctypes.ErrGRPCEmptyKey
		}
		if !r.Serializable {
			if err := c.linearize(ctx); err != nil {
				return nil, err
			}
		}
		resp, _, err := txn.Range(ctx, silent, c.store, r)
		return resp, err
	})
}

func (service) Put(ctx context.Context, r *pb.PutRequest) (*pb.PutResponse, error) {
	return unary[*pb.PutResponse](ctx, func(c call) (response, error) {
		if err := checkPut(r); err != nil {
			return nil, err
		}
		return c.write(ctx, r)
	})
}

func (service) DeleteRange(ctx context.Context, r *pb.DeleteRangeRequest) (*pb.DeleteRangeResponse, error) {
	return unary[*pb.DeleteRangeResponse](ctx, func(c call) (response, error) {
		if len(r.Key) == 0 {
			return nil, rpctypes.ErrGRPCEmptyKey
		}
		return c.write(ctx, r)
	})
}

func (service) Compact(ctx context.Context, r *pb.CompactionRequest) (*pb.CompactionResponse, error) {
	return unary[*pb.CompactionResponse](ctx, func(c call) (response, error) { return c.write(ctx, r) })
}

func (service) Txn(ctx context.Context, r *pb.TxnRequest) (*pb.TxnResponse, error) {
	return unary[*pb.TxnResponse](ctx, func(c call) (response, error) {
		if err := checkOps(r, maxTxnOps); err != nil {
			return nil, err
		}
		if _, ok := writesOf(r); !ok {
			return nil, rpctypes.ErrGRPCDuplicateKey
		}
		if !txn.IsTxnReadonly(r) {
			return c.write(ctx, r)
		}
		if !txn.IsTxnSerializable(r) {
			if err := c.linearize(ctx); err != nil {
				return nil, err
			}
		}
		resp, _, err := txn.Txn(ctx, silent, r, true, c.store, c.lessor)
		return resp, err
	})
}

// etcd does not export the checks that follow.

func checkPut(r *pb.PutRequest) error {
	switch {
	case len(r.Key) == 0:
		return rpctypes.ErrGRPCEmptyKey
	case r.IgnoreValue && len(r.Value) > 0:
		return rpctypes.ErrGRPCValueProvided
	case r.IgnoreLease && r.Lease != 0:
		return rpctypes.ErrGRPCLeaseProvided
	}
	return nil
}

// checkOps gives each nested transaction what its parent leaves of the budget.
func checkOps(r *pb.TxnRequest, budget int) (err error) {
	if budget -= max(len(r.Compare), len(r.Success), len(r.Failure)); budget < 0 {
		return rpctypes.ErrGRPCTooManyOps
	}
	if slices.ContainsFunc(r.Compare, func(c *pb.Compare) bool { return len(c.Key) == 0 }) {
		return rpctypes.ErrGRPCEmptyKey
	}
	for _, op := range slices.Concat(r.Success, r.Failure) {
		switch {
		case op.GetRequestTxn() != nil:
			err = checkOps(op.GetRequestTxn(), budget)
		case op.GetRequestPut() != nil:
			err = checkPut(op.GetRequestPut())
		case len(op.GetRequestRange().GetKey()) == 0 && len(op.GetRequestDeleteRange().GetKey()) == 0:
			err = rpctypes.ErrGRPCEmptyKey
		}
		if err != nil {
			return err
		}
	}
	return nil
}

type writes struct {
	puts    []string
	deletes []*pb.DeleteRangeRequest
}

func (w writes) touch(key string) bool {
	return slices.Contains(w.puts, key) || slices.ContainsFunc(w.deletes, func(d *pb.DeleteRangeRequest) bool {
		if len(d.RangeEnd) == 0 {
			return key == string(d.Key)
		}
		return string(d.Key) <= key && key < string(d.RangeEnd)
	})
}

// writesOf returns what either branch may write, unless one puts a key that it also puts or deletes elsewhere. Like
// etcd, it misses a nested put that only a later nested transaction deletes.
func writesOf(r *pb.TxnRequest) (all writes, ok bool) {
	for _, branch := range [][]*pb.RequestOp{r.Success, r.Failure} {
		var w writes
		for _, op := range branch {
			if d := op.GetRequestDeleteRange(); d != nil {
				w.deletes = append(w.deletes, d)
			}
		}
		for _, op := range branch {
			if t := op.GetRequestTxn(); t != nil {
				nested, ok := writesOf(t)
				if !ok || slices.ContainsFunc(nested.puts, w.touch) {
					return writes{}, false
				}
				w.puts, w.deletes = append(w.puts, nested.puts...), append(w.deletes, nested.deletes...)
			}
		}
		for _, op := range branch {
			if p := op.GetRequestPut(); p != nil {
				if w.touch(string(p.Key)) {
					return writes{}, false
				}
				w.puts = append(w.puts, string(p.Key))
			}
		}
		all.puts, all.deletes = append(all.puts, w.puts...), append(all.deletes, w.deletes...)
	}
	return all, true
}
