package etcdlock

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// closeGrace is how long revocations and events may go on after Close.
const closeGrace = time.Second

// Client grants locks. It is safe for concurrent use, and a process needs only one for each prefix.
type Client struct {
	etcd *clientv3.Client
	cfg  Config
	born time.Time

	life    context.Context // ends with Close
	endLife context.CancelFunc

	revision atomic.Int64 // the largest that etcd has shown this Client
	// By clock: when the newest attempt to be answered was sent, when an answer last came, and the latest probe.
	answeredSend, answeredAt, probedAt atomic.Int64

	// Releases have a batcher of their own because etcd, when out of space, refuses any request with a put in it.
	grants, releases *batcher[*change, outcome]
	reads            *batcher[string, outcome]
	keepalives       *batcher[clientv3.LeaseID, keepalive]

	// Waiters are spared the grants, which on a hot lock would double what etcd sends to each of them.
	holderWatches, waiterWatches watches

	leases leasePool
	events eventQueue

	mu    sync.Mutex // also orders the end of life against new locks
	tasks int        // calls and goroutines that Close waits for
	idle  sync.Cond  // told when there are none
	locks map[*Lock]struct{}
	lines map[string]*line
}

// New returns a Client that keeps its locks in etcd. It does no I/O. The caller owns etcd, and closes it after the
// Client.
func New(etcd *clientv3.Client, cfg Config) (*Client, error) {
	if etcd == nil {
		return nil, invalid("the etcd client is nil; want one from clientv3.New")
	}
	cfg, err := cfg.resolve()
	if err != nil {
		return nil, err
	}
	c := &Client{etcd: etcd, cfg: cfg, born: time.Now(), locks: map[*Lock]struct{}{}, lines: map[string]*line{}}
	c.life, c.endLife = context.WithCancel(context.Background())
	c.idle.L = &c.mu
	c.grants = newBatcher(c, c.sendChanges)
	c.releases = newBatcher(c, c.sendChanges)
	c.releases.missed = func(out outcome) bool { return !out.wrote }
	c.reads = newBatcher(c, c.sendReads)
	c.keepalives = newBatcher(c, newStreamPool(c).sendKeepalives)
	c.leases.slots = make(chan struct{}, maxLeaseRequests)
	c.holderWatches = watches{client: c}
	c.waiterWatches = watches{client: c, filters: []clientv3.OpOption{clientv3.WithFilterPut()}}
	c.events.deliver = cfg.OnEvent
	return c, nil
}

// Close ends the context of every lock, stops renewing, makes pending and later calls fail with [ErrClosed], and waits
// for the Client's goroutines. It deletes no record, because the work under it may still be running: that is left to
// [Lock.Release], which still works, or to the lease. It gives up on an OnEvent that blocks for 5 s.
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
	c.mu.Lock()
	for c.tasks > 0 {
		c.idle.Wait()
	}
	c.mu.Unlock()
	c.events.close()
	return nil
}

// count adds to the tasks. A WaitGroup would not do: Lock.Release starts tasks while Close waits, and afterwards.
func (c *Client) count(tasks int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.tasks += tasks; c.tasks == 0 {
		c.idle.Broadcast()
	}
}

// spawn runs task on a goroutine that Close waits for.
func (c *Client) spawn(task func()) {
	c.count(1)
	go func() {
		defer c.count(-1)
		task()
	}()
}

// call runs one public call under a context that also ends with the Client. Close waits for it, so that it can
// clean up before the caller closes etcd.
func (c *Client) call(ctx context.Context, verb, name string, body func(context.Context) error) error {
	c.count(1)
	defer c.count(-1)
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
	return explain(ctx, verb, name, err)
}

// explain puts err in the caller's terms. Inside the package every request that is cut short is ErrUnavailable, and
// only here does a context's error join it, so that no timeout of our own is taken for the caller's.
func explain(ctx context.Context, verb, name string, err error) error {
	if _, held := err.(*HeldError); held || err == nil { //nolint:errorlint // A wrapped one needs its prefix.
		return err
	}
	switch ended := ctx.Err(); {
	case ended == nil || errors.Is(err, ended):
	case errors.Is(ended, context.Canceled) && errors.Is(err, errNoAnswer):
		err = ended // The caller left, which says nothing about etcd.
	case errors.Is(err, ErrUnavailable):
		err = fmt.Errorf("%w: %w", ended, err)
	}
	return fmt.Errorf("etcdlock: %s %q: %w", verb, name, err)
}
