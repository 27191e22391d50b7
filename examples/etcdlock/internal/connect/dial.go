package connect

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/credentials"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/grpclog"

	"github.com/etcdlock/etcdlock"
)

// Stderr belongs to the job, and to one line for each failure.
func init() { grpclog.SetLoggerV2(grpclog.NewLoggerV2(io.Discard, io.Discard, io.Discard)) }

// Timeout is how long a request may go unanswered before etcd counts as unavailable, as in the library.
const Timeout = 5 * time.Second

// UnreachableError says where etcd gave no answer, and why. It matches [etcdlock.ErrUnavailable].
type UnreachableError struct{ Where, Why string }

func (e *UnreachableError) Error() string {
	return fmt.Sprintf("etcd is unreachable at %s: %s", e.Where, e.Why)
}

func (e *UnreachableError) Unwrap() error { return etcdlock.ErrUnavailable }

// Denied reports whether etcd refused the login, the token or the permission.
func Denied(err error) bool {
	for _, denial := range []error{rpctypes.ErrAuthFailed, rpctypes.ErrPermissionDenied, rpctypes.ErrUserEmpty,
		rpctypes.ErrInvalidAuthToken, rpctypes.ErrAuthOldRevision, errNoPassword} {
		if errors.Is(err, denial) {
			return true
		}
	}
	return false
}

// config has the etcd client read the TLS files.
func (f *Flags) config() (*clientv3.Config, error) {
	config, err := clientv3.NewClientConfig(&clientv3.ConfigSpec{
		KeepAliveTime: f.keepaliveTime.Duration, KeepAliveTimeout: f.keepaliveTimeout.Duration,
		MaxCallSendMsgSize: f.maxSend, MaxCallRecvMsgSize: f.maxReceive,
		Secure: &f.tls, Auth: &clientv3.AuthConfig{Username: f.user, Password: f.password},
	}, zap.NewNop())
	if err != nil {
		return nil, usage("cannot use --cacert, --cert and --key: %v", err)
	}
	return config, nil
}

// Conn is an etcd client. It is meant to end with the process: its Close can hang after a refused watch.
type Conn struct {
	*clientv3.Client
	where string
	dial  dialFailure
}

// Dial connects to some or all of the endpoints, and logs in if there is a user. The first of all decides on TLS. The
// context bounds only the login, and not the Conn's life.
func (f *Flags) Dial(ctx context.Context, endpoints, all []string) (*Conn, error) {
	config, err := f.config()
	if err != nil {
		return nil, err
	}
	c := &Conn{where: strings.Join(endpoints, ",")}
	config.Endpoints, config.Logger = endpoints, zap.NewNop()
	config.DialOptions = []grpc.DialOption{
		grpc.WithTransportCredentials(f.transport(all[0], config.TLS)),
		grpc.WithChainUnaryInterceptor(new(firstLogin).intercept, c.dial.record),
	}
	if f.token != "" { // This is what Config.Token does, which the etcd client has only from 3.7.
		config.MaxUnaryRetries = 1 // or it would offer a refused token a hundred times
		bundle := credentials.NewPerRPCCredentialBundle()
		bundle.UpdateAuthToken(f.token)
		config.DialOptions = append(config.DialOptions, grpc.WithPerRPCCredentials(bundle.PerRPCCredentials()))
	}

	life, cancel := context.WithCancel(context.Background())
	defer context.AfterFunc(ctx, cancel)()
	config.Context = life
	if c.Client, err = etcdlock.Connect(*config); err != nil {
		return nil, c.Explain(err)
	}
	return c, nil
}

// Insist calls attempt, at most once a second, for as long as it fails with [etcdlock.ErrUnavailable] and ctx lasts. If
// ctx has no deadline, there is only one attempt.
func Insist(ctx context.Context, attempt func() error) error {
	for _, patient := ctx.Deadline(); ; {
		next, err := time.After(time.Second), attempt()
		if !patient || !errors.Is(err, etcdlock.ErrUnavailable) || ctx.Err() != nil {
			return err
		}
		select {
		case <-next:
		case <-ctx.Done():
			return err
		}
	}
}

// Ask makes a request for which the library has no call, within [Timeout]. An answer that does not fit what the library
// has seen may be a stray cluster's, so the request is then made again, which takes it to the next endpoint.
func Ask[T any](ctx context.Context, request func(context.Context) (answer T, fits bool, err error)) (answer T, err error) {
	ctx, cancel := context.WithTimeout(clientv3.WithRequireLeader(ctx), Timeout)
	defer cancel()
	err = Insist(ctx, func() (err error) {
		var fits bool
		if answer, fits, err = request(ctx); err == nil && !fits {
			return etcdlock.ErrUnavailable
		}
		return err
	})
	return answer, err
}

// Explain turns an outage into an [*UnreachableError], unless there is more to it. Other errors stay as they are.
func (c *Conn) Explain(err error) error {
	outage := errors.Is(err, etcdlock.ErrUnavailable) || errors.Is(err, context.DeadlineExceeded) ||
		errors.Is(err, rpctypes.ErrNoLeader)
	if !outage || errors.Is(err, etcdlock.ErrLost) || errors.Is(err, etcdlock.ErrWrongCluster) {
		return err
	}
	return &UnreachableError{c.where, c.dial.reason()}
}

// dialFailure keeps the reason why gRPC has no connection. The etcd client only logs it, and returns "context
// deadline exceeded" for a closed port and a bad certificate alike.
type dialFailure struct{ latest atomic.Pointer[string] }

func (d *dialFailure) record(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn,
	invoke grpc.UnaryInvoker, options ...grpc.CallOption,
) error {
	err := invoke(ctx, method, request, reply, conn, options...)
	if err == nil {
		d.latest.Store(nil)
	} else if _, reason, ok := strings.Cut(err.Error(), "latest balancer error: "); ok {
		d.latest.Store(&reason)
	}
	return err
}

func (d *dialFailure) reason() string {
	latest := d.latest.Load()
	if latest == nil {
		return "no answer, or no quorum"
	}
	reason := *latest
	if _, description, ok := strings.Cut(reason, `desc = "`); ok {
		reason = strings.TrimSuffix(description, `"`)
	}
	reason = strings.NewReplacer("transport: ", "", "Error while dialing: ", "", `\"`, `"`).Replace(reason)
	// A server that wants TLS, or a certificate, may hang up before its alert is read.
	for _, hangUp := range []string{"EOF", "connection reset", "broken pipe"} {
		if strings.Contains(reason, hangUp) {
			return reason + "; if it uses TLS, check --cacert, and the certificate in --cert and --key"
		}
	}
	return reason
}
