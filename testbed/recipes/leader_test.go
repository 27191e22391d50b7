package recipes

import (
	"context"
	"testing"

	"github.com/etcdlock/etcdlock"
)

func TestALeaderStandsAgainAfterALossAndIsFollowed(t *testing.T) {
	t.Parallel()
	follower, routes := host(t), make(chan string, 100)
	following := background(t, func(ctx context.Context) error {
		return follow(ctx, follower, func(address string) { routes <- address })
	})
	equal(t, "the first route", receive(t, routes), "")
	routedTo := func(address string) {
		t.Helper()
		eventually(t, "a route to "+address, func() bool { return receive(t, routes) == address })
	}
	terms := make(chan etcdlock.Token, 100)
	replica := func(address string) (stop func()) {
		locks := host(t)
		ctx, cancel := context.WithCancel(t.Context())
		result := background(t, func(context.Context) error {
			return stand(ctx, locks, address, func(ctx context.Context, token etcdlock.Token) error {
				terms <- token
				<-ctx.Done()
				return ctx.Err()
			})
		})
		return func() { cancel(); isError(t, receive(t, result), context.Canceled) }
	}

	stopA := replica("a:80")
	first := receive(t, terms)
	routedTo("a:80")
	takeAway(t, "leader")
	if second := receive(t, terms); second <= first {
		t.Errorf("token %d came after %d", second, first)
	}
	stopB := replica("b:80")
	stopA()
	routedTo("b:80")
	stopB()
	routedTo("")
	must(t, follower.Close())
	isError(t, receive(t, following), etcdlock.ErrClosed)
}

func TestAFollowerKeepsItsRouteThroughAnOutage(t *testing.T) {
	t.Parallel()
	link, err := shared.Link()
	must(t, err)
	leader, err := host(t).Acquire(t.Context(), "leader", etcdlock.WithHolder("a:80"))
	must(t, err)
	follower, routes := hostOn(t, link.ClientConfig()), make(chan string, 100)
	background(t, func(ctx context.Context) error {
		return follow(ctx, follower, func(address string) { routes <- address })
	})
	equal(t, "the route", receive(t, routes), "a:80")

	link.Cut()
	for range 2 { // By the end of a second call, the follower's own read has failed too.
		_, err := follower.Inspect(t.Context(), "leader")
		isError(t, err, etcdlock.ErrUnavailable)
	}
	link.Heal()
	equal(t, "the next route", receive(t, routes), "a:80")
	must(t, leader.Release(t.Context()))
	equal(t, "the route after the release", receive(t, routes), "")
}

// drainingLeader returns a leader that has been told to shut down, and has begun to drain.
func drainingLeader(t *testing.T) *visit {
	locks := host(t)
	return startVisit(t, func(ctx context.Context, drain workFunc) error {
		ctx, sigterm := context.WithCancel(ctx)
		defer sigterm()
		return leadAndDrain(ctx, locks, func(ctx context.Context, _ etcdlock.Token) {
			sigterm()
			<-ctx.Done()
		}, drain)
	}).enters()
}

// The leader's TTL is longer than the test waits, so only its release can let the standby in.
func TestALeaderKeepsTheLockWhileItDrainsAndThenHandsOver(t *testing.T) {
	t.Parallel()
	leader, locks := drainingLeader(t), host(t)
	standby := startVisit(t, func(ctx context.Context, work workFunc) error { return stand(ctx, locks, "b:80", work) }).waits()
	leader.leaves()
	standby.enters().leaves()
}

func TestADrainingLeaderHearsOfALoss(t *testing.T) {
	t.Parallel()
	leader := drainingLeader(t)
	takeAway(t, "leader")
	err := receive(t, leader.result)
	isError(t, err, etcdlock.ErrLost)
	isError(t, err, context.Canceled) // The loss ended the drain, and not its time limit.
}
