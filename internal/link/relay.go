package link

import (
	"context"
	"errors"
	"io"
	"math"
	"net"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"
)

// relay forwards gRPC calls to one member, and can lose their replies or hold their requests. Neither works on bytes:
// dropping some ruins the connection, and held bytes carry the call's timeout and cancellation, on which etcd drops
// the request. Messages travel as emptypb.Empty, which keeps the fields that it does not know.
type relay struct {
	faults *faults
	addr   string
	server *grpc.Server
	member *grpc.ClientConn
	wg     sync.WaitGroup
}

func newRelay(target string, f *faults) (*relay, error) {
	member, err := grpc.NewClient("passthrough:///"+target, append(DialOptions(),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.WaitForReady(true), grpc.MaxCallRecvMsgSize(math.MaxInt32)),
	)...)
	if err != nil {
		return nil, err
	}
	listener, err := net.Listen("tcp", AnyLoopbackPort)
	if err != nil {
		return nil, errors.Join(err, member.Close())
	}
	r := &relay{faults: f, addr: listener.Addr().String(), member: member}
	r.server = grpc.NewServer(
		grpc.UnknownServiceHandler(func(_ any, client grpc.ServerStream) error { return r.forward(client) }),
		grpc.MaxRecvMsgSize(math.MaxInt32),
		grpc.InitialWindowSize(window),
		grpc.InitialConnWindowSize(window),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Second, PermitWithoutStream: true}),
		grpc.WaitForHandlers(true),
	)
	r.wg.Go(func() { _ = r.server.Serve(listener) })
	return r, nil
}

func (r *relay) close() {
	_ = r.member.Close()
	r.server.Stop()
	r.wg.Wait()
}

// call is one call or stream on its way through a relay.
type call struct {
	faults *faults
	client grpc.ServerStream
	member grpc.ClientStream
	ctx    context.Context // the member's side, which outlives the client's while a request is held
	cancel context.CancelFunc

	mu       sync.Mutex
	losing   chan struct{}      // not nil once this call is to get no more replies
	answered context.CancelFunc // of the latest held request
}

func (r *relay) forward(client grpc.ServerStream) (err error) {
	c := &call{faults: r.faults, client: client, answered: func() {}}
	md, _ := metadata.FromIncomingContext(client.Context())
	c.ctx, c.cancel = context.WithCancel(metadata.NewOutgoingContext(context.Background(), md))
	defer c.cancel()

	method, _ := grpc.MethodFromServerStream(client)
	c.member, err = r.member.NewStream(c.ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, method)
	if err != nil {
		return err
	}
	r.wg.Go(c.sendRequests)

	for {
		reply := new(emptypb.Empty)
		err := c.member.RecvMsg(reply)
		if healed := c.noteReply(); healed != nil && c.ctx.Err() == nil {
			r.wg.Go(c.discardReplies)
			return c.lose(healed)
		}
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		_ = client.SendMsg(reply) // if the client has gone, sendRequests ends the call
	}
}

func (c *call) sendRequests() {
	defer c.cancel()
	var answered <-chan struct{}
	for {
		request := new(emptypb.Empty)
		if c.client.RecvMsg(request) != nil {
			break
		}
		if held := c.noteRequest(); held != nil {
			answered = held.answered
			select {
			case <-held.release:
			case <-c.ctx.Done():
				return
			}
		}
		_ = c.member.SendMsg(request) // RecvMsg has the reason for a failure
	}
	_ = c.member.CloseSend()
	<-c.client.Context().Done()
	if answered != nil {
		<-answered
	}
}

// noteRequest returns the request's place in line, if it is to be held. It also settles the fate of the reply now:
// a test that sees the request applied may heal the link before the reply gets here.
func (c *call) noteRequest() (held *heldRequest) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.faults.update(func(s *faultState) {
		if s.holding {
			ctx, cancel := context.WithCancel(c.ctx)
			held, c.answered = &heldRequest{since: time.Now(), release: make(chan struct{}), answered: ctx.Done()}, cancel
			s.held = append(s.held, held)
			s.caught++
		} else if c.losing == nil {
			c.losing = s.losing
		}
	})
	return held
}

// noteReply returns nil if the reply may pass, and otherwise a channel that Heal closes.
func (c *call) noteReply() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.answered()
	if c.losing == nil {
		state, _ := c.faults.get()
		c.losing = state.losing
	}
	return c.losing
}

// lose ends the call rather than let it go on after Heal: no real network takes replies out of a stream's middle.
func (c *call) lose(healed <-chan struct{}) error {
	c.faults.update(func(s *faultState) {
		if s.losing == healed {
			s.caught++
		}
	})
	select {
	case <-healed:
	case <-c.client.Context().Done():
	}
	return status.Error(codes.Unavailable, "etcdtest: the reply was lost")
}

func (c *call) discardReplies() {
	for c.member.RecvMsg(new(emptypb.Empty)) == nil {
		c.noteReply()
	}
}
