package store

import (
	"context"
	"errors"
	"fmt"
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
	Unless bool // the writes are made if the compares fail, and the reads if they hold
	Put    []Entry
	Lease  clientv3.LeaseID // of the puts
	Delete []string
	Else   []string
}

// An Outcome is what etcd answered to a Change.
type Outcome struct {
	Wrote    bool
	Found    []*mvccpb.KeyValue // if nothing was written: for each key of Else, what it has, or nil
	Revision int64
}

// HasRevision compares a key's mod revision. That of an absent key is 0.
func HasRevision(key string, revision int64) clientv3.Cmp {
	return clientv3.Compare(clientv3.ModRevision(key), "=", revision)
}

// OnLease compares a key's lease.
func OnLease(key string, id clientv3.LeaseID) clientv3.Cmp {
	return clientv3.Compare(clientv3.LeaseValue(key), "=", id)
}

// Write makes a change, for a caller that has been waiting since began. If unknown is true, etcd may have applied, or
// may still apply, an attempt other than the one that was answered.
func (s *Store) Write(ctx context.Context, began time.Time, ch *Change) (out Outcome, unknown bool, err error) {
	if err := s.await(ctx, looked); err != nil {
		return Outcome{}, false, err
	}
	if len(ch.Put) == 0 {
		return s.deletes.Do(ctx, began, ch)
	}
	out, unknown, err = s.puts.Do(ctx, began, ch)
	if errors.Is(err, rpctypes.ErrTooManyOps) {
		err = fmt.Errorf("etcd's --max-txn-ops is below the %d that this needs: %w", ch.longest(), err)
	}
	return out, unknown, err
}

// size keeps a batch within --max-txn-ops, which bounds the number of changes plus the longest list in any one of them.
func (ch *Change) size() int { return max(ch.longest()-1, len(ch.Put), 1) }

func (ch *Change) longest() int { return max(len(ch.If), len(ch.Put)+len(ch.Delete), len(ch.Else)) }

func (ch *Change) op() clientv3.Op {
	writes := make([]clientv3.Op, 0, len(ch.Put)+len(ch.Delete))
	for _, e := range ch.Put {
		writes = append(writes, clientv3.OpPut(e.Key, e.Value, clientv3.WithLease(ch.Lease)))
	}
	for _, key := range ch.Delete {
		writes = append(writes, withKey(deleteOp, key))
	}
	if ch.Unless {
		return clientv3.OpTxn(ch.If, gets(ch.Else), writes)
	}
	return clientv3.OpTxn(ch.If, writes, gets(ch.Else))
}

// The etcd client allocates about a kilobyte to build each Op, so these two are built once and copied.
var getOp, deleteOp = clientv3.OpGet(""), clientv3.OpDelete("")

func withKey(op clientv3.Op, key string) clientv3.Op {
	op.WithKeyBytes([]byte(key))
	return op
}

func gets(keys []string) []clientv3.Op {
	ops := make([]clientv3.Op, len(keys))
	for i, key := range keys {
		ops[i] = withKey(getOp, key)
	}
	return ops
}

// sendChanges sends one change as it is, and several nested in one transaction.
func (s *Store) sendChanges(ctx context.Context, c *conn, changes []*Change) ([]Outcome, error) {
	if len(changes) == 1 {
		resp, err := s.commit(ctx, c, changes[0].op())
		if err != nil {
			return nil, err
		}
		return []Outcome{outcomeOf(resp.Responses, resp.Header.Revision)}, nil
	}
	ops := make([]clientv3.Op, len(changes))
	for i, ch := range changes {
		ops[i] = ch.op()
	}
	resp, err := s.commit(ctx, c, clientv3.OpTxn(nil, ops, []clientv3.Op{changes[0].sample()}))
	if err != nil {
		return nil, err
	}
	outcomes := make([]Outcome, len(changes))
	for i, nested := range resp.Responses {
		// All writes of a request share its revision, which a nested reply does not carry.
		outcomes[i] = outcomeOf(nested.GetResponseTxn().GetResponses(), resp.Header.Revision)
	}
	return outcomes, nil
}

// sample is a write like the change's, for the else branch of a batch. A batch has no compares, so that branch never runs.
// But older servers skip nested transactions when they check permissions and the quota, and they do check this branch.
func (ch *Change) sample() clientv3.Op {
	if len(ch.Put) == 0 {
		return clientv3.OpDelete(ch.Delete[0])
	}
	return clientv3.OpPut(ch.Put[0].Key, "")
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

func (s *Store) commit(ctx context.Context, c *conn, txn clientv3.Op) (*clientv3.TxnResponse, error) {
	resp, err := s.kvOf(c).Do(ctx, txn)
	if err != nil {
		return nil, err
	}
	header := resp.Txn().Header
	if err := s.Cluster.Check(header); err != nil {
		return nil, err
	}
	s.Hedger.SawTerm(header.GetRaftTerm())
	if c == s.borrowed {
		s.prefer(c)
	}
	return resp.Txn(), nil
}
