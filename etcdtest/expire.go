package etcdtest

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/lease"
)

// ExpireLease ends the lease of key now: when it returns, etcd has deleted every key on that lease, just as if the
// lease had run out. ExpireLease needs a quorum but no credentials, and fails if the key is absent or has no lease. The
// key is the one that etcd stores, with any namespace prefix.
//
// The exception is a lock's record whose lease also carries other locks: then only that record is deleted, and the lease
// stays. So a test loses only the lock that it names, however the etcdlock Client has spread its locks over leases.
func (c *Cluster) ExpireLease(key string) {
	c.do("ExpireLease", func() error {
		leader, err := c.awaitLeader()
		if err != nil {
			return err
		}
		return expireLease(c.ctx, c.members[leader].etcd.Server, key)
	})
}

func expireLease(ctx context.Context, server *etcdserver.EtcdServer, key string) error {
	ctx, cancel := context.WithTimeout(server.AuthStore().WithRoot(ctx), patience)
	defer cancel()
	found, err := server.Range(ctx, &etcdserverpb.RangeRequest{Key: []byte(key)})
	switch {
	case err != nil:
		return fmt.Errorf("read key %q: %w", key, err)
	case len(found.Kvs) == 0:
		return fmt.Errorf("key %q does not exist", key)
	case found.Kvs[0].Lease == 0:
		return fmt.Errorf("key %q has no lease", key)
	}
	state, err := server.LeaseTimeToLive(ctx, &etcdserverpb.LeaseTimeToLiveRequest{ID: found.Kvs[0].Lease, Keys: true})
	if err != nil && !errors.Is(err, lease.ErrLeaseNotFound) {
		return fmt.Errorf("look up the lease of key %q: %w", key, err)
	}
	otherLock := func(other []byte) bool { return string(other) != key && isRecord(string(other)) }
	if isRecord(key) && slices.ContainsFunc(state.GetKeys(), otherLock) {
		if _, err := server.DeleteRange(ctx, &etcdserverpb.DeleteRangeRequest{Key: []byte(key)}); err != nil {
			return fmt.Errorf("delete key %q: %w", key, err)
		}
		return nil
	}
	_, err = server.LeaseRevoke(ctx, &etcdserverpb.LeaseRevokeRequest{ID: found.Kvs[0].Lease})
	if err != nil && !errors.Is(err, lease.ErrLeaseNotFound) {
		return fmt.Errorf("revoke the lease of key %q: %w", key, err)
	}
	return nil
}

// ExpireHolder ends all the locks of a holder now, as its death would after a TTL: when it returns, etcd has deleted
// every record that names holder, under any prefix. It needs a quorum but no credentials, and fails if holder has no lock.
//
// The holder's leases end too, except a lease that also carries another holder's locks: those locks are kept. The
// holder's etcdlock Client goes on running: it learns of the loss, and may take the locks again. All Clients of a
// process have the same holder by default, so give each Client its own Config.Holder.
func (c *Cluster) ExpireHolder(holder string) {
	c.do("ExpireHolder", func() error {
		leader, err := c.awaitLeader()
		if err != nil {
			return err
		}
		return expireHolder(c.ctx, c.members[leader].etcd.Server, holder)
	})
}

func expireHolder(ctx context.Context, server *etcdserver.EtcdServer, holder string) error {
	ctx, cancel := context.WithTimeout(server.AuthStore().WithRoot(ctx), patience)
	defer cancel()
	all, err := server.Range(ctx, &etcdserverpb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}})
	if err != nil {
		return fmt.Errorf("read the keys: %w", err)
	}
	records, shared := map[int64][]*mvccpb.KeyValue{}, map[int64]bool{} // by lease
	for _, kv := range all.Kvs {
		switch {
		case kv.Lease == 0 || !isRecord(string(kv.Key)):
		case string(kv.Value) == holder:
			records[kv.Lease] = append(records[kv.Lease], kv)
		default:
			shared[kv.Lease] = true
		}
	}
	if len(records) == 0 {
		return fmt.Errorf("holder %q has no lock", holder)
	}
	for id, kvs := range records {
		if shared[id] {
			_, err = server.Txn(ctx, deleteUnchanged(kvs))
		} else {
			_, err = server.LeaseRevoke(ctx, &etcdserverpb.LeaseRevokeRequest{ID: id})
		}
		if err != nil && !errors.Is(err, lease.ErrLeaseNotFound) {
			return fmt.Errorf("end the locks of holder %q: %w", holder, err)
		}
	}
	return nil
}

// deleteUnchanged deletes keys at one revision, as a lease's end does. It spares a key that has been put again since it was
// read, which is a later grant.
func deleteUnchanged(kvs []*mvccpb.KeyValue) *etcdserverpb.TxnRequest {
	all := &etcdserverpb.TxnRequest{}
	for _, kv := range kvs {
		one := &etcdserverpb.TxnRequest{
			Compare: []*etcdserverpb.Compare{{
				Key: kv.Key, Target: etcdserverpb.Compare_MOD, TargetUnion: &etcdserverpb.Compare_ModRevision{ModRevision: kv.ModRevision},
			}},
			Success: []*etcdserverpb.RequestOp{{
				Request: &etcdserverpb.RequestOp_RequestDeleteRange{RequestDeleteRange: &etcdserverpb.DeleteRangeRequest{Key: kv.Key}},
			}},
		}
		all.Success = append(all.Success, &etcdserverpb.RequestOp{Request: &etcdserverpb.RequestOp_RequestTxn{RequestTxn: one}})
	}
	return all
}

// isRecord reports whether a key ends with a name, after that name's shard, as record format 1 has it.
func isRecord(key string) bool {
	for i, b := range key {
		if shard := crc32.ChecksumIEEE([]byte(key[i+1:])) % 20; b == '/' && strings.HasSuffix(key[:i], fmt.Sprintf("/%02d", shard)) {
			return true
		}
	}
	return false
}
