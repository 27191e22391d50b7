package model

import (
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// A State is the health of a member.
type State int

// The states.
const (
	Healthy  State = iota
	Down           // its connections are closed and refused; it keeps its data
	Frozen         // as by SIGSTOP; one leader in five wakes to end the leases that expired by its clock
	Isolated       // from its peers, while clients still reach it
	Stalled        // its raft is stuck while it serves, so a leader goes on answering keepalives after it is deposed
)

// Set changes a member's health.
func (c *Cluster) Set(index int, s State) {
	m := c.members[index]
	c.change(func() {
		if m.state != Healthy && m.state != Isolated {
			m.heard = time.Now() // raft counts ticks, and had none
		}
		switch m.state = s; s {
		case Down:
			m.forget()
			c.disconnect(func(r route) bool { return r.member == m })
		case Frozen:
			m.staleExpiry = m.leader == m && c.rng.IntN(5) == 0
		}
	})
}

// Leader returns the member that won the latest election.
func (c *Cluster) Leader() int { return locked(c, func() int { return c.leader.index }) }

// SlowDisk sets the time of an fdatasync, which each write pays, and each end of a lease pays twice in the apply loop.
func (c *Cluster) SlowDisk(d time.Duration) { c.change(func() { c.disk = d }) }

// FillQuota makes every request that needs space fail. The first few are applied all the same, as those that cross a
// real quota are.
func (c *Cluster) FillQuota(applied int) { c.change(func() { c.quota = quota{true, applied} }) }

// FreeQuota undoes FillQuota.
func (c *Cluster) FreeQuota() { c.change(func() { c.quota = quota{} }) }

type quota struct {
	full     bool
	crossing int
}

// space is what the quota makes of an entry.
type space int

const (
	enough space = iota
	crossed
	refused
)

func (c *Cluster) spaceFor(request message) space {
	if !c.quota.full || !needsSpace(request) {
		return enough
	}
	c.counts[NoSpace]++
	if c.quota.crossing == 0 {
		return refused
	}
	c.quota.crossing--
	return crossed
}

func needsSpace(request message) bool {
	switch r := request.(type) {
	case *pb.PutRequest, *pb.LeaseGrantRequest:
		return true
	case *pb.TxnRequest:
		for _, branch := range [][]*pb.RequestOp{r.Success, r.Failure} {
			for _, op := range branch {
				if nested := op.GetRequestTxn(); op.GetRequestPut() != nil || nested != nil && needsSpace(nested) {
					return true
				}
			}
		}
	}
	return false
}

// Trouble is what is wrong between one client and one member. Its zero value is nothing.
type Trouble struct {
	Refused      bool          // connections are closed, and new ones refused
	Delay        time.Duration // each way
	HoldRequests bool          // they arrive when it is over, even if their caller has left
	HoldReplies  bool
	HoldWatches  bool // the replies of watches alone
}

// Set replaces the trouble on the way to the given members, or to all if none is given.
func (l *Link) Set(t Trouble, members ...int) {
	if len(members) == 0 {
		members = []int{0, 1, 2}
	}
	l.c.change(func() {
		for _, i := range members {
			l.trouble[i] = t
		}
		l.c.disconnect(func(r route) bool { return r.trouble().Refused })
	})
}

// Silence makes the link's open connections lose every message from now on, as a NAT that has forgotten them does. New ones
// work. The silent ones stay open until hangUp is called.
func (l *Link) Silence() (hangUp func()) {
	silenced := map[route]bool{}
	l.c.change(func() {
		for conn := range l.c.conns {
			if conn.route.link == l {
				*conn.route.silent, silenced[conn.route] = true, true
			}
		}
	})
	return func() { l.c.change(func() { l.c.disconnect(func(r route) bool { return silenced[r] }) }) }
}

// Divert makes a member's endpoint lead to a stray cluster, or to that member again if stray is nil. Either closes the
// endpoint's connections.
func (c *Cluster) Divert(index int, stray *Cluster) {
	c.change(func() {
		if c.diverted[index] = nil; stray != nil {
			c.diverted[index] = stray.NewLink()
		}
		c.disconnect(func(r route) bool { return r.member.index == index && !r.link.direct })
	})
}

// A Mishap befalls one request. Those that speak of writes leave reads alone.
type Mishap int

// The mishaps.
const (
	LoseRequest Mishap = iota + 1
	LoseReply
	Overload   // "too many requests", and the write is not applied
	ApplyLate  // the write waits in a buffer, whatever becomes of its caller
	Double     // the write is applied, and its answer is an error on which the etcd client resends by itself
	DoubleLate // as Double, but it is the first copy that waits in a buffer
	Strand     // a transaction that writes gets no answer, and is applied only if it has a put
)

// A Risk is what a link's unary requests run. Its zero value is none.
type Risk struct {
	Mishap   Mishap
	Chance   float64       // for each request, from 0 to 1
	Lateness time.Duration // the most that a write waits in a buffer
}

// SetRisk replaces the link's Risk.
func (l *Link) SetRisk(r Risk) { l.c.change(func() { l.risk = r }) }
