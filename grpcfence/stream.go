package grpcfence

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/internal/gate"
)

// StreamServerInterceptor is [UnaryServerInterceptor] for streams. A stream has one token, and fence is called for each
// message that the handler receives. The handler holds the Fence from when a message arrives until it next calls
// RecvMsg or returns, so a lock holder that pauses between messages keeps nobody waiting. Finish a message's work
// before receiving again. What the handler does before its first message is not fenced.
//
// The handler also holds a Fence after RecvMsg returns [io.EOF], so that it can commit an upload then. That Fence is
// the last that the stream used. If the client sent no message, fence is called with an empty message.
//
// A refusal or an interruption is final. The stream's context ends, and receiving and sending fail, even a send that is
// blocked because the client has paused. The stream then ends with the refusal, whatever the handler returns.
//
// The token is removed from the stream's context, unless the stream is unfenced: at least one message has been
// received, and fence has returned a nil Fence for every message so far.
func StreamServerInterceptor(
	fence func(ctx context.Context, method string, req any) (*etcdlock.Fence, error),
) grpc.StreamServerInterceptor {
	if fence == nil {
		panic(fmt.Errorf("grpcfence: %w: StreamServerInterceptor got nil; want a fence function", etcdlock.ErrInvalid))
	}
	return func(srv any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		h, ctx := gate.NewHandler(stream.Context())
		s := &serverStream{ServerStream: stream, handler: h, ctx: ctx, fencedCtx: withoutToken(ctx)}
		s.token, s.tokenErr = parseToken(metadata.ValueFromIncomingContext(ctx, tokenKey))
		s.fenceOf = func(m any) (*etcdlock.Fence, error) { return fence(ctx, info.FullMethod, m) }
		// The handler may leave a goroutine in RecvMsg. The context ends first, so that goroutine starts no new access.
		defer s.endAccess()
		defer h.Close()
		err := handler(srv, s)
		if refusal := h.Err(); refusal != nil {
			return refusal
		}
		return encodeStale(err, s.token)
	}
}

// A serverStream holds a Fence from each message until the next call of RecvMsg.
type serverStream struct {
	grpc.ServerStream
	handler        *gate.Handler
	ctx, fencedCtx context.Context // with and without the token
	token          etcdlock.Token
	tokenErr       error
	fenceOf        func(m any) (*etcdlock.Fence, error)
	unfenced       atomic.Bool // there have been messages, and none had a Fence

	mu    sync.Mutex
	last  *etcdlock.Fence
	leave func() // nil between accesses
}

func (s *serverStream) Context() context.Context {
	if s.unfenced.Load() {
		return s.ctx
	}
	return s.fencedCtx
}

func (s *serverStream) RecvMsg(m any) error {
	s.endAccess()
	if err := s.handler.Err(); err != nil {
		return err
	}
	err := s.ServerStream.RecvMsg(m)
	ended := errors.Is(err, io.EOF)
	if err != nil && !ended {
		return err
	}
	if refusal := s.startAccess(m, ended); refusal != nil {
		s.handler.Interrupt(refusal)
		return refusal
	}
	return err
}

func (s *serverStream) startAccess(m any, ended bool) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f := s.last
	if !ended || f == nil && !s.unfenced.Load() {
		if f, err = s.fenceOf(m); err != nil {
			return err
		}
	}
	s.unfenced.Store(f == nil && s.last == nil)
	if f == nil {
		return nil
	}
	if s.tokenErr != nil {
		return s.tokenErr
	}
	s.last = f
	s.leave, err = enter(s.ctx, f, s.token, s.handler)
	return err
}

func (s *serverStream) endAccess() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.leave != nil {
		s.leave()
		s.leave = nil
	}
}

// SendMsg returns at once when a larger token interrupts the stream, even if the send is blocked. gRPC ends the
// abandoned send when the handler has returned.
func (s *serverStream) SendMsg(m any) error {
	if s.unfenced.Load() && s.handler.Err() == nil {
		return s.ServerStream.SendMsg(m)
	}
	// An abandoned send may still be encoding the message, which can share memory with the resource.
	if message, ok := m.(proto.Message); ok {
		m = proto.Clone(message)
	}
	_, err := s.handler.IO(func() (int, error) { return 0, s.ServerStream.SendMsg(m) })
	return err
}

// StreamClientInterceptor is [UnaryClientInterceptor] for streams. As with any gRPC status, a refusal comes from
// receiving: a send on a stream that the server has ended returns [io.EOF].
func StreamClientInterceptor() grpc.StreamClientInterceptor {
	return func(
		ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string,
		streamer grpc.Streamer, opts ...grpc.CallOption,
	) (grpc.ClientStream, error) {
		token, err := outgoingToken(ctx)
		if err != nil {
			return nil, err
		}
		stream, err := streamer(ctx, desc, cc, method, opts...)
		if err != nil {
			return nil, err
		}
		return clientStream{stream, token}, nil
	}
}

type clientStream struct {
	grpc.ClientStream
	token etcdlock.Token
}

func (s clientStream) RecvMsg(m any) error { return decodeStale(s.ClientStream.RecvMsg(m), s.token) }
