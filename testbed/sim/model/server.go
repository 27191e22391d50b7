package model

import (
	"context"
	"errors"
	"io"
	"net"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	etcderrors "go.etcd.io/etcd/server/v3/etcdserver/errors"
	"go.etcd.io/etcd/server/v3/lease"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"google.golang.org/grpc"
)

// A service is etcd's KV, Lease and Watch services, and its member list, for all members.
type service struct {
	pb.ClusterServer // nil: the membership never changes
	c                *Cluster
}

func (c *Cluster) serve() {
	const handlers = 16 // are kept, so that their stacks need not grow anew for each call
	c.listener = listener{make(chan net.Conn), c.life.Done()}
	c.server = grpc.NewServer(grpc.WaitForHandlers(true), grpc.NumStreamWorkers(handlers),
		grpc.StaticConnWindowSize(windowSize), grpc.StaticStreamWindowSize(windowSize),
		grpc.ReadBufferSize(bufferSize), grpc.WriteBufferSize(bufferSize))
	s := service{c: c}
	pb.RegisterKVServer(c.server, s)
	pb.RegisterLeaseServer(c.server, s)
	pb.RegisterWatchServer(c.server, s)
	pb.RegisterClusterServer(c.server, s)
	c.tasks.Go(func() { _ = c.server.Serve(c.listener) }) // it fails only because the listener is closed
}

func (s service) MemberList(ctx context.Context, r *pb.MemberListRequest) (*pb.MemberListResponse, error) {
	return unary[*pb.MemberListResponse](ctx, func(c call) (response, error) {
		if r.Linearizable {
			if err := c.linearize(ctx); err != nil {
				return nil, err
			}
		}
		resp := &pb.MemberListResponse{Header: c.header()}
		for _, m := range s.c.members {
			if m == c.member || !s.c.cfg.Stray {
				resp.Members = append(resp.Members, &pb.Member{ID: uint64(m.index + 1)})
			}
		}
		return resp, nil
	})
}

var grpcErrors = map[error]error{
	etcderrors.ErrKeyNotFound:   rpctypes.ErrGRPCKeyNotFound,
	etcderrors.ErrLeaderChanged: rpctypes.ErrGRPCLeaderChanged,
	etcderrors.ErrNoLeader:      rpctypes.ErrGRPCNoLeader,
	etcderrors.ErrNoSpace:       rpctypes.ErrGRPCNoSpace,
	etcderrors.ErrTimeout:       rpctypes.ErrGRPCTimeout,
	lease.ErrLeaseExists:        rpctypes.ErrGRPCLeaseExist,
	lease.ErrLeaseNotFound:      rpctypes.ErrGRPCLeaseNotFound,
	lease.ErrLeaseTTLTooLarge:   rpctypes.ErrGRPCLeaseTTLTooLarge,
	mvcc.ErrCompacted:           rpctypes.ErrGRPCCompacted,
	mvcc.ErrFutureRev:           rpctypes.ErrGRPCFutureRev,
}

func toGRPC(err error) error {
	if known, ok := grpcErrors[err]; ok {
		return known
	}
	return err
}

// A call is a unary request that has reached its member.
type call struct {
	*member
	mishap Mishap
	late   time.Duration
}

// unary carries a request over its link, has it served, and carries the answer back.
func unary[R response](ctx context.Context, serve func(call) (response, error)) (none R, _ error) {
	r := routeOf(ctx)
	c, call := r.link.c, call{member: r.member}
	c.mu.Lock()
	c.counts[Request]++
	call.mishap, call.late = r.fate()
	there, back := r.latency(), r.latency()
	c.mu.Unlock()
	lose := func(i Incident) (R, error) {
		c.count(i)
		<-ctx.Done()
		return none, ctx.Err()
	}

	if call.mishap == LoseRequest {
		return lose(RequestLost)
	}
	// What has been sent arrives, even if the caller has left.
	if !sleep(c.life, there) || !c.await(c.life, r.passesRequests) {
		return none, rpctypes.ErrGRPCStopped
	}
	var resp response
	err := r.admit(ctx)
	if err == nil {
		resp, err = serve(call)
	}
	if err == nil {
		r.member.fill(resp.GetHeader())
	}
	switch {
	case call.mishap == LoseReply:
		return lose(ReplyLost)
	case !c.await(ctx, r.passesReplies) || !sleep(ctx, back):
		return none, ctx.Err()
	case err != nil:
		return none, toGRPC(err)
	}
	return resp.(R), nil
}

// write proposes a request, and has the mishaps of writes befall it.
func (c call) write(ctx context.Context, request message) (response, error) {
	switch c.mishap {
	case Overload:
		return nil, rpctypes.ErrGRPCRequestTooManyRequests
	case ApplyLate:
		return c.propose(ctx, request, c.late)
	case Strand:
		if _, isTxn := request.(*pb.TxnRequest); !isTxn {
			return c.propose(ctx, request, 0)
		}
		if needsSpace(request) {
			_, _ = c.propose(ctx, request, 0)
		}
		<-ctx.Done()
		return nil, ctx.Err()
	case Double:
		_, _ = c.propose(ctx, request, 0)
	case DoubleLate:
		left, leave := context.WithCancel(ctx)
		leave()
		_, _ = c.propose(left, request, c.late)
	default:
		return c.propose(ctx, request, 0)
	}
	c.c.count(RequestDoubled)
	return nil, rpctypes.ErrGRPCCanceled
}

type stream[Req, Resp message] interface {
	Context() context.Context
	Recv() (Req, error)
	Send(Resp) error
}

// relay carries a stream's messages over its link, in order, for as long as serve runs.
func relay[Req, Resp message](s stream[Req, Resp], passes func(route) bool,
	serve func(ctx context.Context, m *member, requests <-chan Req, send func(Resp)) error,
) error {
	r := routeOf(s.Context())
	c := r.link.c
	ctx, end := context.WithCancelCause(s.Context())
	defer end(nil)
	passesBack := func() bool { return passes(r) }
	if !c.await(ctx, r.passesRequests) {
		return ctx.Err()
	}
	if err := r.admit(ctx); err != nil {
		sleep(ctx, 2*locked(c, r.latency))
		return err
	}
	if requiresLeader(ctx) {
		led := locked(c, func() context.Context { return r.member.led })
		defer context.AfterFunc(led, func() { end(rpctypes.ErrGRPCNoLeader) })()
	}

	requests := make(chan Req)
	inbound, outbound := newWire[Req](ctx, r), newWire[Resp](ctx, r)
	c.tasks.Go(func() {
		for {
			req, err := s.Recv()
			if err != nil {
				if !errors.Is(err, io.EOF) {
					end(err)
				}
				return
			}
			inbound.send(req)
		}
	})
	c.tasks.Go(func() {
		inbound.deliver(r.passesRequests, func(req Req) {
			select {
			case requests <- req:
			case <-ctx.Done():
			}
		})
	})
	c.tasks.Go(func() { end(serve(ctx, r.member, requests, outbound.send)) })
	outbound.deliver(passesBack, func(resp Resp) { _ = s.Send(resp) }) // a failure ends the context
	c.await(s.Context(), passesBack)
	return toGRPC(context.Cause(ctx))
}

// A wire is one direction of a stream.
type wire[T message] struct {
	ctx   context.Context
	route route
	queue chan timed[T]
}

type timed[T message] struct {
	message T
	due     time.Time
}

func newWire[T message](ctx context.Context, r route) wire[T] {
	const window = 32
	return wire[T]{ctx, r, make(chan timed[T], window)}
}

func (w wire[T]) send(m T) {
	select {
	case w.queue <- timed[T]{m, time.Now().Add(locked(w.route.link.c, w.route.latency))}:
	case <-w.ctx.Done():
	}
}

func (w wire[T]) deliver(passes func() bool, receive func(T)) {
	for {
		select {
		case t := <-w.queue:
			if !sleep(w.ctx, time.Until(t.due)) || !w.route.link.c.await(w.ctx, passes) {
				return
			}
			receive(t.message)
		case <-w.ctx.Done():
			return
		}
	}
}
