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
	// ErrWrongCluster is the root of the errors for endpoints that do not all lead to the one right cluster.
	ErrWrongCluster = errors.New("the endpoints may lead to the wrong etcd cluster")
)

// Rewound returns the error for a revision that should be above floor, a revision that etcd had shown before, but is not.
func Rewound(what string, revision, floor int64) error {
	return fmt.Errorf("%w: %s %d is not above revision %d, which this client had seen; "+
		"restore etcd again with --bump-revision and --mark-compacted", ErrRewound, what, revision, floor)
}

// trust is how much is known about the cluster behind the endpoints.
type trust int

const (
	unknown trust = iota
	looked        // most endpoints have one cluster, which is enough for reads and releases
	trusted       // one cluster is known to be the right one, so locks may be granted
)

// A view is what one endpoint says of its cluster. It is zero if the endpoint did not answer.
type view struct {
	id      uint64
	members int // 0 if it would not say
}

// A Cluster decides whose answers count. It does no I/O.
//
// A member that was wiped, and came back as a cluster of its own, answers at its old address, where every lock looks free.
// Such a stray cluster is recognized by the cluster ID in its answers, and by having fewer members than there are endpoints.
type Cluster struct {
	fixed     bool
	endpoints func() int
	inquire   func() // starts a new inquiry of the endpoints, in the background

	mu        sync.Mutex
	id        uint64
	revision  int64
	trust     trust
	proven    bool                   // id has been trusted before
	committed bool                   // the Client has made a lease there, and so may have granted locks
	successor uint64                 // a cluster that has taken the place of id at most endpoints, as after a restore
	met       map[uint64]struct{}    // the other clusters that have answered
	strays    map[[2]uint64]struct{} // the members, by cluster and ID, that have answered since the right cluster last did
	misses    int                    // how many answers those members have given
}

// NewCluster takes the ID, or 0 to learn it.
func NewCluster(id uint64, endpoints func() int, inquire func()) *Cluster {
	return &Cluster{fixed: id != 0, id: id, endpoints: endpoints, inquire: inquire, met: map[uint64]struct{}{}}
}

// Revision returns the largest revision that the cluster has shown.
func (c *Cluster) Revision() int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.revision
}

// Check returns nil if an answer counts, and notes its revision. Otherwise the error is transient, since the next attempt
// goes to another endpoint. It becomes permanent once every endpoint has answered for a cluster that can never count.
func (c *Cluster) Check(header *pb.ResponseHeader) error {
	if header.GetClusterId() == 0 { // grpc-proxy makes up some headers.
		return nil
	}
	doubt, err := c.check(header.ClusterId, header.MemberId, header.Revision)
	if doubt {
		c.inquire()
	}
	return err
}

func (c *Cluster) check(id, member uint64, revision int64) (doubt bool, _ error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.id == 0 && c.endpoints() > 1 { // It is a probe during the first inquiry, and must not choose the cluster.
		return false, nil
	}
	mayFollow := !c.fixed && revision >= c.revision // A restore with --bump-revision has a new ID, and no lower revision.
	if id == c.id || mayFollow && (id == c.successor || c.endpoints() <= 1) {
		c.id, c.revision, c.strays, c.misses = id, max(c.revision, revision), nil, 0
		return false, nil
	}

	endpoints := c.endpoints()
	if _, known := c.met[id]; !known && !c.fixed && endpoints > 1 { // This cluster may be the right one, so grants wait.
		c.met[id], c.trust, doubt = struct{}{}, min(c.trust, looked), true
	}
	c.misses++
	doubt = doubt || mayFollow && c.misses > endpoints
	err := fmt.Errorf("%w: member %x is in cluster %x, not %x; check the endpoints", ErrWrongCluster, member, id, c.id)
	if c.strays == nil {
		c.strays = map[[2]uint64]struct{}{}
	}
	if c.strays[[2]uint64{id, member}] = struct{}{}; len(c.strays) >= endpoints && !mayFollow {
		if !c.fixed {
			err = Rewound(fmt.Sprintf("cluster %x answered in place of %x, and its revision", id, c.id), revision, c.revision)
		}
		return doubt, hedge.Permanent(err)
	}
	return doubt, fmt.Errorf("%w: %w", hedge.ErrUnavailable, err)
}

// has reports whether the trust is at least need. A single endpoint is always trusted, since there is no other to choose.
func (c *Cluster) has(need trust) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.trust < need && c.endpoints() <= 1 {
		c.trust, c.proven = trusted, true
	}
	return c.trust >= need
}

func (c *Cluster) commit() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.committed = true
}

// accept trusts a cluster, and reports whether it could.
func (c *Cluster) accept(id uint64) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.follow(id, trusted)
}

// follow switches to the cluster id at this level of trust, and reports whether it could. It never leaves the
// configured cluster, or a cluster where the Client has had locks. The caller holds c.mu.
func (c *Cluster) follow(id uint64, level trust) bool {
	if id != c.id {
		if id == 0 || c.fixed || c.committed {
			return false
		}
		c.id, c.revision = id, 0
	}
	c.trust, c.proven = level, level == trusted
	return true
}

// judge picks a cluster from the views of all the endpoints. If it can trust none, it may return a candidate: a cluster
// that has most of the endpoints but too few members to be trusted without a vote.
func (c *Cluster) judge(views []view) (candidate uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.trust, c.misses, c.successor = looked, 0, 0
	var majority, winner uint64
	endpoints, contenders := map[uint64]int{}, map[uint64]bool{}
	for _, v := range views {
		if endpoints[v.id]++; endpoints[v.id] > len(views)/2 {
			majority = v.id
		}
		if v.members >= len(views) && (!c.fixed || v.id == c.id) {
			contenders[v.id], winner = true, v.id
		}
	}
	if c.proven {
		contenders[c.id], winner = true, c.id
	}
	switch {
	case c.proven && !c.fixed && endpoints[c.id] == 0 && majority != 0:
		c.trust, c.successor = trusted, majority
	case len(contenders) == 1:
		c.follow(winner, trusted)
	case contenders[majority]:
		c.follow(majority, trusted)
	case len(contenders) > 1: // a tie
	case c.fixed:
		return c.id
	default:
		if majority != 0 {
			c.follow(majority, looked)
		}
		candidate = majority
	}
	if c.id == 0 { // The first to answer a read might be a stray, and would call a held lock free.
		c.trust = unknown
	}
	return candidate
}
