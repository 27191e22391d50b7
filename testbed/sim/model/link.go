package model

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
)

// Fixed windows spare gRPC its pings to measure the bandwidth, and small buffers make connections cheap.
const (
	windowSize = 1 << 20
	bufferSize = 4 << 10
)

var errRefused = errors.New("connection refused")

// A Link is one client's network. Its faults act on whole messages, on the members' side of gRPC.
type Link struct {
	c       *Cluster
	trouble [Members]Trouble
	risk    Risk
	direct  bool // it is never diverted
}

// NewLink returns a healthy Link.
func (c *Cluster) NewLink() *Link { return &Link{c: c} }

// NewDirectLink returns a Link that reaches the members even while their endpoints lead to a stray cluster.
func (c *Cluster) NewDirectLink() *Link { return &Link{c: c, direct: true} }

// ClientConfig returns the settings of a silent etcd client that reaches all members through the Link. The endpoints
// are mere names: nothing is resolved, and no socket is opened.
func (l *Link) ClientConfig() clientv3.Config {
	var endpoints []string
	for i := range Members {
		endpoints = append(endpoints, fmt.Sprint("member-", i))
	}
	dial := func(ctx context.Context, endpoint string) (net.Conn, error) {
		return route{l, l.c.members[slices.Index(endpoints, endpoint)], new(bool)}.dial(ctx)
	}
	return clientv3.Config{Endpoints: slices.Clone(endpoints), Logger: silent, DialOptions: []grpc.DialOption{
		grpc.WithContextDialer(dial),
		grpc.WithStaticConnWindowSize(windowSize), grpc.WithStaticStreamWindowSize(windowSize),
		grpc.WithReadBufferSize(bufferSize), grpc.WithWriteBufferSize(bufferSize),
	}}
}

// A route is one connection's way over a link to a member. It is that connection's remote address, which is how handlers
// learn it.
type route struct {
	link   *Link
	member *member
	silent *bool // the connection passes no message, ever again
}

func routeOf(ctx context.Context) route {
	p, _ := peer.FromContext(ctx)
	return p.Addr.(route)
}

func (r route) Network() string { return "model" }
func (r route) String() string  { return fmt.Sprint("client of member-", r.member.index) }

func (r route) dial(ctx context.Context) (net.Conn, error) {
	c := r.link.c
	if !c.await(ctx, func() bool { return r.passesRequests() && r.passesReplies() }) {
		return nil, ctx.Err()
	}
	near, far := net.Pipe()
	accepted := &conn{far, r}
	c.mu.Lock()
	refused, stray := r.trouble().Refused || r.member.state == Down, c.diverted[r.member.index]
	if !refused {
		c.conns[accepted] = struct{}{}
		c.counts[Connection]++
	}
	c.mu.Unlock()
	if refused {
		return nil, errRefused
	}
	if stray != nil && !r.link.direct { // This Cluster can still close the connection, but its other faults pass it by.
		c, accepted = stray.c, &conn{far, route{stray, stray.c.members[0], new(bool)}}
	}
	select {
	case c.listener.conns <- accepted:
		return near, nil
	case <-c.life.Done():
		return nil, errRefused
	}
}

// admit refuses a call that requires a leader, if the member has none.
func (r route) admit(ctx context.Context) error {
	if requiresLeader(ctx) && locked(r.link.c, func() bool { return r.member.leader == nil }) {
		return rpctypes.ErrGRPCNoLeader
	}
	return nil
}

func requiresLeader(ctx context.Context) bool {
	return slices.Contains(metadata.ValueFromIncomingContext(ctx, rpctypes.MetadataRequireLeaderKey),
		rpctypes.MetadataHasLeader)
}

// The methods from here to disconnect are called under the mutex.

func (r route) trouble() *Trouble      { return &r.link.trouble[r.member.index] }
func (r route) latency() time.Duration { return r.link.c.hop() + r.trouble().Delay }
func (r route) passes() bool           { return !*r.silent && r.member.state != Frozen }
func (r route) passesRequests() bool   { return r.passes() && !r.trouble().HoldRequests }
func (r route) passesReplies() bool    { return r.passes() && !r.trouble().HoldReplies }
func (r route) passesWatches() bool    { return r.passesReplies() && !r.trouble().HoldWatches }

// fate draws what befalls a request. Lateness spans three orders of magnitude, evenly.
func (r route) fate() (mishap Mishap, late time.Duration) {
	t, rng := r.link.risk, r.link.c.rng
	if t.Chance == 0 || rng.Float64() >= t.Chance {
		return 0, 0
	}
	return t.Mishap, time.Duration(float64(t.Lateness) / math.Pow(1000, rng.Float64()))
}

func (c *Cluster) disconnect(hit func(route) bool) {
	for conn := range c.conns {
		if hit(conn.route) {
			delete(c.conns, conn)
			_ = conn.Close() // a pipe's never fails
		}
	}
}

type conn struct {
	net.Conn
	route route
}

func (c *conn) RemoteAddr() net.Addr { return c.route }

// A listener accepts until the Cluster is closed.
type listener struct {
	conns  chan net.Conn
	closed <-chan struct{}
}

func (l listener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.conns:
		return conn, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l listener) Close() error   { return nil }
func (l listener) Addr() net.Addr { return &net.UnixAddr{Net: "model", Name: "cluster"} }
