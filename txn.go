package etcdlock

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// A change is a transaction on one record: a write if its compares hold, and otherwise a read.
type change struct {
	key  string
	puts bool
	txn  clientv3.Op
}

// An outcome is what etcd answered to a change or a read.
type outcome struct {
	wrote    bool
	record   *mvccpb.KeyValue // if nothing was written: the record, or nil if there is none
	revision int64
	term     uint64
}

func putIfAbsent(key, holder string, lease clientv3.LeaseID) *change {
	return &change{key: key, puts: true, txn: clientv3.OpTxn(
		[]clientv3.Cmp{hasToken(key, 0)},
		[]clientv3.Op{clientv3.OpPut(key, holder, clientv3.WithLease(lease))},
		[]clientv3.Op{clientv3.OpGet(key)})}
}

func deleteIf(key string, token Token, owner clientv3.Cmp) *change {
	return &change{key: key, txn: clientv3.OpTxn(
		[]clientv3.Cmp{hasToken(key, token), owner},
		[]clientv3.Op{clientv3.OpDelete(key)},
		[]clientv3.Op{clientv3.OpGet(key)})}
}

// hasToken compares a record's token. That of an absent key is 0.
func hasToken(key string, token Token) clientv3.Cmp {
	return clientv3.Compare(clientv3.ModRevision(key), "=", int64(token))
}

// sendChanges sends one change as it is, and several nested in one transaction.
func (c *Client) sendChanges(ctx context.Context, changes []*change) ([]outcome, error) {
	if len(changes) == 1 {
		resp, err := c.etcd.Do(ctx, changes[0].txn)
		if err != nil {
			return nil, err
		}
		return c.outcomes(resp.Txn()), nil
	}
	ops := make([]clientv3.Op, len(changes))
	put := make(map[string]bool, len(changes))
	for i, ch := range changes {
		// etcd allows one put of a key in a request. After the first the record exists, whoever's it is, so a second
		// grant of the name can only be refused, and needs only to read it.
		if ops[i] = ch.txn; put[ch.key] {
			ops[i] = clientv3.OpGet(ch.key)
		}
		put[ch.key] = ch.puts
	}
	return c.commit(ctx, ops)
}

// sendReads reads records linearizably. A flat transaction of reads costs etcd no raft entry.
func (c *Client) sendReads(ctx context.Context, keys []string) ([]outcome, error) {
	ops := make([]clientv3.Op, len(keys))
	for i, key := range keys {
		ops[i] = clientv3.OpGet(key)
	}
	return c.commit(ctx, ops)
}

func (c *Client) commit(ctx context.Context, ops []clientv3.Op) ([]outcome, error) {
	resp, err := c.etcd.Txn(ctx).Then(ops...).Commit()
	if err != nil {
		return nil, err
	}
	return c.outcomes(resp), nil
}

// outcomes reads one outcome from each operation of a reply, and notes the reply's revision.
func (c *Client) outcomes(resp *clientv3.TxnResponse) []outcome {
	raise(&c.revision, resp.Header.Revision)
	outcomes := make([]outcome, len(resp.Responses))
	for i, op := range resp.Responses {
		if nested := op.GetResponseTxn(); nested != nil {
			op = nested.Responses[0]
		}
		// All writes of a request share its revision, which a nested reply does not carry.
		outcomes[i] = outcome{wrote: wrote(op), revision: resp.Header.Revision, term: resp.Header.RaftTerm}
		if kvs := op.GetResponseRange().GetKvs(); len(kvs) > 0 {
			outcomes[i].record = kvs[0]
		}
	}
	return outcomes
}

// wrote counts deleted keys rather than trusting the compares, which all see the state before the request: of two
// releases of one grant in a request, both pass.
func wrote(op *pb.ResponseOp) bool {
	return op.GetResponsePut() != nil || op.GetResponseDeleteRange().GetDeleted() > 0
}
