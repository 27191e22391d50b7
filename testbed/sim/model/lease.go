package model

import (
	"context"
	"errors"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	etcderrors "go.etcd.io/etcd/server/v3/etcdserver/errors"
	"go.etcd.io/etcd/server/v3/lease"
)

func (s service) LeaseGrant(ctx context.Context, r *pb.LeaseGrantRequest) (*pb.LeaseGrantResponse, error) {
	return unary[*pb.LeaseGrantResponse](ctx, func(c call) (response, error) {
		for r.ID == 0 {
			r.ID = locked(s.c, s.c.rng.Int64)
		}
		return c.write(ctx, r)
	})
}

func (service) LeaseRevoke(ctx context.Context, r *pb.LeaseRevokeRequest) (*pb.LeaseRevokeResponse, error) {
	return unary[*pb.LeaseRevokeResponse](ctx, func(c call) (response, error) { return c.write(ctx, r) })
}

func (service) LeaseLeases(ctx context.Context, _ *pb.LeaseLeasesRequest) (*pb.LeaseLeasesResponse, error) {
	return unary[*pb.LeaseLeasesResponse](ctx, func(c call) (response, error) {
		resp := &pb.LeaseLeasesResponse{Header: c.header()}
		for _, l := range c.lessor.Leases() {
			resp.Leases = append(resp.Leases, &pb.LeaseStatus{ID: int64(l.ID)})
		}
		return resp, nil
	})
}

func (service) LeaseTimeToLive(ctx context.Context, r *pb.LeaseTimeToLiveRequest) (*pb.LeaseTimeToLiveResponse, error) {
	return unary[*pb.LeaseTimeToLiveResponse](ctx, func(c call) (response, error) {
		resp := &pb.LeaseTimeToLiveResponse{Header: &pb.ResponseHeader{}, ID: r.ID, TTL: -1}
		return resp, c.atLeader(ctx, func(leader *member) error {
			l := leader.lessor.Lookup(lease.LeaseID(r.ID))
			if l == nil {
				return nil
			}
			if l.Demoted() {
				return lease.ErrNotPrimary
			}
			resp.TTL, resp.GrantedTTL = int64(l.Remaining().Seconds()), l.TTL()
			if r.Keys {
				for _, key := range l.Keys() {
					resp.Keys = append(resp.Keys, []byte(key))
				}
			}
			return nil
		})
	})
}

func (s service) LeaseKeepAlive(stream pb.Lease_LeaseKeepAliveServer) error {
	return relay(stream, route.passesReplies, s.keepAlive)
}

// keepAlive serves one request at a time, so a lease that has expired blocks those behind it until it is revoked.
func (s service) keepAlive(ctx context.Context, m *member, requests <-chan *pb.LeaseKeepAliveRequest,
	send func(*pb.LeaseKeepAliveResponse),
) error {
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case r := <-requests:
			s.c.count(Request)
			resp := &pb.LeaseKeepAliveResponse{Header: m.header(), ID: r.ID} // the header first, as in etcd
			err := m.atLeader(ctx, func(leader *member) error {
				ttl, err := leader.lessor.Renew(lease.LeaseID(r.ID))
				if errors.Is(err, lease.ErrLeaseNotFound) {
					return nil
				}
				if resp.TTL = max(ttl, 0); err == nil && s.c.Leader() != leader.index {
					s.c.count(StaleKeepalive)
				}
				return err
			})
			if err != nil {
				return err
			}
			send(resp)
		}
	}
}

// atLeader has a request served by whichever member this one takes for the leader, with no word to a quorum. It tries
// again for as long as that member cannot be reached, or says that it is not the leader.
func (m *member) atLeader(ctx context.Context, serve func(leader *member) error) error {
	const retryPause = 50 * time.Millisecond
	c := m.c
	limit, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	for ok := true; ok; ok = sleep(limit, retryPause) {
		var leader *member
		if !c.await(limit, func() bool { leader = m.leader; return leader != nil }) {
			return etcderrors.ErrNoLeader
		}
		if leader != m && !sleep(limit, locked(c, c.hop)) {
			break
		}
		var known int
		var reached bool
		answers := c.await(limit, func() bool {
			known = leader.known
			reached = leader == m || m.state != Isolated && leader.state != Isolated && leader.state != Down
			return !reached || leader.state != Frozen
		})
		if answers && reached && leader.catchUp(limit, known) && serve(leader) == nil {
			return nil
		}
	}
	return timeout(ctx)
}
