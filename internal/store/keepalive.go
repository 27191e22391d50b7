package store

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

	"github.com/etcdlock/etcdlock/internal/batch"
	"github.com/etcdlock/etcdlock/internal/hedge"
)

const maxStreams = 64

// A Keepalive is etcd's answer for one lease. A TTL of zero means that the lease is gone.
type Keepalive struct {
	TTL  time.Duration
	Term uint64
}

func keepaliveOf(seconds int64, header *pb.ResponseHeader) Keepalive {
	return Keepalive{TTL: time.Duration(seconds) * time.Second, Term: header.GetRaftTerm()}
}

// streamPool keeps keepalive streams open between renewals: one, unless many leases fill several batches. A stream that
// fails, or loses the race to another, is closed, and so the pool moves away from an unresponsive member.
//
// The etcd client's KeepAlive would stay on a frozen member, and its KeepAliveOnce logs in for every call.
type streamPool struct {
	store   *Store
	life    context.Context
	idle    chan *stream
	opening chan struct{} // full while a stream is being opened, and that is not yet slow
}

type stream struct {
	rpc   pb.Lease_LeaseKeepAliveClient
	close context.CancelFunc
	used  bool
}

func (p *streamPool) send(ctx context.Context, ids []clientv3.LeaseID) ([]Keepalive, error) {
	s, err := p.take(ctx)
	if err != nil {
		return nil, rpctypes.Error(err)
	}
	keep := context.AfterFunc(ctx, s.close)
	answers, err := p.exchange(s, ids)
	if keep() && err == nil {
		s.used = true
		select {
		case p.idle <- s:
			return answers, nil
		default:
		}
	}
	s.close()
	if _, failed := status.FromError(err); failed && err != nil && s.used {
		// Whatever the error says, a new stream may do better: it has a new auth token. What broke this one has most likely
		// broken the idle ones too, and there is no time to find that out from each.
		if ctx.Err() == nil {
			p.closeIdle()
		}
		return nil, status.Error(codes.Unavailable, rpctypes.ErrorDesc(err))
	}
	return answers, newStreamError(err)
}

func (p *streamPool) closeIdle() {
	for {
		select {
		case s := <-p.idle:
			s.close()
		default:
			return
		}
	}
}

// newStreamError makes a refused auth token a transient failure. A stream logs in first, perhaps on another member than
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
	slow := time.AfterFunc(p.store.Hedger.Delay, func() { <-p.opening })
	defer func() {
		if slow.Stop() {
			<-p.opening
		}
	}()

	life, cancel := context.WithCancel(clientv3.WithRequireLeader(p.life))
	defer context.AfterFunc(ctx, cancel)()
	rpc, err := pb.NewLeaseClient(p.store.etcd.ActiveConnection()).LeaseKeepAlive(life, grpc.WaitForReady(true))
	if err != nil {
		cancel()
		return nil, err
	}
	return &stream{rpc: rpc, close: cancel}, nil
}

// exchange sends all the keepalives before it reads any answer. etcd answers in order, but grpc-proxy does not.
//
// A follower forwards a stream's keepalives to the leader one at a time. If the answers trickle in, the batch is given
// up, to be spread over more streams. One long gap is no trickle, but a pause.
func (p *streamPool) exchange(s *stream, ids []clientv3.LeaseID) ([]Keepalive, error) {
	for _, id := range ids {
		if err := s.rpc.Send(&pb.LeaseKeepAliveRequest{ID: int64(id)}); errors.Is(err, io.EOF) {
			break // Recv has the reason.
		} else if err != nil {
			return nil, err
		}
	}
	byLease := make(map[clientv3.LeaseID]Keepalive, len(ids))
	var last time.Time
	var spent time.Duration
	for i, delay := 0, p.store.Hedger.Delay; i < len(ids); i++ {
		if spent > delay/2 && i <= len(ids)/2 {
			return nil, hedge.Permanent(&batch.TooSlow{Fits: i / 2})
		}
		resp, err := s.rpc.Recv()
		if err != nil {
			return nil, err
		}
		if err := p.store.Cluster.Check(resp.Header); err != nil {
			return nil, err
		}
		now := time.Now()
		if i > 0 {
			spent += min(now.Sub(last), delay/6)
		}
		byLease[clientv3.LeaseID(resp.ID)], last = keepaliveOf(resp.TTL, resp.Header), now
	}
	answers := make([]Keepalive, len(ids))
	for i, id := range ids {
		answers[i] = byLease[id] // One that is missing has term 0, and so does not count.
	}
	return answers, nil
}
