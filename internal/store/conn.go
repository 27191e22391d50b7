package store

// A lock must not depend on how its owner configured the etcd client, whose connection may stay silent for minutes. So when a
// renewal fails there, the Store dials an endpoint itself. The connection that then renews is kept as the spare, and also carries
// sweeps and releases, until the etcd client's own connection, the borrowed one, answers again. Grants never use the spare.

import (
	"context"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/namespace"
	"google.golang.org/grpc"

	"github.com/etcdlock/etcdlock/internal/batch"
)

// A conn is the borrowed connection or a dialled one.
type conn struct {
	dialled *grpc.ClientConn // nil for the borrowed connection
	// The reads of renewals and sweeps are apart from the others, so that no crowd of waiters can delay them.
	reads *batch.Batcher[string, Read]
	users int    // guarded by the Store's mutex; a dialled connection is closed when its last user lets go
	close func() // for a dialled connection
}

func (s *Store) newConn(dialled *grpc.ClientConn) *conn {
	c := &conn{dialled: dialled, users: 1}
	c.reads = &batch.Batcher[string, Read]{
		Hedger: s.Hedger, Slots: 4, Worth: 1,
		Send: func(ctx context.Context, keys []string) ([]Read, error) { return s.sendReads(ctx, c, keys) },
	}
	return c
}

func (s *Store) endpoints() []string {
	return slices.Compact(slices.Sorted(slices.Values(s.etcd.Endpoints())))
}

// dial returns a connection with the etcd client's TLS, auth token and dial options. The caller must letGo of it.
func (s *Store) dial(ctx context.Context, endpoint string) (*conn, error) {
	type result struct {
		dialled *grpc.ClientConn
		err     error
	}
	results := make(chan result)
	go func() { // Under grpc.WithBlock, Dial waits and cannot be cancelled. So Close does not wait for this goroutine.
		dialled, err := s.etcd.Dial(endpoint)
		select {
		case results <- result{dialled, err}:
		case <-ctx.Done():
			if err == nil {
				_ = dialled.Close()
			}
		}
	}()
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case r := <-results:
		if r.err != nil {
			return nil, r.err
		}
		c := s.newConn(r.dialled)
		stop := context.AfterFunc(s.etcd.Ctx(), func() { _ = r.dialled.Close() }) // Close it with the etcd client.
		c.close = func() { stop(); _ = r.dialled.Close() }
		return c, nil
	}
}

// renewing returns the connection that renewed last. The caller must letGo of it.
func (s *Store) renewing() *conn {
	if s.spare.Load() == nil {
		return s.borrowed
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.spare.Load()
	if c == nil {
		return s.borrowed
	}
	c.users++
	return c
}

// clearing returns the connection for releases and sweeps, which is the connection that renews once the namespace is
// known. A dialled connection bypasses any namespace wrapper, so until then it would use the wrong keys. The caller
// must letGo of the result.
func (s *Store) clearing() *conn {
	if s.namespace.Load() == nil {
		return s.borrowed
	}
	return s.renewing()
}

func (s *Store) letGo(c *conn) {
	if c == nil || c.dialled == nil {
		return
	}
	s.mu.Lock()
	c.users--
	last := c.users == 0
	s.mu.Unlock()
	if last {
		c.close()
	}
}

// prefer makes c the connection that renews. The caller is one of its users.
func (s *Store) prefer(c *conn) {
	if c.dialled == nil {
		c = nil
	}
	if s.spare.Load() == c {
		return
	}
	s.mu.Lock()
	if c != nil {
		c.users++
	}
	old := s.spare.Swap(c)
	s.mu.Unlock()
	s.letGo(old)
}

// HangUp closes the spare connection, if there is one, once its requests have ended.
func (s *Store) HangUp() { s.prefer(s.borrowed) }

func (s *Store) grpcOf(c *conn) *grpc.ClientConn {
	if c.dialled == nil {
		return s.etcd.ActiveConnection()
	}
	return c.dialled
}

// kvOf puts back the namespace wrapper that a dialled connection bypasses.
func (s *Store) kvOf(c *conn) clientv3.KV {
	if c.dialled == nil {
		return s.etcd
	}
	kv := clientv3.NewKVFromKVClient(pb.NewKVClient(c.dialled), s.etcd)
	if prefix := s.namespace.Load(); prefix != nil {
		return namespace.NewKV(kv, *prefix)
	}
	return kv
}
