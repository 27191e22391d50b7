// Package link is a faulty network between clients and etcd members, shared by etcdtest and the testbed.
// etcdtest.Link documents what each fault does.
package link

import (
	"context"
	"net"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
)

// deliveryTime bounds Heal's wait for answers to held requests. Without a quorum, none would come.
const deliveryTime = 5 * time.Second

// window is an HTTP/2 flow-control window so large that a delayed link still carries a big message in one round trip.
const window = 16 << 20

// A Route leads to one member: through the proxy, then the relay, to the member's address. It starts shut.
type Route struct {
	target string
	faults *faults
	proxy  *Proxy
	relay  *relay // nil unless the traffic is plain gRPC
}

// NewRoute returns a route from a new loopback port to target. Only if the traffic is gRPC without TLS can the route
// lose replies and hold requests.
func NewRoute(target string, plainGRPC bool) (*Route, error) {
	listener, err := net.Listen("tcp", AnyLoopbackPort)
	if err != nil {
		return nil, err
	}
	r := NewByteRoute(listener, target)
	if plainGRPC {
		if r.relay, err = newRelay(target, r.faults); err != nil {
			r.Close()
			return nil, err
		}
		r.target = r.relay.addr
	}
	return r, nil
}

// NewByteRoute returns a route from listener to target that can be cut and delayed, whatever it carries.
func NewByteRoute(listener net.Listener, target string) *Route {
	f := newFaults()
	return &Route{target: target, faults: f, proxy: newProxy(listener, f)}
}

// Addr returns the address for clients.
func (r *Route) Addr() string { return r.proxy.Addr() }

// Relayed reports whether the route can lose replies and hold requests.
func (r *Route) Relayed() bool { return r.relay != nil }

// Open lets connections through.
func (r *Route) Open() { r.proxy.Retarget(r.target) }

// Shut breaks the connections and hangs up on new ones. Without it, the relay would hide a member's death.
func (r *Route) Shut() { r.proxy.Retarget("") }

// Close ends the route and waits for its goroutines.
func (r *Route) Close() {
	r.proxy.Close()
	if r.relay != nil {
		r.relay.close()
	}
}

// Routes are routes that suffer a fault together.
type Routes []*Route

// Select returns the routes with the given numbers, or all if none is given.
func (rs Routes) Select(numbers ...int) Routes {
	if len(numbers) == 0 {
		return rs
	}
	selected := make(Routes, len(numbers))
	for i, n := range numbers {
		selected[i] = rs[n]
	}
	return selected
}

// Cut silently stops all traffic.
func (rs Routes) Cut() { rs.update(func(s *faultState) { s.cut = true }) }

// Delay makes everything that the members send arrive d late.
func (rs Routes) Delay(d time.Duration) { rs.update(func(s *faultState) { s.delay = d }) }

// LoseReplies lets requests through, and discards what comes back.
func (rs Routes) LoseReplies() {
	rs.update(func(s *faultState) {
		if s.losing == nil {
			s.losing = make(chan struct{})
		}
	})
}

// HoldRequests keeps requests from the members until Heal.
func (rs Routes) HoldRequests() { rs.update(func(s *faultState) { s.holding = true }) }

// Caught counts the calls that have had a request held or a reply lost since their route's last Heal.
func (rs Routes) Caught() int {
	caught := 0
	for _, r := range rs {
		state, _ := r.faults.get()
		caught += state.caught
	}
	return caught
}

// Heal ends every fault, and delivers held requests in the order they came.
func (rs Routes) Heal(ctx context.Context) {
	var held []*heldRequest
	rs.update(func(s *faultState) {
		if s.losing != nil {
			close(s.losing)
		}
		held = append(held, s.held...)
		*s = faultState{}
	})
	slices.SortStableFunc(held, func(a, b *heldRequest) int { return a.since.Compare(b.since) })
	ctx, cancel := context.WithTimeout(ctx, deliveryTime)
	defer cancel()
	for _, request := range held {
		close(request.release)
		select {
		case <-request.answered:
		case <-ctx.Done():
		}
	}
}

func (rs Routes) update(change func(*faultState)) {
	for _, r := range rs {
		r.faults.update(change)
	}
}

// DialOptions make a connection come back promptly after a restart. By default gRPC backs off for up to two minutes.
func DialOptions() []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 20 * time.Millisecond, Multiplier: 2, MaxDelay: 200 * time.Millisecond},
			MinConnectTimeout: time.Minute,
		}),
		grpc.WithInitialWindowSize(window),
		grpc.WithInitialConnWindowSize(window),
	}
}
