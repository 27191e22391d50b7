package store

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdlock/etcdlock/internal/hedge"
)

// LeaseState is what the leader, or a former one, says of a lease. The leader answers from memory, so Keys may be out of date.
type LeaseState struct {
	TTL  time.Duration // as granted; zero if the lease is unknown
	Left time.Duration // rounded down to whole seconds
	Keys []string      // those of the library; only [Store.Lease] sets them
	Term uint64
}

func newLeaseID() clientv3.LeaseID { return clientv3.LeaseID(1 + rand.Int64N(math.MaxInt64)) }

func seconds(n int64) time.Duration { return time.Duration(max(n, 0)) * time.Second }

// Granted is a lease that has been made.
type Granted struct {
	ID   clientv3.LeaseID
	TTL  time.Duration // etcd may have raised it
	Sent time.Time     // etcd made the lease no earlier
}

// GrantLease makes a lease. The ID is chosen here, since each hedged attempt would otherwise make a lease of its own. The
// etcd client's Grant takes no ID, so GrantLease calls gRPC directly.
func (s *Store) GrantLease(ctx context.Context, ttl time.Duration) (Granted, error) {
	if err := s.checkRenewable(ctx); err != nil {
		return Granted{}, err
	}
	s.Cluster.commit()
	var next atomic.Int64
	next.Store(int64(newLeaseID()))
	began := time.Now()
	return hedge.Do(ctx, s.Hedger, began, func(ctx context.Context) (Granted, error) {
		id, sent := next.Load(), time.Now()
		resp, err := pb.NewLeaseClient(s.etcd.ActiveConnection()).LeaseGrant(ctx,
			&pb.LeaseGrantRequest{ID: id, TTL: int64(ttl / time.Second)}, grpc.WaitForReady(true))
		if err = rpctypes.Error(err); errors.Is(err, rpctypes.ErrLeaseExist) { // Another attempt made it, perhaps the first.
			return Granted{clientv3.LeaseID(id), ttl, began}, nil
		} else if err != nil {
			return Granted{}, err
		}
		if err = s.Cluster.Check(resp.Header); err != nil { // A stray cluster would now say that this ID exists.
			next.Store(int64(newLeaseID()))
			return Granted{}, err
		}
		return Granted{clientv3.LeaseID(id), seconds(resp.TTL), sent}, nil
	})
}

// Lease looks a lease up, with its keys. A follower busy-loops on this request while its leader is dead, so
// call Lease only after a read has been answered, which shows that there is a leader.
func (s *Store) Lease(ctx context.Context, id clientv3.LeaseID) (LeaseState, error) {
	return hedge.DoFromMemory(ctx, s.Hedger, func(ctx context.Context) (LeaseState, error) {
		c := s.renewing()
		defer c.letGo()
		return s.lookUp(ctx, c, id)
	})
}

// TimeLeft is Lease without the keys. Unlike Lease, it works on an etcd client that has no connection, as in an embedded server.
func (s *Store) TimeLeft(ctx context.Context, id clientv3.LeaseID) (LeaseState, error) {
	return hedge.DoFromMemory(ctx, s.Hedger, func(ctx context.Context) (LeaseState, error) {
		resp, err := s.etcd.TimeToLive(ctx, id)
		if err != nil {
			return LeaseState{}, err
		}
		return LeaseState{TTL: seconds(resp.GrantedTTL), Left: seconds(resp.TTL), Term: resp.GetRaftTerm()}, s.Cluster.Check(resp.ResponseHeader)
	})
}

// lookUp goes past the etcd client's wrappers, so that the keys show which namespace they are in.
func (s *Store) lookUp(ctx context.Context, c *conn, id clientv3.LeaseID) (LeaseState, error) {
	resp, err := pb.NewLeaseClient(c.grpc).LeaseTimeToLive(ctx, &pb.LeaseTimeToLiveRequest{ID: int64(id), Keys: true},
		grpc.WaitForReady(true), grpc.MaxCallRecvMsgSize(math.MaxInt32))
	if err != nil {
		return LeaseState{}, rpctypes.Error(err)
	}
	if err := s.Cluster.Check(resp.Header); err != nil {
		return LeaseState{}, err
	}
	state := LeaseState{TTL: seconds(resp.GrantedTTL), Left: seconds(resp.TTL), Term: resp.Header.GetRaftTerm()}
	for _, stored := range resp.Keys {
		if namespace, key, ok := s.cfg.Split(string(stored)); ok {
			if state.Keys = append(state.Keys, key); s.namespace.Load() == nil {
				s.namespace.Store(new(namespace))
			}
		}
	}
	return state, nil
}
