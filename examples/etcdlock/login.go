package main

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// loginEvery is long, because each login costs a member a bcrypt hash.
const loginEvery = time.Second

// firstLogin sees the login in clientv3.New through an election or a sick member. The etcd client sends it once, to any
// member. Later logins are part of the library's requests, which the library sends again itself.
type firstLogin struct{ begun atomic.Bool }

// insist sends the login until one is answered. Slow ones stay under way, since the link may be slow for them all.
func (f *firstLogin) insist(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn,
	invoke grpc.UnaryInvoker, options ...grpc.CallOption,
) error {
	login, ok := reply.(*pb.AuthenticateResponse)
	if !ok || f.begun.Swap(true) {
		return invoke(ctx, method, request, reply, conn, options...)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var attempts sync.WaitGroup
	var first sync.Once
	var answered bool
	var result error
	for ctx.Err() == nil {
		attempts.Go(func() {
			var answer pb.AuthenticateResponse
			// The options cannot be shared: gRPC writes the peer's address through one of them.
			if err := invoke(ctx, method, request, &answer, conn, grpc.WaitForReady(true)); !passing(err) {
				first.Do(func() { answered, login.Token, result = true, answer.Token, err })
				cancel()
			}
		})
		select {
		case <-time.After(loginEvery):
		case <-ctx.Done():
		}
	}
	attempts.Wait()
	if !answered {
		return status.FromContextError(ctx.Err()).Err()
	}
	return result
}

// passing reports whether another member, or the same one later, could answer otherwise.
func passing(err error) bool {
	switch status.Code(err) {
	case codes.Unavailable, codes.DeadlineExceeded, codes.Canceled, codes.Unknown:
		return true
	default:
		return errors.Is(err, rpctypes.ErrGRPCNotSupportedForLearner)
	}
}
