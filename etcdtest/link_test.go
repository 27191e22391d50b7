package etcdtest_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"

	"github.com/etcdlock/etcdlock/etcdtest"
)

func newLink(t *testing.T, opts ...etcdtest.Option) (*etcdtest.Cluster, *etcdtest.Link) {
	t.Helper()
	t.Parallel()
	cluster := etcdtest.New(t, opts...)
	return cluster, cluster.Link()
}

func wantHang(t *testing.T, etcd *clientv3.Client) {
	t.Helper()
	// A deadline would travel with the call, and after a pause the far end's timer can be the first to act on it.
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	time.AfterFunc(moment, cancel)
	if _, err := etcd.Put(ctx, "hang", "v"); !errors.Is(err, context.Canceled) {
		t.Fatalf("Put returned %v; want it to hang until it is cancelled", err)
	}
}

func watch(t *testing.T, etcd *clientv3.Client, key string) clientv3.WatchChan {
	t.Helper()
	events := etcd.Watch(patient(t), key, clientv3.WithCreatedNotify())
	if resp := <-events; !resp.Created {
		t.Fatalf("the watch did not start: %v", resp.Err())
	}
	return events
}

func TestHealthyLinkPassesValuesErrorsAndMetadata(t *testing.T) {
	cluster, link := newLink(t, etcdtest.WithConfig(cheapPasswords))
	put(t, link.Client(), "k", "v")
	wantValue(t, link.Client(), "k", "v")
	if _, err := link.Client().Revoke(patient(t), 42); !errors.Is(err, rpctypes.ErrLeaseNotFound) {
		t.Errorf("Revoke returned %v; want etcd's own error", err)
	}
	enableAuth(t, cluster.Client())
	wantValue(t, link.NewClient(asRoot), "k", "v")
}

func TestCutIsSilentAndTouchesOnlyItsLink(t *testing.T) {
	cluster, link := newLink(t)
	events := watch(t, link.Client(), "k")
	link.Cut()
	put(t, cluster.Link().Client(), "k", "v")
	wantHang(t, link.Client())
	newcomer := link.NewClient(nil)
	wantHang(t, newcomer)
	wantValue(t, cluster.Client(), "hang", "")
	if len(events) > 0 {
		t.Error("an event crossed the cut")
	}

	link.Heal()
	put(t, link.Client(), "after", "v")
	wantValue(t, newcomer, "after", "v")
	if resp := <-events; len(resp.Events) != 1 {
		t.Errorf("after Heal the watch gave %d events and error %v; want one event", len(resp.Events), resp.Err())
	}
}

func TestCutHidesAMembersDeath(t *testing.T) {
	cluster, link := newLink(t)
	conn := link.Client().ActiveConnection()
	link.Cut()
	cluster.StopMember(0)
	if conn.WaitForStateChange(within(t, moment), connectivity.Ready) {
		t.Fatal("the client noticed through the cut")
	}
	link.Heal()
	if !conn.WaitForStateChange(patient(t), connectivity.Ready) {
		t.Fatal("the client did not notice after Heal")
	}
	cluster.RestartMember(0)
	put(t, link.Client(), "k", "v")
}

func TestFaultOnOneMemberCatchesAThirdOfTheCalls(t *testing.T) {
	_, link := newLink(t, etcdtest.WithMembers(3))
	link.HoldRequests(1)
	answers := make(chan uint64, 6)
	for range cap(answers) {
		go func() {
			resp, err := link.Client().Get(patient(t), "k")
			if err != nil {
				t.Error(err)
				answers <- 0
				return
			}
			answers <- resp.Header.MemberId
		}()
	}
	link.WaitCaught(2)
	early := map[uint64]int{}
	for range 4 {
		early[<-answers]++
	}
	link.Heal(1)
	if a, b := <-answers, <-answers; len(early) != 2 || a != b || early[a] != 0 {
		t.Errorf("members %v answered at once, and %d and %d after Heal; want two, then the third", early, a, b)
	}
}

func TestDelaysOverlap(t *testing.T) {
	const delay, calls = 500 * time.Millisecond, 100
	_, link := newLink(t)
	link.Delay(delay)
	// One delay after another would take 50 s, and miss the deadline.
	ctx, start := patient(t), time.Now()
	outcomes := make([]<-chan error, calls)
	for i := range outcomes {
		outcomes[i] = putAsync(ctx, link.Client(), fmt.Sprint(i), "v")
		time.Sleep(time.Millisecond) // so that the replies do not share a packet
	}
	for _, outcome := range outcomes {
		check(t, <-outcome)
		if took := time.Since(start); took < delay {
			t.Fatalf("a call took %v; want at least %v", took, delay)
		}
	}
	big := strings.Repeat("x", 1<<20)
	put(t, link.Client(), "big", big)
	wantValue(t, link.Client(), "big", big)
}

func TestDelaySparesRequestsAndEndsAtHeal(t *testing.T) {
	cluster, link := newLink(t)
	applied := watch(t, cluster.Client(), "k")
	link.Delay(time.Hour)
	outcome := putAsync(patient(t), link.Client(), "k", "v")
	if resp := <-applied; len(resp.Events) != 1 || len(outcome) != 0 {
		t.Fatalf("%d events and %d replies; want it applied but unanswered", len(resp.Events), len(outcome))
	}
	link.Heal()
	check(t, <-outcome)
}

func TestLostReplyNeverArrivesThoughTheRequestIsApplied(t *testing.T) {
	cluster, link := newLink(t)
	link.LoseReplies()
	old := putAsync(patient(t), link.Client(), "old connection", "v")
	fresh := putAsync(patient(t), link.NewClient(nil), "new connection", "v")
	link.WaitCaught(2)
	wantValue(t, cluster.Client(), "old connection", "v")
	wantValue(t, cluster.Client(), "new connection", "v")
	wantHang(t, link.Client())
	if len(old)+len(fresh) > 0 {
		t.Fatal("a call ended before Heal")
	}

	link.Heal()
	for _, err := range []error{<-old, <-fresh} {
		if status.Code(err) != codes.Unavailable {
			t.Errorf("Put returned %v; want Unavailable", err)
		}
	}
	put(t, link.Client(), "after", "v")
}

func TestWatchResumesAfterLostReplies(t *testing.T) {
	cluster, link := newLink(t)
	events := watch(t, link.Client(), "k")
	link.LoseReplies()
	put(t, cluster.Client(), "k", "v")
	link.WaitCaught(1)
	if len(events) > 0 {
		t.Error("the event was not lost")
	}
	link.Heal()
	for resp := range events {
		if len(resp.Events) == 1 {
			return
		}
	}
	t.Error("the watch ended without its event")
}

func TestHeldRequestsAreAppliedInOrderAfterTheirCallersHaveGone(t *testing.T) {
	cluster, link := newLink(t)
	link.HoldRequests()
	ctx, cancel := context.WithCancel(patient(t))
	cancelled := putAsync(ctx, link.Client(), "k", "cancelled")
	link.WaitCaught(1)
	cancel()
	timedOut := putAsync(within(t, 2*time.Second), link.Client(), "k", "timed out")
	link.WaitCaught(2)
	leaver := link.NewClient(nil)
	disconnected := putAsync(patient(t), leaver, "k", "disconnected")
	link.WaitCaught(3)
	check(t, leaver.Close())
	if <-cancelled == nil || <-timedOut == nil || <-disconnected == nil {
		t.Fatal("a held call succeeded")
	}
	wantValue(t, cluster.Client(), "k", "")

	link.Heal()
	for i, want := range []string{"cancelled", "timed out", "disconnected"} {
		resp, err := cluster.Client().Get(patient(t), "k", clientv3.WithRev(int64(i+2)))
		check(t, err)
		if got := string(resp.Kvs[0].Value); got != want {
			t.Errorf("write %d is %q; want %q", i, got, want)
		}
	}
}

func TestHeldCallsThatStillWaitAreAnswered(t *testing.T) {
	cluster, link := newLink(t)
	lease := putLeased(t, cluster.Client(), "leased")
	link.HoldRequests()
	outcome := putAsync(patient(t), link.Client(), "k", "v")
	renewals, err := link.Client().KeepAlive(patient(t), lease)
	check(t, err)
	link.WaitCaught(2)
	link.Heal()
	check(t, <-outcome)
	if <-renewals == nil {
		t.Error("the keepalive stream ended")
	}
}

func TestCloseEndsCallsCaughtInFaults(t *testing.T) {
	cluster, holding := newLink(t)
	losing, cut := cluster.Link(), cluster.Link()
	holding.HoldRequests()
	losing.LoseReplies()
	cut.Cut()
	var outcomes []<-chan error
	for _, link := range []*etcdtest.Link{holding, losing, cut} {
		outcomes = append(outcomes, putAsync(t.Context(), link.Client(), "k", "v"))
	}
	holding.WaitCaught(1)
	losing.WaitCaught(1)
	check(t, cluster.Close())
	for i, outcome := range outcomes {
		if <-outcome == nil {
			t.Errorf("call %d succeeded", i)
		}
	}
	holding.Heal()
}
