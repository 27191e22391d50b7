package etcdlock

import (
	"cmp"
	"slices"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
)

// Connect is [clientv3.New], with the keepalive and redial settings that locks need wherever cfg has none. A connection
// that has died in silence is then replaced in about 15 s, and an etcd that has come back is found within a second.
//
// Held locks are renewed on any etcd client. These settings let new locks be granted sooner after a fault.
func Connect(cfg clientv3.Config) (*clientv3.Client, error) {
	cfg.DialKeepAliveTime = cmp.Or(cfg.DialKeepAliveTime, 10*time.Second) // gRPC allows no less.
	cfg.DialKeepAliveTimeout = cmp.Or(cfg.DialKeepAliveTimeout, 5*time.Second)
	redial := grpc.WithConnectParams(grpc.ConnectParams{
		Backoff:           backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second},
		MinConnectTimeout: 20 * time.Second,
	})
	cfg.DialOptions = slices.Concat([]grpc.DialOption{redial}, cfg.DialOptions) // A later option wins, so the caller's do.
	return clientv3.New(cfg)
}
