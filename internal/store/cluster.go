package store

import (
	"errors"
	"fmt"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/etcdlock/etcdlock/internal/hedge"
)

var (
	// ErrRewound is the root of the errors for a revision that went backwards.
	ErrRewound = errors.New("etcd's revision went backwards")
	// ErrWrongCluster is the root of the errors for an answer from another cluster than the configured one.
	ErrWrongCluster = errors.New("an answer came from the wrong etcd cluster")
)

// Rewound says that etcd is at a revision that is not above one that it had shown before.
func Rewound(what string, revision, floor int64) error {
	return fmt.Errorf("%w: %s %d is not above revision %d, which this client had seen; "+
		"restore etcd again with --bump-revision and --mark-compacted", ErrRewound, what, revision, floor)
}

// A Cluster decides whose answers count. A member that was wiped, and came back as a cluster of its own, answers at its
// old address, and only the headers of its answers give it away.
//
// A configured ID is final. A learnt one gives way to a cluster whose revision is no lower, which is what a restore with
// a bump looks like.
type Cluster struct {
	fixed     bool
	endpoints func() int

	mu       sync.Mutex
	id       uint64
	revision int64
	strays   map[[2]uint64]struct{} // the members, by cluster and ID, that have answered since the right cluster last did
}

// NewCluster takes the ID, or 0 to learn it, and a way to count the endpoints.
func NewCluster(id uint64, endpoints func() int) *Cluster {
	return &Cluster{fixed: id != 0, id: id, endpoints: endpoints}
}

// Revision is the largest that the cluster has shown.
func (c *Cluster) Revision() int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.revision
}

// Check returns nil if an answer counts, and notes its revision. Otherwise the error is transient, since the next attempt
// goes to another endpoint, until every endpoint has answered for a stray cluster.
func (c *Cluster) Check(header *pb.ResponseHeader) error {
	id, revision := header.GetClusterId(), header.GetRevision()
	if id == 0 { // grpc-proxy makes up some headers.
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if id == c.id || !c.fixed && revision >= c.revision {
		c.id, c.revision, c.strays = id, max(c.revision, revision), nil
		return nil
	}
	err := Rewound(fmt.Sprintf("cluster %x answered in place of %x, and its revision", id, c.id), revision, c.revision)
	if c.fixed {
		err = fmt.Errorf("%w: member %x is in cluster %x, not %x; check the endpoints", ErrWrongCluster, header.MemberId, id, c.id)
	}
	if c.strays == nil {
		c.strays = map[[2]uint64]struct{}{}
	}
	if c.strays[[2]uint64{id, header.MemberId}] = struct{}{}; len(c.strays) >= c.endpoints() {
		return hedge.Permanent(err)
	}
	return fmt.Errorf("%w: %w", hedge.ErrUnavailable, err)
}
