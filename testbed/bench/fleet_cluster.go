package main

import (
	"context"
	"errors"
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/testbed/cluster"
)

const user, password = "billing", "not a secret"

// start starts the trial's cluster. Call stop even after an error.
func (t *trial) start(ctx context.Context, cfg cluster.Config) (err error) {
	cfg.Slowable = true
	cfg.Flags = []string{"--bcrypt-cost=4"} // Logins at the default cost would measure the machine.
	if t.cluster, err = cluster.Start(ctx, cfg); err != nil {
		return err
	}
	t.conn = t.cluster.ClientConfig()
	if t.role {
		if err := enableAuth(ctx, t.cluster.Client()); err != nil {
			return err
		}
		if err := t.cluster.WaitReady(ctx); err != nil {
			return err
		}
		t.conn.Username, t.conn.Password = user, password
	}
	if t.other, err = clientv3.New(t.conn); err != nil {
		return err
	}
	return t.cluster.SlowDisk(t.disk)
}

// enableAuth lets user read and write every key under "/". Unlike root, such a user has each key checked.
func enableAuth(ctx context.Context, root *clientv3.Client) (failures error) {
	done := func(_ any, err error) { failures = errors.Join(failures, err) }
	for _, name := range []string{"root", user} {
		done(root.UserAdd(ctx, name, password))
		done(root.RoleAdd(ctx, name))
		done(root.UserGrantRole(ctx, name, name))
	}
	done(root.RoleGrantPermission(ctx, user, "/", clientv3.GetPrefixRangeEnd("/"), clientv3.PermissionType(clientv3.PermReadWrite)))
	done(root.AuthEnable(ctx))
	return failures
}

func (t *trial) stop() error {
	var group sync.WaitGroup
	for _, n := range t.nodes {
		group.Go(n.close)
	}
	group.Wait()
	if t.other != nil {
		t.other.Close()
	}
	if t.cluster == nil {
		return nil
	}
	return t.cluster.Close()
}

// newNode returns a node that is closed with the trial.
func (t *trial) newNode(ctx context.Context, w way) (*node, error) {
	n, err := newNode(ctx, t.conn, w, t.config)
	if err == nil {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.nodes = append(t.nodes, n)
	}
	return n, err
}

func (t *trial) connect(ctx context.Context, count int, w way) ([]*node, error) {
	nodes := make([]*node, count)
	return nodes, inParallel(ctx, 16, count, func(ctx context.Context, i int) (err error) {
		nodes[i], err = t.newNode(ctx, w)
		return err
	})
}

// leaseCounts are of the cluster's whole life. A lease ends by expiry or revocation.
type leaseCounts struct{ made, ended int }

// leases believes the member that has applied the most.
func (t *trial) leases(ctx context.Context) (counts leaseCounts, _ error) {
	for i := range t.cluster.Endpoints() {
		made, madeErr := t.cluster.Metric(ctx, i, "etcd_debugging_lease_granted_total")
		ended, endedErr := t.cluster.Metric(ctx, i, "etcd_debugging_lease_revoked_total")
		if err := errors.Join(madeErr, endedErr); err != nil {
			return counts, err
		}
		counts = leaseCounts{max(counts.made, int(made)), max(counts.ended, int(ended))}
	}
	return counts, nil
}
