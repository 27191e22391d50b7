package store

// A lock must not depend on how its owner configured the etcd client, whose connection may stay silent for minutes. So when a
// renewal fails there, the Store dials an endpoint itself. The connection that then renews is kept as the spare, and also carries
// sweeps and releases, until the etcd client's own connection, the borrowed one, answers again. Grants never use the spare.

import (
	"context"
	"slices"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/namespace"
	"google.golang.org/grpc"

	"github.com/etcdlock/etcdlock/internal/batch"
	"github.com/etcdlock/etcdlock/internal/hedge"
)

// A conn is the borrowed connection or a dialled one.
type conn struct {
	grpc *grpc.ClientConn
	// The reads of renewals and sweeps are apart from the others, so that no crowd of waiters can delay them.
	reads *batch.Batcher[string, Read]
	users atomic.Int32 // the last to let go closes it; the Store never lets go of the borrowed connection
}

// newConn returns a connection that has one user.
func (s *Store) newConn(cc *grpc.ClientConn) *conn {
	c := &conn{grpc: cc}
	c.reads = s.newReader(c, 4)
	return c.use()
}

// use adds a user, who must letGo. The connection must still have another user.
func (c *conn) use() *conn {
	c.users.Add(1)
	return c
}

func (c *conn) letGo() {
	if c.users.Add(-1) == 0 {
		_ = c.grpc.Close()
	}
}

// endpoints returns none for an etcd client that has no connection, such as an embedded server's own client.
func (s *Store) endpoints() []string {
	if s.borrowed.grpc == nil {
		return nil
	}
	return slices.Compact(slices.Sorted(slices.Values(s.etcd.Endpoints())))
}

// dial returns a connection with the etcd client's TLS, auth token and dial options. The caller must letGo of it.
func (s *Store) dial(ctx context.Context, endpoint string) (*conn, error) {
	if len(s.endpoints()) == 0 { // They have been removed meanwhile, and Dial would panic.
		return nil, hedge.ErrNoAnswer
	}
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
		return s.newConn(r.dialled), nil
	}
}

// renewing returns the connection that renewed last. Once the etcd client has been closed, that is the borrowed connection,
// so that nothing more is sent. The caller must letGo of the result.
func (s *Store) renewing() *conn {
	if s.renewer.Load() == s.borrowed || s.Closed() { // The Store never closes it, so no mutex need keep it open.
		return s.borrowed.use()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.renewer.Load().use()
}

// clearing returns the connection for releases and sweeps, which is the connection that renews once the namespace is
// known. A dialled connection bypasses any namespace wrapper, so until then it would use the wrong keys. The caller
// must letGo of the result.
func (s *Store) clearing() *conn {
	if s.namespace.Load() == nil {
		return s.borrowed.use()
	}
	return s.renewing()
}

// prefer makes c the connection that renews. The caller is one of its users.
func (s *Store) prefer(c *conn) {
	if s.renewer.Load() == c {
		return
	}
	s.mu.Lock()
	old := s.renewer.Swap(c.use())
	s.mu.Unlock()
	old.letGo()
}

// HangUp closes the spare connection, if there is one, once its requests have ended.
func (s *Store) HangUp() { s.prefer(s.borrowed) }

// kvOf puts back the namespace wrapper that a dialled connection bypasses.
func (s *Store) kvOf(c *conn) clientv3.KV {
	if c == s.borrowed {
		return s.etcd
	}
	kv := clientv3.NewKVFromKVClient(pb.NewKVClient(c.grpc), s.etcd)
	if prefix := s.namespace.Load(); prefix != nil {
		return namespace.NewKV(kv, *prefix)
	}
	return kv
}
