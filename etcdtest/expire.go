package etcdtest

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/lease"
)

// ExpireLease ends the lease of key now: when it returns, etcd has deleted every key on that lease, just as if it had
// run out. It needs a quorum but no credentials, and fails if the key is absent or has no lease. The key is the one
// that etcd stores, with any namespace prefix.
//
// If key is a lock's record, and other locks share its lease, that record alone is deleted. So a test loses the lock that
// it names, and no other, whichever leases the Client has chosen.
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

// isRecord reports whether a key ends with a name, after that name's shard, as record format 1 has it.
func isRecord(key string) bool {
	for i, b := range key {
		if shard := crc32.ChecksumIEEE([]byte(key[i+1:])) % 20; b == '/' && strings.HasSuffix(key[:i], fmt.Sprintf("/%02d", shard)) {
			return true
		}
	}
	return false
}
