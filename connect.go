package etcdlock

import (
	"cmp"
	"slices"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
)

// Connect calls [clientv3.New], after adding the keepalive and redial settings that locks need, unless cfg sets its
// own. A connection that has died without an error is then replaced in about 15 s, and an etcd that has come back is
// found within a second.
//
// Connect is optional: held locks are renewed however the etcd client was made. Its settings only let new locks be
// granted sooner after a fault.
func Connect(cfg clientv3.Config) (*clientv3.Client, error) {
	cfg.DialKeepAliveTime = cmp.Or(cfg.DialKeepAliveTime, 10*time.Second) // gRPC allows no less.
	cfg.DialKeepAliveTimeout = cmp.Or(cfg.DialKeepAliveTimeout, 5*time.Second)
	redial := grpc.WithConnectParams(grpc.ConnectParams{
		Backoff:           backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second},
		MinConnectTimeout: 20 * time.Second,
	})
	cfg.DialOptions = slices.Concat([]grpc.DialOption{redial}, cfg.DialOptions) // The caller's options come last, and win.
	return clientv3.New(cfg)
}
