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

func keepaliveOf(seconds int64, header *pb.ResponseHeader) keepalive {
	return keepalive{ttl: time.Duration(seconds) * time.Second, term: header.GetRaftTerm()}
}

// streamPool keeps keepalive streams open between renewals: one, unless thousands of locks fill several lanes. A
// stream that fails, or loses the race to another, is closed, and so the pool moves away from a bad member.
//
// The etcd client's KeepAlive would stay on a frozen member, and its KeepAliveOnce logs in for every call.
type streamPool struct {
	client  *Client
	idle    chan *stream
	opening chan struct{} // full while a stream is being opened, and that is not yet slow
}

type stream struct {
	rpc   pb.Lease_LeaseKeepAliveClient
	close context.CancelFunc
	used  bool
}

func newStreamPool(c *Client) *streamPool {
	return &streamPool{client: c, idle: make(chan *stream, maxLanes), opening: make(chan struct{}, 1)}
}

func (p *streamPool) sendKeepalives(ctx context.Context, ids []clientv3.LeaseID) ([]keepalive, error) {
	s, err := p.take(ctx)
	if err != nil {
		return nil, rpctypes.Error(err)
	}
	keep := context.AfterFunc(ctx, s.close)
	answers, err := s.exchange(ids)
	if keep() && err == nil {
		s.used = true
		select {
		case p.idle <- s:
			return answers, nil
		default:
		}
	}
	s.close()
	if err != nil && s.used { // Whatever the error says, a new stream may do better: it has a new auth token.
		return nil, status.Error(codes.Unavailable, rpctypes.ErrorDesc(err))
	}
	return answers, newStreamError(err)
}

// newStreamError makes a refused auth token a passing failure. A stream logs in first, perhaps on another member than
// its own, and a member can refuse a simple token until it has applied that login. Only unary calls retry by themselves.
func newStreamError(err error) error {
	if err = rpctypes.Error(err); errors.Is(err, rpctypes.ErrInvalidAuthToken) {
		return status.Error(codes.Unavailable, err.Error())
	}
	return err
}

// take returns an idle stream, or opens one. Opening may mean a login, which is costly for etcd, so attempts take turns
// at it, and meanwhile accept any stream that falls idle.
func (p *streamPool) take(ctx context.Context) (*stream, error) {
	select {
	case s := <-p.idle:
		return s, nil
	default:
	}
	select {
	case s := <-p.idle:
		return s, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	case p.opening <- struct{}{}:
	}
	defer p.client.whenDoneOrSlow(func() { <-p.opening })()

	life, cancel := context.WithCancel(clientv3.WithRequireLeader(p.client.life))
	defer context.AfterFunc(ctx, cancel)()
	rpc, err := pb.NewLeaseClient(p.client.etcd.ActiveConnection()).LeaseKeepAlive(life, grpc.WaitForReady(true))
	if err != nil {
		cancel()
		return nil, err
	}
	return &stream{rpc: rpc, close: cancel}, nil
}

// exchange sends all the keepalives before it reads any answer. etcd answers in order, but grpc-proxy does not.
func (s *stream) exchange(ids []clientv3.LeaseID) ([]keepalive, error) {
	for _, id := range ids {
		if err := s.rpc.Send(&pb.LeaseKeepAliveRequest{ID: int64(id)}); errors.Is(err, io.EOF) {
			break // Recv has the reason.
		} else if err != nil {
			return nil, err
		}
	}
	byLease := make(map[clientv3.LeaseID]keepalive, len(ids))
	for range ids {
		resp, err := s.rpc.Recv()
		if err != nil {
			return nil, err
		}
		byLease[clientv3.LeaseID(resp.ID)] = keepaliveOf(resp.TTL, resp.Header)
	}
	answers := make([]keepalive, len(ids))
	for i, id := range ids {
		answers[i] = byLease[id] // One that is missing has term 0, and so does not count.
	}
	return answers, nil
}
