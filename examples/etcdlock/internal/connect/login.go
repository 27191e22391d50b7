package connect

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/task"
)

const (
	// maxLogins bounds those under way, since each costs a member a bcrypt hash and cron starts many commands at once.
	// Two could meet the same member: gRPC's round robin starts anew as the others connect.
	maxLogins    = 3
	loginTimeout = maxLogins * hedge.Timeout // hedged logins multiply the time that a burst takes
)

// firstLogin sees the login in clientv3.New through an election or an unresponsive member. The etcd client sends it
// once, to any member. Later logins are part of the library's requests, which the library hedges itself.
type firstLogin struct {
	deadline time.Time // zero for the default, which is loginTimeout only while etcd is at work on a login
	begun    atomic.Bool
}

func (f *firstLogin) intercept(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn,
	invoke grpc.UnaryInvoker, options ...grpc.CallOption,
) error {
	login, ok := reply.(*pb.AuthenticateResponse)
	if !ok || f.begun.Swap(true) {
		return invoke(ctx, method, request, reply, conn, options...)
	}
	began, deadline := time.Now(), f.deadline
	if deadline.IsZero() {
		deadline = began.Add(loginTimeout)
	}
	hedger := &hedge.Hedger{Delay: time.Second, Tasks: new(task.Group)}
	defer hedger.Tasks.Wait()
	running := make(chan struct{}, maxLogins)
	// Do gives up one Timeout after the time that it is given.
	token, err := hedge.Do(ctx, hedger, deadline.Add(-hedge.Timeout), func(ctx context.Context) (string, error) {
		atWork := len(running) > 0 && conn.GetState() == connectivity.Ready
		if f.deadline.IsZero() && time.Since(began) >= hedge.Timeout && !atWork {
			return "", hedge.Permanent(hedge.ErrNoAnswer)
		}
		select {
		case running <- struct{}{}:
		case <-ctx.Done():
			return "", ctx.Err()
		}
		var answer pb.AuthenticateResponse
		// The options cannot be shared: gRPC writes the peer's address through one of them.
		err := invoke(ctx, method, request, &answer, conn, grpc.WaitForReady(true))
		if hedge.Transient(err) { // After an answer, no waiting attempt should take this one's place.
			<-running
		}
		if rpctypes.ErrorDesc(err) == errNoPassword.Error() {
			err = hedge.Permanent(errNoPassword)
		}
		return answer.Token, err
	})
	login.Token = token
	return err
}

// errNoPassword is missing from rpctypes, and comes with the code of a transient failure.
var errNoPassword = errors.New("auth: authentication failed, password was given for no password user")
