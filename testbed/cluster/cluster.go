// Package cluster builds released etcd servers, runs them as processes on loopback, and breaks them on request.
// It needs Linux.
//
// Members are numbered from 0. A Cluster's methods may be called from several goroutines. Each wait ends with its
// context, or after a minute if that has no deadline.
package cluster

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
)

const patience = time.Minute

var errClosed = errors.New("the cluster is closed")

// Config describes a cluster. Its zero value is three members of the newest Version, with etcd's default settings.
type Config struct {
	Version Version
	Members int         // 1 or 3
	Flags   []string    // added to every member's command line
	TLS     *tls.Config // for clients; it makes the members serve https, so Flags must name their certificate

	// Partitionable sends the traffic between members through this process, as Partition and DelayPeers need.
	// Leave it off to measure speed.
	Partitionable bool
	// Slowable puts each fdatasync under the supervision that SlowDisk needs. Leave it off to measure a fast disk.
	Slowable bool
}

// A Cluster is a set of etcd processes.
type Cluster struct {
	cfg     Config
	dir     string
	ports   portBlock
	members []*member
	peers   []peerRoute
	client  *clientv3.Client

	mu       sync.Mutex // guards what follows, and the members' state
	closers  []func() error
	keepLogs bool
	closed   bool
}

// Start builds etcd if need be, and returns a cluster whose members all serve. ctx bounds the start alone.
func Start(ctx context.Context, cfg Config) (*Cluster, error) {
	cfg.Version = cmp.Or(cfg.Version, V37)
	cfg.Members = cmp.Or(cfg.Members, 3)
	if cfg.Members != 1 && cfg.Members != 3 {
		return nil, fmt.Errorf("a cluster has 1 or 3 members, not %d", cfg.Members)
	}
	if _, err := Build(ctx, Etcd, cfg.Version); err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp("", "etcdlock-cluster-")
	if err != nil {
		return nil, err
	}
	c := &Cluster{cfg: cfg, dir: dir}
	if err := c.start(ctx); err != nil {
		return nil, errors.Join(fmt.Errorf("start etcd %s (logs in %s): %w", cfg.Version, c.KeepLogs(), err), c.Close())
	}
	return c, nil
}

func (c *Cluster) start(ctx context.Context) (err error) {
	if c.ports, err = reservePorts(); err != nil {
		return err
	}
	c.onClose(c.ports.Close)
	for i := range c.cfg.Members {
		if err := c.addMember(i); err != nil {
			return err
		}
	}
	if c.cfg.Partitionable {
		if err := c.relayPeers(); err != nil {
			return err
		}
	}
	for i := range c.members {
		if err := c.Restart(ctx, i); err != nil {
			return err
		}
	}
	if c.client, err = clientv3.New(c.ClientConfig()); err != nil {
		return err
	}
	c.onClose(func() error {
		c.client.Close() // its error only repeats that it was closed
		return nil
	})
	return c.WaitReady(ctx)
}

// Endpoints returns the members' client URLs, in order.
func (c *Cluster) Endpoints() []string {
	urls := make([]string, len(c.members))
	for i, m := range c.members {
		urls[i] = c.clientURL(m.clientAddress)
	}
	return urls
}

func (c *Cluster) clientURL(address string) string {
	if c.cfg.TLS != nil {
		return "https://" + address
	}
	return "http://" + address
}

// ClientConfig returns the settings of a silent client of all members.
func (c *Cluster) ClientConfig() clientv3.Config {
	return clientv3.Config{Endpoints: c.Endpoints(), TLS: c.cfg.TLS, Logger: zap.NewNop()}
}

// Client returns a client of all members, which the Cluster closes. Give its calls a deadline: one that goes to a
// frozen member hangs.
func (c *Cluster) Client() *clientv3.Client { return c.client }

// KeepLogs makes Close leave the members' logs, and returns their folder.
func (c *Cluster) KeepLogs() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.keepLogs = true
	return c.dir
}

// Close kills the members, closes the links and removes the data. It reports any member that had ended unasked, and
// then keeps the logs.
func (c *Cluster) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return nil
	}
	c.closed = true
	var err error
	for _, m := range c.members {
		err = errors.Join(err, m.end((*Process).Kill), os.RemoveAll(m.dir))
	}
	for i := len(c.closers) - 1; i >= 0; i-- {
		err = errors.Join(err, c.closers[i]())
	}
	if err != nil || c.keepLogs {
		return err
	}
	return os.RemoveAll(c.dir)
}

func (c *Cluster) onClose(f func() error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closers = append(c.closers, f)
}

func (c *Cluster) logPath(name string) string { return filepath.Join(c.dir, name+".log") }

// poll calls try until it succeeds, and otherwise returns its last error. A ctx without a deadline is given one.
func poll(ctx context.Context, try func(context.Context) error) error {
	if _, bounded := ctx.Deadline(); !bounded {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, patience)
		defer cancel()
	}
	for {
		attempt, cancel := context.WithTimeout(ctx, 3*time.Second)
		err := try(attempt)
		cancel()
		if err == nil {
			return nil
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", ctx.Err(), err)
		case <-time.After(50 * time.Millisecond):
		}
	}
}
