package etcdlock

import (
	"context"
	"errors"
	"io"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// A keepalive is etcd's answer for one lease. A TTL of zero means that the lease is gone.
type keepalive struct {
	ttl  time.Duration
	term uint64
}

// streamPool keeps keepalive streams open between renewals: one, unless thousands of locks fill several lanes. A
// stream that fails, or loses the race to another, is closed, and so the pool moves away from a bad member.
//
// The etcd client's KeepAlive would stay on a frozen member, and its KeepAliveOnce logs in for every call.
type streamPool struct {
	client *Client
	idle   chan *stream
}

type stream struct {
	ctx   context.Context
	close context.CancelFunc
	rpc   pb.Lease_LeaseKeepAliveClient // nil until first used
}

func newStreamPool(c *Client) *streamPool {
	return &streamPool{client: c, idle: make(chan *stream, maxLanes)}
}

func (p *streamPool) sendKeepalives(ctx context.Context, ids []clientv3.LeaseID) ([]keepalive, error) {
	s := &stream{}
	select {
	case s = <-p.idle:
	default:
		s.ctx, s.close = context.WithCancel(clientv3.WithRequireLeader(p.client.life))
	}
	used := s.rpc != nil

	keep := context.AfterFunc(ctx, s.close)
	answers, err := s.exchange(p.client.etcd.ActiveConnection(), ids)
	if keep() && err == nil {
		select {
		case p.idle <- s:
			return answers, nil
		default:
		}
	}
	s.close()
	if err != nil && used { // Whatever the error says, a new stream may do better: it has a new auth token.
		return nil, status.Error(codes.Unavailable, rpctypes.ErrorDesc(err))
	}
	return answers, rpctypes.Error(err)
}

// exchange sends all the keepalives before it reads any answer. etcd answers a stream in order.
func (s *stream) exchange(conn *grpc.ClientConn, ids []clientv3.LeaseID) (answers []keepalive, err error) {
	if s.rpc == nil {
		if s.rpc, err = pb.NewLeaseClient(conn).LeaseKeepAlive(s.ctx, grpc.WaitForReady(true)); err != nil {
			return nil, err
		}
	}
	for _, id := range ids {
		if err := s.rpc.Send(&pb.LeaseKeepAliveRequest{ID: int64(id)}); errors.Is(err, io.EOF) {
			break // Recv has the reason.
		} else if err != nil {
			return nil, err
		}
	}
	for _, id := range ids {
		resp, err := s.rpc.Recv()
		if err != nil {
			return nil, err
		}
		if resp.ID != int64(id) {
			return nil, status.Error(codes.Unavailable, "keepalives were answered out of order")
		}
		answers = append(answers, keepalive{ttl: time.Duration(resp.TTL) * time.Second, term: resp.Header.GetRaftTerm()})
	}
	return answers, nil
}
