package store

import (
	"context"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdlock/etcdlock/internal/hedge"
)

// GrantLease makes a lease with this ID, and returns its TTL, which etcd may have raised. The etcd client has no call
// that takes an ID, and without one each hedged attempt would make a lease of its own.
func (s *Store) GrantLease(ctx context.Context, id clientv3.LeaseID, ttl time.Duration) (time.Duration, error) {
	return hedge.Do(ctx, s.Hedger, time.Now(), func(ctx context.Context) (time.Duration, error) {
		resp, err := pb.NewLeaseClient(s.etcd.ActiveConnection()).LeaseGrant(ctx,
			&pb.LeaseGrantRequest{ID: int64(id), TTL: int64(ttl / time.Second)}, grpc.WaitForReady(true))
		if err != nil {
			return 0, rpctypes.Error(err)
		}
		return time.Duration(resp.TTL) * time.Second, s.Cluster.Check(resp.Header)
	})
}

// LeaseState is what the leader, or a former one, says of a lease.
type LeaseState struct {
	Known bool
	Left  time.Duration
	Keys  []string // if they were asked for
}

// Lease looks a lease up.
func (s *Store) Lease(ctx context.Context, id clientv3.LeaseID, opts ...clientv3.LeaseOption) (LeaseState, error) {
	return hedge.Do(ctx, s.leaseHedger, time.Now(), func(ctx context.Context) (LeaseState, error) {
		resp, err := s.etcd.TimeToLive(ctx, id, opts...)
		if err != nil {
			return LeaseState{}, err
		}
		state := LeaseState{Known: resp.GrantedTTL > 0, Left: time.Duration(max(resp.TTL, 0)) * time.Second}
		for _, key := range resp.Keys {
			state.Keys = append(state.Keys, string(key))
		}
		return state, s.Cluster.Check(resp.ResponseHeader)
	})
}

// Renew sends a keepalive and reads of one or more keys side by side. It hands over the reads as soon as it has them.
func (s *Store) Renew(ctx context.Context, id clientv3.LeaseID, keys []string, read func([]Read)) (Keepalive, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	keepalive := s.keepalives.Submit(ctx, id)
	reads, readErr := s.renewalReads.Submit(ctx, keys...).Wait()
	if readErr != nil {
		cancel()
		_, _ = keepalive.Wait()
		return Keepalive{}, readErr
	}
	read(reads)
	answers, err := keepalive.Wait()
	if err != nil {
		return Keepalive{}, err
	}
	return answers[0], nil
}

// KeepAliveOnce is for a lease that may have expired. It keeps off the shared streams, which such a lease blocks until
// etcd has revoked it.
func (s *Store) KeepAliveOnce(ctx context.Context, id clientv3.LeaseID) (Keepalive, error) {
	return hedge.Do(ctx, s.leaseHedger, time.Now(), func(ctx context.Context) (Keepalive, error) {
		resp, err := s.etcd.KeepAliveOnce(ctx, id)
		if resp == nil { // "Lease not found" comes with a reply, whose term matters: a former leader may say it.
			return Keepalive{}, newStreamError(err)
		}
		return keepaliveOf(resp.TTL, resp.ResponseHeader), s.Cluster.Check(resp.ResponseHeader)
	})
}
