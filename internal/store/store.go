// Package store makes all the library's requests to etcd, except watches. Each request is hedged, and batched where
// etcd allows it. An answer counts only if it came from the right cluster.
package store

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"

	"github.com/etcdlock/etcdlock/internal/batch"
	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/task"
)

// Config sets up a Store.
type Config struct {
	Etcd       *clientv3.Client // borrowed: the Store changes nothing on it
	ClusterID  uint64           // 0 to learn it
	HedgeDelay time.Duration
	ProbeKey   string // a key that may be read, and is never written
	// Split takes a key as etcd stores it, and cuts off what a namespace wrapper put in front. It reports false for a key
	// that is not the library's.
	Split func(stored string) (namespace, key string, ok bool)
	Life  context.Context
	Tasks *task.Group
}

// A Store is one Client's way to etcd.
type Store struct {
	Hedger  *hedge.Hedger
	Cluster *Cluster

	cfg  Config
	etcd *clientv3.Client
	// Deletes are apart from puts because etcd, when out of space, refuses any request with a put in it.
	puts, deletes *batch.Batcher[*Change, Outcome]
	reads         *batch.Batcher[string, Read]

	borrowed  *conn
	renewer   atomic.Pointer[conn]   // the connection that renewed last; counts as a user of it, and is set under mu
	namespace atomic.Pointer[string] // what the etcd client puts before each key; nil until a lease's keys have shown it
	dials     atomic.Uint32
	renewable atomic.Bool // a keepalive has been answered

	mu       sync.Mutex
	inquiry  *inquiry // the latest
	lastSaid string
	askedAt  time.Time
}

// New does no I/O.
func New(cfg Config) *Store {
	s := &Store{cfg: cfg, etcd: cfg.Etcd}
	s.Cluster = NewCluster(cfg.ClusterID, func() int { return len(s.endpoints()) }, func() { s.inquire(looked) })
	probe := func(ctx context.Context) error { _, err := s.reads.Send(ctx, []string{cfg.ProbeKey}); return err }
	s.Hedger = &hedge.Hedger{Delay: cfg.HedgeDelay, Tasks: cfg.Tasks, Closed: s.Closed, Probe: probe, HasPassword: s.etcd.Username != ""}
	s.borrowed = s.newConn(s.etcd.ActiveConnection())
	s.renewer.Store(s.borrowed.use())
	s.puts, s.deletes = s.newWriter(s.borrowed.use), s.newWriter(s.clearing)
	s.deletes.Missed = func(out Outcome) bool { return !out.Wrote }
	s.reads = s.newReader(s.borrowed, 10) // Ten slots let the 1,024 names of one call be read in one round trip.
	return s
}

func (s *Store) newReader(c *conn, slots int) *batch.Batcher[string, Read] {
	send := func(ctx context.Context, keys []string) ([]Read, error) { return s.sendReads(ctx, c, keys) }
	return &batch.Batcher[string, Read]{Hedger: s.Hedger, Send: send, Slots: slots, Worth: 1}
}

// newWriter allows two batches in flight: one for etcd to commit, and one that is on its way. More would only lengthen the
// queue in which etcd's other users wait. Each attempt goes by the connection that pick returns.
func (s *Store) newWriter(pick func() *conn) *batch.Batcher[*Change, Outcome] {
	send := func(ctx context.Context, changes []*Change) ([]Outcome, error) {
		c := pick()
		defer c.letGo()
		return s.sendChanges(ctx, c, changes)
	}
	return &batch.Batcher[*Change, Outcome]{Hedger: s.Hedger, Send: send, Slots: 2, Worth: 16, HoldBack: true, Size: (*Change).size}
}

// Closed reports whether the etcd client has been closed. Only the connection's state shows that promptly and reliably.
// A closed client's calls retry for seconds before they fail. Its Ctx also ends when the context that it was made with
// ends, although the client then goes on working.
func (s *Store) Closed() bool { return s.state() == connectivity.Shutdown }

func (s *Store) state() connectivity.State {
	if conn := s.etcd.ActiveConnection(); conn != nil {
		return conn.GetState()
	}
	return connectivity.Idle
}

// Explain adds to an outage's error the reason that the connection is failing, if it is, such as a refused certificate.
// Calls wait for a connection, and the etcd client drops that reason when they give up.
func (s *Store) Explain(err error) error {
	if !errors.Is(err, hedge.ErrUnavailable) || s.state() != connectivity.TransientFailure {
		return err
	}
	s.mu.Lock()
	said, ask := s.lastSaid, time.Since(s.askedAt) > time.Second
	s.mu.Unlock()
	if ask { // A call that does not wait for a connection fails at once, with the reason.
		ctx, cancel := context.WithTimeout(context.Background(), 50*time.Millisecond)
		defer cancel()
		_, why := pb.NewMaintenanceClient(s.etcd.ActiveConnection()).Status(ctx, &pb.StatusRequest{}, grpc.WaitForReady(false))
		if status.Code(why) != codes.Unavailable {
			return err
		}
		said = status.Convert(why).Message()
		s.mu.Lock()
		s.lastSaid, s.askedAt = said, time.Now()
		s.mu.Unlock()
	}
	return fmt.Errorf("%w; the connection last said: %s", err, said)
}
