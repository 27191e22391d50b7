// Package workload is what a worker does with the library, and writes down. It keeps no global state and does no I/O
// of its own, so many workers can run in one process, on fake time.
package workload

import (
	"cmp"
	"context"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/campaign/history"
	"github.com/etcdlock/etcdlock/testbed/campaign/resource"
)

// sharedHolder is every worker's default identity: acquisitions must exclude each other even so.
const sharedHolder = "anyone"

// BusyNames returns the locks that change hands often. Most faults aim at their holders, so that some other holds last.
func BusyNames() []string { return numbered("lock-", 8) }

func quietNames() []string { return numbered("quiet-", 24) }

func hotNames() []string { return numbered("hot-", 2) }

// SlowNames returns the locks that are held for several TTLs at a time.
func SlowNames() []string { return numbered("slow-", 3) }

func numbered(prefix string, n int) []string {
	names := make([]string, n)
	for i := range names {
		names[i] = fmt.Sprint(prefix, i)
	}
	return names
}

// Config describes a [Worker].
type Config struct {
	Name     string // unique in the run, and that of its Log
	Seed     uint64 // of the run
	TTL      time.Duration
	Log      *history.Log
	Etcd     *clientv3.Client // dialled with [Tap] on the same Log
	Resource resource.Transport
	// RenewEvery and ClusterID are the Client's.
	RenewEvery time.Duration
	ClusterID  uint64
	// RightCluster is set if an endpoint may lead to another cluster than this one.
	RightCluster uint64

	Actors       int           // on the busy names: 4 by default
	Tick         time.Duration // between the turns of each: 500 ms by default
	Semaphore    bool          // half of the turns are a DoAny that waits out an outage
	Queues       bool          // two more goroutines do nothing but wait their turn for two hot names
	MayLackSpace bool          // etcd's quota may be full, so that is an error to expect
	Simulated    bool          // it also uses OnEvent, Lock.Cmp, and minimum holds of up to two TTLs
}

// A Worker is one user of the library, with one Client at a time.
type Worker struct {
	cfg      Config
	log      *history.Log
	resource resource.Client
	client   atomic.Pointer[client]
	clients  []*client // all that it has had
	ids      atomic.Int64
}

type client struct {
	*etcdlock.Client
	granted atomic.Int64 // names, of the acquisitions that returned a lock or started their work
	events  ledger
}

// New opens a Worker's Client.
func New(cfg Config) (*Worker, error) {
	w := &Worker{cfg: cfg, log: cfg.Log, resource: resource.Client{Transport: cfg.Resource, Worker: cfg.Name}}
	c, err := w.newClient()
	if err != nil {
		return nil, err
	}
	w.client.Store(c)
	return w, nil
}

// Run works until ctx ends, and finishes the turns under way. The Client stays open, so that anything it still renews
// stays in sight.
func (w *Worker) Run(ctx context.Context) {
	actors := uint64(cmp.Or(w.cfg.Actors, 4))
	var work sync.WaitGroup
	start, seed := time.Now(), w.cfg.Seed<<32|uint64(crc32.ChecksumIEEE([]byte(w.cfg.Name)))
	rng := func(i uint64) *rand.Rand { return rand.New(rand.NewPCG(seed, i)) }
	for i := range actors {
		work.Go(func() { (&actor{Worker: w, rng: rng(i), names: BusyNames()}).run(ctx, start) })
	}
	work.Go(func() { (&actor{Worker: w, rng: rng(actors), names: SlowNames()}).stay(ctx) })
	work.Go(func() { w.replaceClients(ctx, rng(actors+1)) })
	work.Go(func() {
		(&actor{Worker: w, rng: rng(actors + 2), names: append(BusyNames(), SlowNames()...)}).follow(ctx)
	})
	if w.cfg.Queues {
		for i := range uint64(2) {
			work.Go(func() { (&actor{Worker: w, rng: rng(actors + 3 + i), names: hotNames()}).queue(ctx) })
		}
	}
	work.Wait()
	for _, c := range w.clients {
		if s := c.Stats(); s.Held != 0 || s.Waiting != 0 || s.LongestHold != 0 || s.Granted != c.granted.Load() {
			w.bugf("after %d grants, the Stats of an idle Client are %+v", c.granted.Load(), s)
		}
	}
}

// Close closes the Client, after Run has returned.
func (w *Worker) Close() {
	w.close(w.client.Load())
	if w.cfg.Simulated {
		for _, c := range w.clients {
			w.checkEvents(c)
		}
	}
}

func (w *Worker) newClient() (*client, error) {
	c := &client{events: ledger{log: w.log, tallies: map[history.Grant]tally{}}}
	cfg := etcdlock.Config{Holder: sharedHolder, TTL: w.cfg.TTL, RenewEvery: w.cfg.RenewEvery, ClusterID: w.cfg.ClusterID}
	if w.cfg.Simulated {
		cfg.OnEvent = c.events.onEvent
	}
	var err error
	if c.Client, err = etcdlock.New(w.cfg.Etcd, cfg); err != nil {
		return nil, err
	}
	w.clients = append(w.clients, c)
	return c, nil
}

// replaceClients closes the Client now and then, under whatever it is doing.
func (w *Worker) replaceClients(ctx context.Context, rng *rand.Rand) {
	for sleep(ctx, between(rng, 2*w.cfg.TTL, 12*w.cfg.TTL)) {
		if c, err := w.newClient(); w.fine(err) {
			w.close(w.client.Swap(c))
		}
	}
}

func (w *Worker) close(c *client) {
	c.events.close()
	w.call(context.Background(), history.OpClose, history.Grant{}).end(c.Close())
}

func (w *Worker) newID() string { return fmt.Sprintf("%s-%d", w.cfg.Name, w.ids.Add(1)) }

func (w *Worker) bugf(format string, args ...any) {
	w.log.Add(history.Event{Kind: history.Bug, Detail: fmt.Sprintf(format, args...)})
}

// fine reports whether err is nil, and otherwise fails the run.
func (w *Worker) fine(err error) bool {
	if err != nil {
		w.bugf("%v", err)
	}
	return err == nil
}

// sleep reports whether ctx lasted.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err() == nil
}

func between(rng *rand.Rand, least, most time.Duration) time.Duration {
	return least + time.Duration(rng.Int64N(int64(most-least)))
}
