// Package model is an etcd cluster of three members in memory, which real etcd clients reach through real gRPC. It
// does no I/O, so it runs on the fake time of testing/synctest.
//
// Each member has etcd's own store, lessor and transaction code. What is modelled is all that lies between those and
// the client: raft, the gRPC handlers, the disk and the network.
package model

import (
	"context"
	"maps"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"
)

// Members is the size of a Cluster.
const Members = 3

// Config describes a Cluster.
type Config struct {
	Seed    uint64
	Latency time.Duration // the most that a message takes on a healthy network; above zero
	Stray   bool          // it has another ID than [ClusterID], and lists one member, as a member that was wiped does

	// These tell what truly happened, in order. They may be nil, and must neither block nor call the Cluster.
	OnChange   func(Change)
	OnElection func(term uint64, revision int64)
}

// A Change is the effect of one raft entry.
type Change struct {
	Committed  time.Time // from when every linearizable read saw it
	Revision   int64     // of the store afterwards
	Events     []mvccpb.Event
	EndedLease int64 // if that is what removed the keys
}

// A Cluster starts with member 0 as its leader. It is safe for concurrent use.
type Cluster struct {
	cfg      Config
	life     context.Context
	stop     context.CancelFunc
	tasks    sync.WaitGroup
	listener listener
	server   *grpc.Server
	members  [Members]*member
	buffered atomic.Int64

	mu       sync.Mutex    // guards what follows, and the state of members and links; never held while time passes
	changed  chan struct{} // closed and replaced when health or leadership changes
	rng      *rand.Rand
	term     uint64
	leader   *member // of that term, whatever has become of it
	log      []*entry
	reported int // entries that the Config has been told of
	disk     time.Duration
	quota    quota
	diverted [Members]*Link // to a stray cluster
	conns    map[*conn]struct{}
	counts   map[Incident]int
}

// New starts a Cluster.
func New(cfg Config) *Cluster {
	c := &Cluster{
		cfg: cfg, changed: make(chan struct{}), rng: rand.New(rand.NewPCG(cfg.Seed, 0)),
		conns: map[*conn]struct{}{}, counts: map[Incident]int{},
	}
	c.life, c.stop = context.WithCancel(context.Background())
	for i := range c.members {
		c.members[i] = newMember(c, i)
	}
	c.elect(c.members[0])
	for _, m := range c.members {
		c.tasks.Go(m.applyLoop)
		c.tasks.Go(m.expireLoop)
	}
	c.tasks.Go(c.tickLoop)
	c.serve()
	return c
}

// Close ends every connection, and waits for the Cluster's goroutines.
func (c *Cluster) Close() {
	c.stop()
	for _, m := range c.members {
		m.lessor.Stop() // first, as it frees the keepalives that wait for an expired lease
	}
	c.server.Stop()
	c.tasks.Wait()
	for _, m := range c.members {
		_ = m.store.Close() // it has no error to give
	}
}

// Buffered returns the number of writes that have reached a member, and may yet be committed.
func (c *Cluster) Buffered() int { return int(c.buffered.Load()) }

// Revision returns the largest that any member has.
func (c *Cluster) Revision() (revision int64) {
	for _, m := range c.members {
		revision = max(revision, m.store.Rev())
	}
	return revision
}

// Churn commits so many puts of a key that no client uses.
func (c *Cluster) Churn(puts int64) {
	c.change(func() {
		for range puts {
			c.commit(&entry{request: &pb.PutRequest{Key: []byte("churn")}})
		}
	})
}

// An Incident is something that faults are there to bring about. Counting them shows that they do.
type Incident string

// The incidents.
const (
	Request          Incident = "requests" // unary calls and keepalives
	Election         Incident = "elections"
	LeaseEnded       Incident = "leases ended"
	StaleKeepalive   Incident = "keepalives answered by a deposed leader"
	StaleExpiry      Incident = "leases expired by a deposed leader"
	RequestLost      Incident = "requests lost"
	ReplyLost        Incident = "replies lost"
	RequestDoubled   Incident = "writes doubled"
	AppliedLate      Incident = "writes applied after their caller left"
	AppliedMinuteOld Incident = "writes applied over a minute late"
	WatchCompacted   Incident = "watches compacted"
	NoSpace          Incident = "writes out of space"
	Connection       Incident = "connections made"
)

// Incidents returns how often each has happened.
func (c *Cluster) Incidents() map[Incident]int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return maps.Clone(c.counts)
}

func (c *Cluster) count(i Incident) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.counts[i]++
}

// change runs f under the mutex, and wakes whoever awaits something.
func (c *Cluster) change(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f()
	c.broadcast()
}

func (c *Cluster) broadcast() {
	close(c.changed)
	c.changed = make(chan struct{})
}

// await calls ready under the mutex until it holds, and reports whether it did before ctx ended.
func (c *Cluster) await(ctx context.Context, ready func() bool) bool {
	for {
		c.mu.Lock()
		ok, changed := ready(), c.changed
		c.mu.Unlock()
		if ok {
			return true
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return false
		}
	}
}

// locked returns what f says under the mutex.
func locked[T any](c *Cluster, f func() T) T {
	c.mu.Lock()
	defer c.mu.Unlock()
	return f()
}

// hop draws the time of one message. The caller holds the mutex.
func (c *Cluster) hop() time.Duration { return c.between(c.cfg.Latency/10, c.cfg.Latency) }

func (c *Cluster) between(least, most time.Duration) time.Duration {
	return least + time.Duration(c.rng.Int64N(int64(most-least)+1))
}

// sleep reports whether d passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	if d <= 0 {
		return ctx.Err() == nil
	}
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return true
	case <-ctx.Done():
		return false
	}
}
