package cluster

import (
	"context"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/link"
)

// A Link is a network path of its own to each member, for clients in any process. Its faults are those of
// etcdtest.Link: each applies to the given members, or to all if none is given, and they add up until Heal.
type Link struct {
	cluster *Cluster
	routes  link.Routes
}

// Link returns a new, healthy link, which is closed with the cluster.
func (c *Cluster) Link() (*Link, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return nil, errClosed
	}
	l := &Link{cluster: c}
	for _, m := range c.members {
		route, err := link.NewRoute(m.clientAddress, c.cfg.TLS == nil)
		if err != nil {
			return nil, err
		}
		if m.process != nil {
			route.Open()
		}
		l.routes, m.routes = append(l.routes, route), append(m.routes, route)
		c.closers = append(c.closers, func() error { route.Close(); return nil })
	}
	return l, nil
}

// Endpoints returns the link's URL for each member. They serve gRPC only.
func (l *Link) Endpoints() []string {
	urls := make([]string, len(l.routes))
	for i, route := range l.routes {
		urls[i] = l.cluster.clientURL(route.Addr())
	}
	return urls
}

// ClientConfig is Cluster.ClientConfig through this link.
func (l *Link) ClientConfig() clientv3.Config {
	cfg := l.cluster.ClientConfig()
	cfg.Endpoints = l.Endpoints()
	return cfg
}

// Cut silently stops all traffic. As with TCP, what was sent meanwhile arrives at Heal.
func (l *Link) Cut(members ...int) { l.routes.Select(members...).Cut() }

// Delay makes everything that etcd sends arrive d late.
func (l *Link) Delay(d time.Duration, members ...int) { l.routes.Select(members...).Delay(d) }

// LoseReplies lets etcd apply requests, and discards what it sends back. It panics on a cluster with TLS.
func (l *Link) LoseReplies(members ...int) { l.relays(members).LoseReplies() }

// HoldRequests keeps requests from etcd until Heal, when they are applied even if their callers have given up. It
// panics on a cluster with TLS.
func (l *Link) HoldRequests(members ...int) { l.relays(members).HoldRequests() }

// Caught counts the calls that have had a request held or a reply lost since the last Heal.
func (l *Link) Caught() int { return l.routes.Caught() }

// Heal ends every fault, and waits up to 5 s for the answers to held requests.
func (l *Link) Heal(members ...int) { l.routes.Select(members...).Heal(context.Background()) }

func (l *Link) relays(members []int) link.Routes {
	if !l.routes[0].Relayed() {
		panic("cluster: TLS hides the requests on this link; use Cut or Delay")
	}
	return l.routes.Select(members...)
}
