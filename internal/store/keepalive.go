package store

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"github.com/etcdlock/etcdlock/internal/hedge"
)

var (
	// ErrGone means that etcd no longer has a lease.
	ErrGone = errors.New("its lease has ended")
	// ErrOldLeader means that an answer about a lease does not count, because a former leader gave it.
	ErrOldLeader = fmt.Errorf("%w: a former leader answered for the lease", hedge.ErrUnavailable)

	errProxy = errors.New("the endpoint is a grpc-proxy, which cannot renew a lease for a user with a password; " +
		"connect to etcd's members directly")
)

// Judge says whether an answer about a lease counts, given the raft term of a linearizable read.
//
// A keepalive alone proves no quorum: a deposed leader still answers, and extends nothing. If the read saw no newer
// term, then either the keepalive reached the real leader, or a later leader gives the lease a whole TTL on taking over.
// Either happens after the first of the keepalive and the read was sent, so the lease's time is counted from that send.
func (l LeaseState) Judge(readTerm uint64) error {
	switch {
	case readTerm > l.Term:
		return ErrOldLeader
	case l.TTL <= 0:
		return ErrGone
	default:
		return nil
	}
}

// KeepAlive extends a lease once. The caller must Judge the answer.
func (s *Store) KeepAlive(ctx context.Context, id clientv3.LeaseID) (LeaseState, error) {
	return hedge.DoFromMemory(ctx, s.Hedger, func(ctx context.Context) (LeaseState, error) {
		return s.keepAlive(ctx, s.borrowed, id)
	})
}

// checkRenewable finds out, before the first lease is made, whether a lease could be renewed. It sends a keepalive for a
// random lease ID, since any answer will do.
func (s *Store) checkRenewable(ctx context.Context) error {
	if s.etcd.Username == "" || s.renewable.Load() {
		return nil
	}
	_, err := s.KeepAlive(ctx, newLeaseID())
	s.renewable.Store(err == nil)
	return err
}

// keepAlive makes one attempt, which fails at once if there is no connection.
func (s *Store) keepAlive(ctx context.Context, c *conn, id clientv3.LeaseID) (LeaseState, error) {
	send := streamKeepAlive
	if s.etcd.Username != "" {
		send = unaryKeepAlive
	}
	resp, err := send(ctx, c.grpc, &pb.LeaseKeepAliveRequest{ID: int64(id)})
	if err != nil {
		return LeaseState{}, err
	}
	return LeaseState{TTL: seconds(resp.TTL), Left: seconds(resp.TTL), Term: resp.Header.GetRaftTerm()}, s.Cluster.Check(resp.Header)
}

// streamKeepAlive opens a stream for one message. A stream that stayed open would stay on a frozen member, and would hold
// up a member that is stopping.
func streamKeepAlive(ctx context.Context, cc *grpc.ClientConn, req *pb.LeaseKeepAliveRequest) (*pb.LeaseKeepAliveResponse, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := pb.NewLeaseClient(cc).LeaseKeepAlive(ctx)
	if err == nil {
		err = stream.Send(req)
	}
	if err != nil && !errors.Is(err, io.EOF) { // After EOF, Recv has the reason.
		return nil, rpctypes.Error(err)
	}
	resp, err := stream.Recv()
	return resp, rpctypes.Error(err)
}

// unaryKeepAlive is for a user with a password. The etcd client logs in for each stream, which costs etcd a bcrypt hash
// and a raft entry, but not for a unary call.
//
// grpc-proxy cancels such a call unanswered, and the etcd client would repeat it a hundred times. So OnFinish checks
// each try, and ends the call at the third such cancellation. One alone proves nothing, since a member can cancel a try too.
func unaryKeepAlive(ctx context.Context, cc *grpc.ClientConn, req *pb.LeaseKeepAliveRequest) (*pb.LeaseKeepAliveResponse, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	resp := new(pb.LeaseKeepAliveResponse)
	var cancelled atomic.Int32
	err := cc.Invoke(ctx, "/etcdserverpb.Lease/LeaseKeepAlive", req, resp, grpc.OnFinish(func(err error) {
		if status.Convert(err).Message() == context.Canceled.Error() && cancelled.Add(1) == 3 {
			cancel(errProxy) // If the caller had cancelled the call, its cause stays.
		}
	}))
	if errors.Is(context.Cause(ctx), errProxy) {
		return nil, hedge.Permanent(errProxy)
	}
	return resp, rpctypes.Error(err)
}
