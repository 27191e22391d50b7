package connect

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"

	"github.com/etcdlock/etcdlock"
)

const (
	// maxLogins bounds those under way, since each costs a member a bcrypt hash and cron starts many commands at once.
	// Two could meet the same member: gRPC's round robin starts anew as the others connect.
	maxLogins      = 3
	loginEvery     = time.Second
	connectTimeout = 5 * time.Second
	loginTimeout   = maxLogins * connectTimeout // the copies multiply the time that a burst takes
)

// firstLogin sees the login in clientv3.New through an election or a sick member. The etcd client sends it once, to any
// member. Later logins are part of the library's requests, which the library sends again itself.
type firstLogin struct {
	patient bool
	begun   atomic.Bool
}

// insist sends the login until one is answered. Slow ones stay under way, since the link may be slow for them all.
func (f *firstLogin) insist(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn,
	invoke grpc.UnaryInvoker, options ...grpc.CallOption,
) error {
	login, ok := reply.(*pb.AuthenticateResponse)
	if !ok || f.begun.Swap(true) {
		return invoke(ctx, method, request, reply, conn, options...)
	}
	ctx, cancel := context.WithCancel(clientv3.WithRequireLeader(ctx))
	defer cancel()
	var attempts sync.WaitGroup
	var running atomic.Int32
	var first sync.Once
	result := etcdlock.ErrUnavailable
	attempt := func() {
		defer running.Add(-1)
		var answer pb.AuthenticateResponse
		// The options cannot be shared: gRPC writes the peer's address through one of them.
		if err := invoke(ctx, method, request, &answer, conn, grpc.WaitForReady(true)); !passing(err) {
			first.Do(func() { login.Token, result = answer.Token, err })
			cancel()
		}
	}
	for began := time.Now(); ctx.Err() == nil; {
		if !f.patient && time.Since(began) >= connectTimeout && (running.Load() == 0 || conn.GetState() != connectivity.Ready) {
			cancel()
		} else if running.Load() < maxLogins {
			running.Add(1)
			attempts.Go(attempt)
		}
		select {
		case <-time.After(loginEvery):
		case <-ctx.Done():
		}
	}
	attempts.Wait()
	return result
}

// passing reports whether another member, or the same one later, could answer otherwise.
func passing(err error) bool {
	switch status.Code(err) {
	case codes.Unavailable, codes.DeadlineExceeded, codes.Canceled, codes.ResourceExhausted:
		return true
	case codes.Unknown: // etcd gives no code to some failures of either kind.
		return !hasNoPassword(err)
	default:
		return errors.Is(err, rpctypes.ErrGRPCNotSupportedForLearner)
	}
}

// hasNoPassword goes by the text, because rpctypes has no such error.
func hasNoPassword(err error) bool {
	return rpctypes.ErrorDesc(err) == "auth: authentication failed, password was given for no password user"
}
