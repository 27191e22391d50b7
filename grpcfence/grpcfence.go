// Package grpcfence carries fencing tokens over gRPC. A holder adds its token to a call with [WithToken], the server
// runs the call inside an [etcdlock.Fence] with [UnaryServerInterceptor], and [UnaryClientInterceptor] turns a refusal
// back into an [*etcdlock.StaleError]. [StreamServerInterceptor] and [StreamClientInterceptor] do the same for streams.
//
// The token travels in decimal, as the one value of the metadata key fencing-token. A refusal has a
// google.rpc.ErrorInfo detail with the domain etcdlock:
//
//	Token                       Code                 Reason                   Metadata
//	missing                     INVALID_ARGUMENT     FENCING_TOKEN_MISSING
//	malformed, or more than one INVALID_ARGUMENT     FENCING_TOKEN_MALFORMED
//	stale                       FAILED_PRECONDITION  FENCING_TOKEN_STALE      token and largest, in decimal
//
// Later versions keep this wire form, and programs in other languages may follow it.
package grpcfence

import (
	"context"
	"errors"
	"fmt"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/internal/gate"
)

// WithToken returns a context whose gRPC calls carry token, in place of any token that ctx has. Other metadata is kept.
//
// Every call made with the result carries the token, so use the result only for calls to the resource that the lock
// guards: a token that reaches another lock's fence can shut that lock's holder out.
func WithToken(ctx context.Context, token etcdlock.Token) context.Context {
	md, ok := metadata.FromOutgoingContext(ctx) // a copy
	if !ok {
		md = metadata.MD{}
	}
	md.Set(tokenKey, token.String())
	return metadata.NewOutgoingContext(ctx, md)
}

// UnaryServerInterceptor runs each call inside the Fence that fence returns for it. The method is the full name, as in
// "/package.Service/Method". The fence function is called concurrently, and must return the same Fence for the same
// resource every time. If fence returns an error, the client gets that error, so give it a gRPC status. The interceptor
// panics if fence is nil.
//
// A call does not run if its token is missing, malformed or stale, if its caller leaves before its turn, or if the
// Fence cannot save the token. A failed save has the code Unavailable. The handler's context has no token, so that code
// which copies metadata to other calls cannot forward it.
//
// A nil Fence with a nil error means that the method is not fenced: its handler runs at once, with the metadata as it
// came. That handler may check the token itself, as with an [etcdlock.SQLFence]. If any handler returns an
// [*etcdlock.StaleError] for the call's token, the caller gets it as a refusal.
//
// A larger token interrupts the running call: the handler's context ends, with an [*etcdlock.StaleError] as its cause.
// If the handler then returns an error, the caller gets a refusal, though the handler may have done some of its work.
//
// The Fence is held until the handler returns, and work that outlives the handler is not fenced. Authenticate in an
// earlier interceptor: a token is not a credential, and a forged token that is too large shuts every holder out.
func UnaryServerInterceptor(
	fence func(ctx context.Context, method string, req any) (*etcdlock.Fence, error),
) grpc.UnaryServerInterceptor {
	if fence == nil {
		panic(fmt.Errorf("grpcfence: %w: UnaryServerInterceptor got nil; want a fence function", etcdlock.ErrInvalid))
	}
	return func(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		f, err := fence(ctx, info.FullMethod, req)
		if err != nil {
			return nil, err
		}
		token, err := parseToken(metadata.ValueFromIncomingContext(ctx, tokenKey))
		var resp any
		switch {
		case f == nil:
			resp, err = handler(ctx, req)
		case err == nil:
			resp, err = runFenced(withoutToken(ctx), f, token, req, handler)
		}
		return resp, encodeStale(err, token)
	}
}

func runFenced(
	ctx context.Context, f *etcdlock.Fence, token etcdlock.Token, req any, handler grpc.UnaryHandler,
) (any, error) {
	h, ctx := gate.NewHandler(ctx)
	defer h.Close()
	leave, err := enter(ctx, f, token, h)
	if err != nil {
		return nil, err
	}
	defer leave()
	resp, err := handler(ctx, req)
	if err != nil && h.Err() != nil {
		return nil, h.Err()
	}
	return resp, err
}

// enter starts an access that a larger token interrupts. Its error has the status to send.
func enter(ctx context.Context, f *etcdlock.Fence, token etcdlock.Token, h *gate.Handler) (leave func(), err error) {
	stale := func(largest int64) error {
		return encodeStale(&etcdlock.StaleError{Token: token, Largest: etcdlock.Token(largest)}, token)
	}
	leave, err = (*gate.Gate)(f).Enter(ctx, gate.Call{Token: int64(token), Stale: stale, Handler: h})
	switch {
	case err == nil, errors.Is(err, etcdlock.ErrStale):
		return leave, err
	case ctx.Err() != nil:
		return nil, status.FromContextError(ctx.Err()).Err()
	}
	return nil, status.Error(codes.Unavailable, err.Error())
}

// withoutToken clears the outgoing metadata too, since an earlier interceptor may have copied the incoming to it.
func withoutToken(ctx context.Context) context.Context {
	if md, ok := metadata.FromIncomingContext(ctx); ok {
		md.Delete(tokenKey)
		ctx = metadata.NewIncomingContext(ctx, md)
	}
	if md, ok := metadata.FromOutgoingContext(ctx); ok {
		md.Delete(tokenKey)
		ctx = metadata.NewOutgoingContext(ctx, md)
	}
	return ctx
}

// UnaryClientInterceptor turns a refusal of the call's token into an error that matches [etcdlock.ErrStale], in which
// [errors.As] finds the [*etcdlock.StaleError]. The error keeps its gRPC status. Other errors pass unchanged.
//
// A call with a malformed token, such as 0, is not sent. Its error matches [etcdlock.ErrInvalid], and has the status
// that a server would have given. The interceptor never adds a token: only [WithToken] does.
func UnaryClientInterceptor() grpc.UnaryClientInterceptor {
	return func(
		ctx context.Context, method string, req, reply any,
		cc *grpc.ClientConn, invoker grpc.UnaryInvoker, opts ...grpc.CallOption,
	) error {
		token, err := outgoingToken(ctx)
		if err != nil {
			return err
		}
		return decodeStale(invoker(ctx, method, req, reply, cc, opts...), token)
	}
}

// outgoingToken returns the token that a call with ctx carries, or 0 if it has none.
func outgoingToken(ctx context.Context) (etcdlock.Token, error) {
	md, _ := metadata.FromOutgoingContext(ctx)
	if values := md.Get(tokenKey); len(values) > 0 {
		return parseToken(values)
	}
	return 0, nil
}
