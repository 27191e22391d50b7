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
	"google.golang.org/grpc/connectivity"

	"github.com/etcdlock/etcdlock"
)

// maxLogins bounds those under way, since each costs a member a bcrypt hash and cron starts many commands at once.
// Two could meet the same member: gRPC's round robin starts anew as the others connect.
const maxLogins = 3

// firstLogin sees the login in clientv3.New through an election or an unresponsive member. The etcd client sends it
// once, to any member. Later logins are part of the library's requests, which the library repeats itself.
type firstLogin struct{ begun atomic.Bool }

func (f *firstLogin) intercept(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn,
	invoke grpc.UnaryInvoker, options ...grpc.CallOption,
) error {
	login, ok := reply.(*pb.AuthenticateResponse)
	if !ok || f.begun.Swap(true) {
		return invoke(ctx, method, request, reply, conn, options...)
	}
	// Repeated logins multiply the time that a burst of them takes, so the limit is as many times longer.
	ctx, cancel := context.WithTimeout(clientv3.WithRequireLeader(ctx), maxLogins*Timeout)
	defer cancel()
	var attempts sync.WaitGroup
	var running atomic.Int32
	var answered sync.Once
	result := etcdlock.ErrUnavailable
	attempt := func() {
		defer running.Add(-1)
		var answer pb.AuthenticateResponse
		// The options cannot be shared: gRPC writes the peer's address through one of them.
		err := invoke(ctx, method, request, &answer, conn, grpc.WaitForReady(true))
		if rpctypes.ErrorDesc(err) == errNoPassword.Error() {
			err = errNoPassword
		}
		if known := rpctypes.Error(err); err == nil || Denied(known) || errors.Is(known, rpctypes.ErrAuthNotEnabled) {
			answered.Do(func() { login.Token, result = answer.Token, err })
			cancel()
		}
	}
	for began := time.Now(); ctx.Err() == nil; {
		if atWork := running.Load() > 0 && conn.GetState() == connectivity.Ready; !atWork && time.Since(began) >= Timeout {
			break
		}
		if running.Load() < maxLogins {
			running.Add(1)
			attempts.Go(attempt)
		}
		select {
		case <-time.After(time.Second):
		case <-ctx.Done():
		}
	}
	cancel()
	attempts.Wait()
	return result
}

// errNoPassword is missing from rpctypes, and comes with the code of a transient failure.
var errNoPassword = errors.New("auth: authentication failed, password was given for no password user")
