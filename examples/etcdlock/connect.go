package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/grpclog"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/supervise"
)

// withClient connects and calls use. A shutdown signal ends use's context, but not the connection, so that a lock can
// still be released. The connection ends with the process: the etcd client's Close can hang after a refused watch.
func (s *settings) withClient(cfg etcdlock.Config, use func(context.Context, *etcdlock.Client) error) error {
	config, err := s.etcdConfig()
	if err != nil {
		return err
	}
	var dial dialFailure
	grpclog.SetLoggerV2(grpclog.NewLoggerV2(io.Discard, io.Discard, io.Discard))
	config.Logger = zap.NewNop()
	config.DialTimeout = loginTimeout
	config.DialKeepAliveTime, config.DialKeepAliveTimeout = 10*time.Second, 10*time.Second
	config.DialOptions = []grpc.DialOption{
		grpc.WithChainUnaryInterceptor(new(firstLogin).insist, dial.record),
		// By default gRPC waits ever longer between redials, and would sit out a lease after etcd had come back.
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second},
			MinConnectTimeout: 20 * time.Second,
		}),
	}
	cfg.Prefix, cfg.Holder, cfg.TTL = s.prefix, s.holder, s.ttl.Duration

	ctx := supervise.ShutdownContext()
	err = func() error {
		etcd, err := connect(ctx, *config)
		if err != nil {
			return err
		}
		client, err := etcdlock.New(etcd, cfg)
		if err != nil {
			return err
		}
		defer client.Close()
		return use(ctx, client)
	}()
	switch {
	case errors.Is(err, context.Canceled) && ctx.Err() != nil:
		return context.Cause(ctx)
	case errors.Is(err, etcdlock.ErrUnavailable) && !errors.Is(err, etcdlock.ErrLost):
		return &exitError{exitUnavailable,
			fmt.Errorf("etcd is unreachable at %s: %s", strings.Join(config.Endpoints, ","), dial.reason())}
	}
	return err
}

// connect logs in, if there is a user. The context bounds only that, and not the client's life.
func connect(ctx context.Context, config clientv3.Config) (*clientv3.Client, error) {
	life, cancel := context.WithCancel(context.Background())
	defer context.AfterFunc(ctx, cancel)()
	config.Context = life
	etcd, err := clientv3.New(config)
	if err != nil && ctx.Err() != nil {
		return nil, ctx.Err()
	}
	return etcd, err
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
