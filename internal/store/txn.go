package store

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// An Entry is a key and its value.
type Entry struct{ Key, Value string }

// A Change is a transaction: puts or deletes if its compares hold, and otherwise reads.
type Change struct {
	If     []clientv3.Cmp
	Put    []Entry
	Lease  clientv3.LeaseID // of the puts
	Delete []string
	Else   []string
}

// An Outcome is what etcd answered to a Change.
type Outcome struct {
	Wrote bool
	// Skipped means that only the reads were made, because an earlier change in the batch puts one of the same keys.
	Skipped  bool
	Found    []*mvccpb.KeyValue // if nothing was written: for each key of Else, what it has, or nil
	Revision int64
}

// Empty reports that the reads found no key.
func (o Outcome) Empty() bool {
	return !slices.ContainsFunc(o.Found, func(kv *mvccpb.KeyValue) bool { return kv != nil })
}

// HasRevision compares a key's mod revision. That of an absent key is 0.
func HasRevision(key string, revision int64) clientv3.Cmp {
	return clientv3.Compare(clientv3.ModRevision(key), "=", revision)
}

// OnLease compares a key's lease.
func OnLease(key string, id clientv3.LeaseID) clientv3.Cmp {
	return clientv3.Compare(clientv3.LeaseValue(key), "=", id)
}

// Write makes a change, for a caller that has been waiting since began. Unknown means that some attempt, other than the
// one answered, may have been applied or may be yet.
func (s *Store) Write(ctx context.Context, began time.Time, ch *Change) (out Outcome, unknown bool, err error) {
	if len(ch.Put) == 0 {
		return s.deletes.Do(ctx, began, ch)
	}
	for again := true; again; {
		var lost bool
		out, lost, err = s.puts.Do(ctx, began, ch)
		unknown = unknown || lost
		again = err == nil && out.Skipped && out.Empty() // The earlier change need not have taken its keys.
	}
	if errors.Is(err, rpctypes.ErrTooManyOps) {
		err = fmt.Errorf("etcd's --max-txn-ops is below the %d that this needs: %w", max(len(ch.If), len(ch.Put)), err)
	}
	return out, unknown, err
}

// size keeps a batch within --max-txn-ops, which bounds the number of changes plus the longest list in any one of them.
func (ch *Change) size() int { return max(len(ch.If)-1, len(ch.Put), len(ch.Delete), len(ch.Else)) }

func (ch *Change) op() clientv3.Op {
	writes := make([]clientv3.Op, 0, len(ch.Put)+len(ch.Delete))
	for _, e := range ch.Put {
		writes = append(writes, clientv3.OpPut(e.Key, e.Value, clientv3.WithLease(ch.Lease)))
	}
	for _, key := range ch.Delete {
		writes = append(writes, clientv3.OpDelete(key))
	}
	return clientv3.OpTxn(ch.If, writes, gets(ch.Else))
}

func gets(keys []string) []clientv3.Op {
	ops := make([]clientv3.Op, len(keys))
	for i, key := range keys {
		ops[i] = clientv3.OpGet(key)
	}
	return ops
}

// sendChanges sends one change as it is, and several nested in one transaction.
func (s *Store) sendChanges(ctx context.Context, changes []*Change) ([]Outcome, error) {
	if len(changes) == 1 {
		resp, err := s.commit(ctx, changes[0].op())
		if err != nil {
			return nil, err
		}
		return []Outcome{outcomeOf(resp.Responses, resp.Header.Revision)}, nil
	}
	ops, skipped := make([]clientv3.Op, len(changes)), make([]bool, len(changes))
	put := make(map[string]bool, len(changes))
	for i, ch := range changes {
		// etcd allows one put of a key in a request, whether or not its compares hold.
		if skipped[i] = slices.ContainsFunc(ch.Put, func(e Entry) bool { return put[e.Key] }); skipped[i] {
			ops[i] = clientv3.OpTxn(nil, gets(ch.Else), nil)
			continue
		}
		ops[i] = ch.op()
		for _, e := range ch.Put {
			put[e.Key] = true
		}
	}
	resp, err := s.commit(ctx, clientv3.OpTxn(nil, ops, nil))
	if err != nil {
		return nil, err
	}
	outcomes := make([]Outcome, len(changes))
	for i, nested := range resp.Responses {
		// All writes of a request share its revision, which a nested reply does not carry.
		outcomes[i] = outcomeOf(nested.GetResponseTxn().GetResponses(), resp.Header.Revision)
		outcomes[i].Skipped = skipped[i]
	}
	return outcomes, nil
}

// outcomeOf counts deleted keys rather than trusting the compares, which all see the state before the request: of two
// releases of one grant in a request, both pass.
func outcomeOf(ops []*pb.ResponseOp, revision int64) Outcome {
	out := Outcome{Revision: revision}
	if out.Wrote = len(ops) > 0 && (ops[0].GetResponsePut() != nil || ops[0].GetResponseDeleteRange().GetDeleted() > 0); !out.Wrote {
		for _, op := range ops {
			out.Found = append(out.Found, found(op))
		}
	}
	return out
}

func found(op *pb.ResponseOp) *mvccpb.KeyValue {
	if kvs := op.GetResponseRange().GetKvs(); len(kvs) > 0 {
		return kvs[0]
	}
	return nil
}

func (s *Store) commit(ctx context.Context, txn clientv3.Op) (*clientv3.TxnResponse, error) {
	resp, err := s.etcd.Do(ctx, txn)
	if err != nil {
		return nil, err
	}
	header := resp.Txn().Header
	if err := s.Cluster.Check(header); err != nil {
		return nil, err
	}
	s.Hedger.SawTerm(header.GetRaftTerm())
	s.leaseHedger.SawTerm(header.GetRaftTerm())
	return resp.Txn(), nil
}
