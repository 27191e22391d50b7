package main

import (
	"context"
	"errors"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// maxBatch is how many nested transactions fit under etcd's default --max-txn-ops.
const maxBatch = 126

// bareCycles is the work of n callers with no library at all, which is the limit that any library could reach. The
// callers are split into fixed batches of one size. A batch takes all its names in one request, and releases them in another.
func bareCycles(ctx context.Context, t *turn, n int) ([]step, error) {
	c, err := t.dial()
	if err != nil {
		return nil, err
	}
	lease, err := c.etcd.Grant(ctx, int64(patience.Seconds()))
	if err != nil {
		return nil, err
	}
	batches := min(n, 2) // so that the client works on one while etcd commits the other
	for n%batches != 0 || n/batches > maxBatch {
		batches++
	}
	t.callsPerStep = n / batches
	steps := make([]step, batches)
	for i := range steps {
		keys := make([]string, t.callsPerStep)
		for j := range keys {
			keys[j] = "/bare/" + lockName(i*len(keys)+j)
		}
		steps[i] = func(ctx context.Context) error {
			token, err := commitEach(ctx, c.etcd, keys, 0, func(key string) clientv3.Op {
				return clientv3.OpPut(key, "holder", clientv3.WithLease(lease.ID))
			})
			if err == nil {
				_, err = commitEach(ctx, c.etcd, keys, token, func(key string) clientv3.Op { return clientv3.OpDelete(key) })
			}
			return err
		}
	}
	return steps, nil
}

// commitEach writes each key if it has that mod revision, all in one request, and returns the new revision.
func commitEach(ctx context.Context, etcd clientv3.KV, keys []string, revision int64, write func(string) clientv3.Op) (int64, error) {
	ops := pluck(keys, func(key string) clientv3.Op {
		unchanged := clientv3.Compare(clientv3.ModRevision(key), "=", revision)
		return clientv3.OpTxn([]clientv3.Cmp{unchanged}, []clientv3.Op{write(key)}, []clientv3.Op{clientv3.OpGet(key)})
	})
	request := ops[0]
	if len(ops) > 1 {
		request = clientv3.OpTxn(nil, ops, nil)
	}
	response, err := etcd.Do(ctx, request)
	if err != nil {
		return 0, err
	}
	txn := response.Txn()
	succeeded := txn.Succeeded
	for _, op := range txn.Responses {
		if nested := op.GetResponseTxn(); nested != nil && !nested.Succeeded {
			succeeded = false
		}
	}
	if !succeeded {
		return 0, errors.New("a bare transaction's compare failed")
	}
	return txn.Header.Revision, nil
}
