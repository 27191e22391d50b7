package etcdtest

import (
	"context"
	"errors"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"

	"github.com/etcdlock/etcdlock/internal/link"
)

var errClosed = errors.New("the cluster is closed")

// Client returns the cluster's client: always the same one, connected to every member, and closed with the cluster. The
// client has no credentials, and Client fails on a cluster with TLS. For credentials or TLS, use [Cluster.NewClient].
func (c *Cluster) Client() *clientv3.Client { return c.mustHave(c.client) }

// NewClient returns a further client, which is closed with the cluster. If configure is not nil, it may change the
// configuration first: a user and password, TLS, DialOptions, fewer Endpoints. The client connects in the background,
// unless it has to log in.
func (c *Cluster) NewClient(configure func(*clientv3.Config)) *clientv3.Client {
	return c.newClient(c.Endpoints(), configure)
}

func (c *Cluster) mustHave(client *clientv3.Client) *clientv3.Client {
	if client == nil {
		c.must("Client", errors.New("the cluster uses TLS; call NewClient and set the TLS field"))
	}
	return client
}

func (c *Cluster) newClient(endpoints []string, configure func(*clientv3.Config)) *clientv3.Client {
	client, err := dial(endpoints, configure) // outside the mutex: a login may be waiting for RestartMember
	c.must("NewClient", err)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ctx.Err() != nil {
		c.must("NewClient", errors.Join(errClosed, client.Close()))
	}
	c.clients = append(c.clients, client)
	return client
}

// defaultClient returns once every serving member has answered. gRPC uses only the connections that are up, so a fault
// on a member that the client had yet to reach would go unfelt, and its test would pass for the wrong reason.
func (c *Cluster) defaultClient(endpoints []string) (*clientv3.Client, error) {
	if c.members[0].secure.Load() {
		return nil, nil
	}
	client, err := dial(endpoints, nil)
	if err != nil {
		return nil, err
	}
	c.clients = append(c.clients, client)

	silent := map[string]bool{}
	for i, m := range c.members {
		if m.rpc != nil {
			silent[endpoints[i]] = true
		}
	}
	if len(silent) < len(c.running()) {
		return client, nil // a member that is waiting for a quorum would leave a call hanging
	}
	maintenance := etcdserverpb.NewMaintenanceClient(client.ActiveConnection())
	return client, c.await("the client to connect", func(ctx context.Context) bool {
		var from peer.Peer
		_, _ = maintenance.Status(ctx, &etcdserverpb.StatusRequest{}, grpc.Peer(&from)) // a refusal is an answer too
		if from.Addr != nil {
			delete(silent, "http://"+from.Addr.String())
		}
		return len(silent) == 0
	})
}

func dial(endpoints []string, configure func(*clientv3.Config)) (*clientv3.Client, error) {
	cfg := clientv3.Config{Endpoints: endpoints, Logger: zap.NewNop()}
	if configure != nil {
		configure(&cfg)
	}
	if cfg.Username != "" && cfg.DialTimeout == 0 {
		cfg.DialTimeout = patience
	}
	cfg.DialOptions = append(link.DialOptions(), cfg.DialOptions...)
	return clientv3.New(cfg)
}
