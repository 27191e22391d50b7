package etcdtest

import (
	"context"
	"errors"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/link"
)

// Link is a separate network path from some clients to each member. Its faults touch only the clients that use it: the
// members still reach each other, and everyone else still reaches them.
//
// Each fault applies to the given members, or to all if none is given. Faults combine, and last until [Link.Heal].
// LoseReplies and HoldRequests have to read the traffic, so they fail on a cluster with TLS.
type Link struct {
	cluster *Cluster
	routes  link.Routes
	client  *clientv3.Client // nil with TLS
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
		r, err := link.NewRoute(m.clientFront.Addr(), !m.secure.Load())
		c.must("Link", err)
		l.routes = append(l.routes, r)
		if m.etcd != nil {
			r.Open()
		}
	}
	l.client, err = c.defaultClient(l.Endpoints())
	c.must("Link", err)
	return l
}

func (l *Link) close() {
	for _, r := range l.routes {
		r.Close()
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
		urls[i] = l.cluster.members[i].clientURL(r.Addr())
	}
	return urls
}

// Cut silently stops all traffic, like a partition or a frozen member: nothing is reset, and calls hang. As with TCP,
// what was sent meanwhile arrives at Heal, so a call that timed out may or may not be applied then.
func (l *Link) Cut(members ...int) {
	l.routesTo("Cut", members).Cut()
}

// Delay makes everything that etcd sends arrive d late. Requests still arrive at once, so a round trip takes d longer.
// Delays overlap: a thousand calls made together are all answered after d. A new delay replaces the old one.
func (l *Link) Delay(d time.Duration, members ...int) {
	if d < 0 {
		l.cluster.report("Delay", fmt.Errorf("delay is %v; want zero or more", d))
		return
	}
	l.routesTo("Delay", members).Delay(d)
}

// LoseReplies lets etcd apply requests, and discards what it sends back, watch events included. A call or stream that
// lost a reply hangs until its context ends or until Heal, when it fails with gRPC's Unavailable, as on a broken
// connection. clientv3 then resumes watches and resends the requests that it considers safe to repeat, such as reads.
func (l *Link) LoseReplies(members ...int) {
	l.relaysTo("LoseReplies", members).LoseReplies()
}

// HoldRequests keeps requests from etcd until Heal. etcd then applies them, even if their callers have timed out,
// cancelled or disconnected. A stream is held at its next message.
func (l *Link) HoldRequests(members ...int) {
	l.relaysTo("HoldRequests", members).HoldRequests()
}

// WaitCaught waits until n calls have had a request held or a reply lost, counting since each member's last Heal.
// Background traffic, such as a lease's keepalives, counts too.
func (l *Link) WaitCaught(n int) {
	l.cluster.report("WaitCaught", l.cluster.await(fmt.Sprintf("%d held requests or lost replies", n),
		func(context.Context) bool { return l.routes.Caught() >= n }))
}

// Heal ends every fault. It delivers held requests in the order they came, each after the previous request has been
// answered, and returns when all have been answered. If that takes over 5 s, it sends the rest together and returns.
func (l *Link) Heal(members ...int) {
	l.routesTo("Heal", members).Heal(l.cluster.ctx)
}

func (l *Link) relaysTo(method string, members []int) link.Routes {
	if !l.routes[0].Relayed() {
		l.cluster.report(method, errors.New("the cluster uses TLS, which hides its requests; use Cut or Delay"))
		return nil
	}
	return l.routesTo(method, members)
}

func (l *Link) routesTo(method string, members []int) link.Routes {
	for _, i := range members {
		if err := l.cluster.checkMember(i); err != nil {
			l.cluster.report(method, err)
			return nil
		}
	}
	return l.routes.Select(members...)
}
