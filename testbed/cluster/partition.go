package cluster

import (
	"context"
	"errors"
	"net"
	"path/filepath"
	"slices"
	"time"

	"github.com/etcdlock/etcdlock/internal/link"
)

var errNoRelay = errors.New("the cluster was started without Config.Partitionable")

// A peerRoute carries the connections that one member opens to another.
type peerRoute struct {
	from, to int
	*link.Route
}

// relayPeers gives each ordered pair of members a route of its own. All members know a peer by the same URL, so a TCP
// proxy in front of that peer could not tell who calls, and would leave the peer's own connections uncut. The URL
// therefore names a Unix socket by a relative path, which each member finds in its own working folder.
func (c *Cluster) relayPeers() error {
	for to, callee := range c.members {
		socket := callee.name + ":0" // etcd insists on host:port
		callee.peerURL = "unix://" + socket
		for from, caller := range c.members {
			listener, err := net.Listen("unix", filepath.Join(caller.dir, socket))
			if err != nil {
				return err
			}
			route := link.NewByteRoute(listener, callee.peerAddress)
			route.Open()
			c.peers = append(c.peers, peerRoute{from, to, route})
			c.onClose(func() error { route.Close(); return nil })
		}
	}
	return nil
}

// Partition silently stops all traffic, in both directions, between each given member and every other member. Clients
// still reach them all. It replaces any earlier partition, and needs Config.Partitionable.
func (c *Cluster) Partition(members ...int) error {
	if !c.cfg.Partitionable {
		return errNoRelay
	}
	c.isolate(members)
	return nil
}

// DelayPeers makes all that a member sends in answer to another arrive d late, until the next Partition or Heal. A
// forwarded keepalive then takes d longer. Raft's messages all travel as answers, so its round trips take twice that. It
// needs Config.Partitionable.
func (c *Cluster) DelayPeers(d time.Duration) error {
	if !c.cfg.Partitionable {
		return errNoRelay
	}
	for _, peer := range c.peers {
		link.Routes{peer.Route}.Delay(d)
	}
	return nil
}

// Heal ends the partition. As with TCP, what was sent meanwhile then arrives.
func (c *Cluster) Heal() { c.isolate(nil) }

func (c *Cluster) isolate(members []int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for i, m := range c.members {
		m.isolated = slices.Contains(members, i)
	}
	for _, peer := range c.peers {
		if c.members[peer.from].isolated || c.members[peer.to].isolated {
			link.Routes{peer.Route}.Cut()
		} else {
			link.Routes{peer.Route}.Heal(context.Background())
		}
	}
}
