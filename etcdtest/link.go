package etcdtest

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// deliveryTime bounds Heal's wait for answers to held requests. Without a quorum, none would come.
const deliveryTime = 5 * time.Second

// Link is a network path of its own to each member. Its faults touch only the clients that use it: the members still
// reach each other, and everyone else still reaches them.
//
// Each fault applies to the given members, or to all if none is given. Faults combine, and last until [Link.Heal].
// LoseReplies and HoldRequests have to read the traffic, so they fail on a cluster with TLS.
type Link struct {
	cluster *Cluster
	routes  []*route
	client  *clientv3.Client // nil with TLS
}

// route leads from a link to one member: through the proxy, then the relay, to the member's client address.
type route struct {
	member *member
	faults *faults
	proxy  *proxy
	relay  *relay // nil with TLS
}

// Link returns a new, healthy link, which is closed with the cluster.
func (c *Cluster) Link() *Link {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ctx.Err() != nil {
		c.must("Link", errClosed)
	}
	l := &Link{cluster: c}
	c.links = append(c.links, l)
	var err error
	for _, m := range c.members {
		r := &route{member: m, faults: newFaults()}
		r.proxy, err = newProxy(r.faults)
		c.must("Link", err)
		l.routes = append(l.routes, r)
		if !m.secure.Load() {
			r.relay, err = newRelay(m.clientFront.addr(), r.faults)
			c.must("Link", err)
		}
		if m.etcd != nil {
			r.open()
		}
	}
	l.client, err = c.defaultClient(l.Endpoints())
	c.must("Link", err)
	return l
}

func (r *route) open() {
	if r.relay != nil {
		r.proxy.retarget(r.relay.addr)
	} else {
		r.proxy.retarget(r.member.clientFront.addr())
	}
}

func (l *Link) close() {
	for _, r := range l.routes {
		r.proxy.close()
		if r.relay != nil {
			r.relay.close()
		}
	}
}

// Client is [Cluster.Client] through this link.
func (l *Link) Client() *clientv3.Client { return l.cluster.mustHave(l.client) }

// NewClient is [Cluster.NewClient] through this link.
func (l *Link) NewClient(configure func(*clientv3.Config)) *clientv3.Client {
	return l.cluster.newClient(l.Endpoints(), configure)
}

// Endpoints returns the link's URL for each member, which other processes may use too. They serve gRPC only.
func (l *Link) Endpoints() []string {
	urls := make([]string, len(l.routes))
	for i, r := range l.routes {
		urls[i] = r.member.clientURL(r.proxy)
	}
	return urls
}

// Cut stops all traffic without a word, like a partition or a frozen member: nothing is reset, and calls hang. As with
// TCP, what was sent meanwhile arrives at Heal, so a call that timed out may or may not be applied then.
func (l *Link) Cut(members ...int) {
	l.update("Cut", members, func(s *faultState) { s.cut = true })
}

// Delay makes everything that etcd sends arrive d late. Requests still arrive at once, so a round trip takes d longer.
// Delays overlap: a thousand calls made together are all answered after d. A new delay replaces the old one.
func (l *Link) Delay(d time.Duration, members ...int) {
	if d < 0 {
		l.cluster.report("Delay", fmt.Errorf("delay is %v; want zero or more", d))
		return
	}
	l.update("Delay", members, func(s *faultState) { s.delay = d })
}

// LoseReplies lets etcd apply requests, and discards what it sends back, watch events included. A call or stream that
// lost a reply hangs until its context ends or until Heal, when it fails with gRPC's Unavailable, as on a broken
// connection. clientv3 then resumes watches and resends what it holds safe to repeat, such as reads.
func (l *Link) LoseReplies(members ...int) {
	l.intercept("LoseReplies", members, func(s *faultState) {
		if s.losing == nil {
			s.losing = make(chan struct{})
		}
	})
}

// HoldRequests keeps requests from etcd until Heal. etcd then applies them, even if their callers have timed out,
// cancelled or disconnected. A stream is held at its next message.
func (l *Link) HoldRequests(members ...int) {
	l.intercept("HoldRequests", members, func(s *faultState) { s.holding = true })
}

// WaitCaught waits until n calls have had a request held or a reply lost, counting since each member's last Heal.
// Background traffic, such as a lease's keepalives, counts too.
func (l *Link) WaitCaught(n int) {
	l.cluster.report("WaitCaught", l.cluster.await(fmt.Sprintf("%d held requests or lost replies", n),
		func(context.Context) bool {
			caught := 0
			for _, r := range l.routes {
				state, _ := r.faults.get()
				caught += state.caught
			}
			return caught >= n
		}))
}

// Heal ends every fault. It delivers held requests in the order they came, each when the one before has been answered,
// and returns when all have been. If that takes over 5 s, it sends the rest together and returns.
func (l *Link) Heal(members ...int) {
	var held []*heldRequest
	l.update("Heal", members, func(s *faultState) {
		if s.losing != nil {
			close(s.losing)
		}
		held = append(held, s.held...)
		*s = faultState{}
	})
	slices.SortStableFunc(held, func(a, b *heldRequest) int { return a.since.Compare(b.since) })
	ctx, cancel := context.WithTimeout(l.cluster.ctx, deliveryTime)
	defer cancel()
	for _, request := range held {
		close(request.release)
		select {
		case <-request.answered:
		case <-ctx.Done():
		}
	}
}

func (l *Link) intercept(method string, members []int, change func(*faultState)) {
	if l.routes[0].relay == nil {
		l.cluster.report(method, errors.New("the cluster uses TLS, which hides its requests; use Cut or Delay"))
		return
	}
	l.update(method, members, change)
}

func (l *Link) update(method string, members []int, change func(*faultState)) {
	for _, i := range members {
		if err := l.cluster.checkMember(i); err != nil {
			l.cluster.report(method, err)
			return
		}
	}
	for i, r := range l.routes {
		if len(members) == 0 || slices.Contains(members, i) {
			r.faults.update(change)
		}
	}
}
