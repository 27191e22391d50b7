package etcdlock

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/lease"
	"github.com/etcdlock/etcdlock/internal/store"
	"github.com/etcdlock/etcdlock/internal/task"
	"github.com/etcdlock/etcdlock/internal/waitq"
	"github.com/etcdlock/etcdlock/internal/watch"
)

// Client grants locks. It is safe for concurrent use, and a process needs only one for each prefix.
type Client struct {
	etcd *clientv3.Client
	cfg  Config

	life    context.Context // ends with Close
	endLife context.CancelFunc
	tasks   task.Group // calls and goroutines that Close waits for

	store   *store.Store
	leases  *lease.Manager
	watches *watch.Hub
	queues  waitq.Queues
	events  eventQueue

	mu    sync.Mutex // also held to cancel life, so that Close cannot miss a new lock
	locks map[*Lock]struct{}
	stats Stats
}

// New returns a Client that keeps its locks in etcd. It does no I/O. The caller still owns the etcd client, and must
// close it after closing the Client.
func New(etcd *clientv3.Client, cfg Config) (*Client, error) {
	if etcd == nil {
		return nil, invalid("the etcd client is nil; want one from Connect or clientv3.New")
	}
	cfg, err := cfg.resolve()
	if err != nil {
		return nil, err
	}
	c := &Client{etcd: etcd, cfg: cfg, locks: map[*Lock]struct{}{}}
	c.life, c.endLife = context.WithCancel(context.Background())
	c.store = store.New(store.Config{
		Etcd: etcd, ClusterID: cfg.ClusterID, HedgeDelay: min(300*time.Millisecond, cfg.TTL/10), ProbeKey: probeKey(cfg.Prefix),
		Split: func(stored string) (string, string, bool) { return splitKey(cfg.Prefix, stored) },
		Life:  c.life, Tasks: &c.tasks,
	})
	c.leases = lease.NewManager(lease.Config{
		TTL: cfg.TTL, RenewEvery: cfg.RenewEvery, Store: c.store, Hedger: c.store.Hedger, Life: c.life, Tasks: &c.tasks,
	})
	c.watches = watch.NewHub(watch.Config{
		Etcd: etcd, From: cfg.Prefix + shardDir(0), End: clientv3.GetPrefixRangeEnd(cfg.Prefix + shardDir(Shards-1)),
		Quiet: probeKey(cfg.Prefix), Check: c.store.Cluster.Check, Revision: c.store.Revision, Life: c.life, Tasks: &c.tasks,
	})
	c.events.deliver = cfg.OnEvent
	return c, nil
}

// Close ends the context of every lock, stops renewing, makes pending and later calls fail with [ErrClosed], and waits for the
// Client's goroutines. It deletes no lock's record, because the work under the lock may still be running. The record stays until
// its lease runs out or the caller calls [Lock.Release], which still works. Close waits for the clean-up after interrupted
// calls, but gives up when etcd has been silent for 5 s. It also stops waiting for a [Config.OnEvent] that blocks for 5 s.
//
// Close may be called again, and returns nil.
func (c *Client) Close() error {
	c.mu.Lock()
	c.endLife()
	locks := slices.Collect(maps.Keys(c.locks))
	c.mu.Unlock()
	for _, l := range locks {
		l.end(ErrClosed)
	}
	c.leases.Close()
	c.tasks.Wait()
	c.store.HangUp()
	c.events.close()
	return nil
}

// Verify checks that all endpoints lead to the same cluster. It makes a lease, and fails with [ErrWrongCluster] if any
// endpoint that answers does not know that lease. This detects even a member that was restarted with
// --force-new-cluster, and so has kept its cluster's ID. The lease is left to expire, which costs etcd a disk commit,
// so call Verify from a health check that runs seldom.
func (c *Client) Verify(ctx context.Context) error {
	if c.etcd.ActiveConnection() == nil {
		return errNoConnection
	}
	return c.call(ctx, "verify", c.cfg.Prefix, c.store.Verify)
}

var errNoConnection = invalid("the etcd client has no connection of its own; want one from Connect or clientv3.New")

// call runs one public call under a context that also ends with the Client. Close waits for the call, so that the call
// can clean up before the etcd client is closed.
func (c *Client) call(ctx context.Context, verb, name string, body func(context.Context) error) error {
	c.tasks.Add(1)
	defer c.tasks.Add(-1)
	err := ctx.Err()
	if c.life.Err() != nil {
		err = ErrClosed
	}
	if err == nil {
		bound, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(c.life, cancel)()
		err = body(bound)
	}
	if errors.Is(err, ErrUnavailable) && c.life.Err() != nil {
		err = ErrClosed
	}
	return c.explain(ctx, verb, name, err)
}

// explain turns an internal error into the error of a public call. Inside the library every interrupted request fails with
// ErrUnavailable. Only explain adds the error of ctx, so that a timeout of the library's own never looks like the caller's.
func (c *Client) explain(ctx context.Context, verb, name string, err error) error {
	if _, held := err.(*HeldError); held || err == nil { //nolint:errorlint // A wrapped HeldError still needs the prefix.
		return err
	}
	switch ended := ctx.Err(); {
	case ended == nil || errors.Is(err, ended):
	case errors.Is(ended, context.Canceled) && errors.Is(err, hedge.ErrNoAnswer):
		err = ended // The caller left, which says nothing about etcd.
	case errors.Is(err, ErrUnavailable):
		err = fmt.Errorf("%w: %w", ended, err)
	}
	return fmt.Errorf("etcdlock: %s %q: %w", verb, name, c.store.Explain(err))
}
