package scenarios

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/testbed/cluster"
)

const (
	holders = 20
	// attemptTimeout is longer than etcd's own 7 s limit on a write, so that etcd's errors show.
	attemptTimeout = 10 * time.Second
)

func heldName(i int) string { return fmt.Sprintf("held/%d", i) }

// holdAll gives each user a lock. The acquires are spread over one period of renewal, so that a fault finds the holders
// in every phase of it.
func holdAll(b *bed, users []acquirer) []hold {
	holds := make([]hold, len(users))
	b.must(together(len(users), func(i int) (err error) {
		time.Sleep(defaultTTL / 3 * time.Duration(i) / time.Duration(len(users)))
		holds[i], err = users[i](b.ctx, heldName(i))
		return err
	}))
	return holds
}

// countLost counts the holders that were told of a loss, or whose key is gone.
func countLost(b *bed, witness *clientv3.Client, holds []hold) (lost int) {
	read := clientv3.OpGet(recordKey("any")) // a transaction of compares alone is not linearizable
	for _, h := range holds {
		resp, err := witness.Txn(b.ctx).If(h.owned).Then(read).Commit()
		b.must(err)
		if h.told() || !resp.Succeeded {
			lost++
			if lost == 1 && h.why != nil {
				b.Logf("the first lost lock: its holder has %v, and its record stands: %t", h.why(), resp.Succeeded)
			}
		}
	}
	return lost
}

func TestMustHoldCutOffHolderIsToldBeforeTheRivalsGrant(t *testing.T) {
	forEachContender(t, cluster.Config{}, func(b *bed, c contender) { cutOffDirectly(b, c, "Holder cut off", 0) })
}

func TestMustHoldCutOffHolderIsToldFirstWithLateReplies(t *testing.T) {
	forEachContender(t, cluster.Config{}, func(b *bed, c contender) {
		cutOffDirectly(b, c, "Holder cut off, replies 2 s late", 2*time.Second)
	})
}

func cutOffDirectly(b *bed, c contender, fault string, delay time.Duration) {
	link, err := b.cluster.Link()
	b.must(err)
	cutOff(b, c, fault, link.ClientConfig(), link, delay)
}

// cutOff delays and then cuts a link, which the clients that cfg describes need to reach etcd.
func cutOff(b *bed, c contender, fault string, cfg clientv3.Config, link *cluster.Link, delay time.Duration) {
	users := c.users(b, cfg, patience)
	rivals := c.users(b, b.config(), patience)
	link.Delay(delay)
	holds := holdAll(b, users)
	time.Sleep(defaultTTL/3 + delay) // everyone has renewed over this link
	if lost := countLost(b, b.cluster.Client(), holds); lost > 0 {
		b.Fatalf("%d locks were lost before the cut", lost)
	}

	link.Cut()
	defer link.Heal()
	told, granted := make([]time.Time, holders), make([]time.Time, holders)
	b.must(together(2*holders, func(n int) error {
		i := n / 2
		if n%2 == 0 {
			_, err := rivals[i](b.ctx, heldName(i))
			granted[i] = time.Now()
			return err
		}
		select {
		case <-holds[i].lost:
			told[i] = time.Now()
			return nil
		case <-b.ctx.Done():
			return fmt.Errorf("holder %d was never told", i)
		}
	}))

	late, leads := 0, make([]time.Duration, holders)
	for i := range leads {
		if leads[i] = granted[i].Sub(told[i]); leads[i] <= 0 {
			late++
		}
	}
	b.report(fault+": told after the rival's grant", "%d", late)
	b.report(fault+": shortest warning", "%s", seconds(slices.Min(leads)))
	if c.asserted && late > 0 {
		b.Errorf("%d holders were told after the rival's grant", late)
	}
}

// A memberFault befalls one member for good, while some users hold locks and as many others keep taking free ones.
type memberFault struct {
	name    string
	leader  bool
	inject  func(*cluster.Cluster, int) error
	slowest time.Duration // the promise for an acquire
}

func TestMustHoldFrozenFollowerCostsNoLock(t *testing.T) {
	fault := memberFault{"One follower frozen", false, (*cluster.Cluster).Freeze, 5 * time.Second}
	forEachContender(t, cluster.Config{}, fault.run)
}

func TestMustHoldFrozenLeaderCostsNoLockAndUnderFiveSeconds(t *testing.T) {
	fault := memberFault{"Leader frozen for good", true, (*cluster.Cluster).Freeze, 5 * time.Second}
	forEachContender(t, cluster.Config{}, fault.run)
}

func TestMustHoldKilledLeaderCostsNoLockAndUnderThreeSeconds(t *testing.T) {
	fault := memberFault{"Leader killed", true, (*cluster.Cluster).Kill, 3 * time.Second}
	forEachContender(t, cluster.Config{}, fault.run)
}

func TestMustHoldPartitionedLeaderCostsNoLockAndUnderFiveSeconds(t *testing.T) {
	partition := func(c *cluster.Cluster, i int) error { return c.Partition(i) }
	fault := memberFault{"Leader cut off from its peers", true, partition, 5 * time.Second}
	forEachContender(t, cluster.Config{Partitionable: true}, fault.run)
}

// oneElection is the longest that etcd takes to elect a leader at the first try: twice its timeout, and the vote.
const oneElection = 2200 * time.Millisecond

func (f memberFault) run(b *bed, c contender) {
	acquirers := c.users(b, b.config(), attemptTimeout)
	holds := holdAll(b, c.users(b, b.config(), attemptTimeout))
	time.Sleep(defaultTTL / 3) // everyone has renewed
	victim := b.leader()
	if !f.leader {
		victim = (victim + 1) % 3
	}
	witness := b.connectTo((victim + 1) % 3)

	var load acquireLoad
	stalled := meterStalls()
	defer stalled()
	stop := load.start(b.ctx, acquirers)
	defer stop()
	b.eventually("the acquirers are warm", func() bool { return load.acquires.Load() >= 2*holders })
	if lost := countLost(b, witness, holds); lost > 0 {
		b.Fatalf("%d locks were lost before the fault", lost)
	}
	survivors := []int{(victim + 1) % 3, (victim + 2) % 3}
	logins := b.logins(survivors...)
	b.must(f.inject(b.cluster, victim))
	began := time.Now()
	b.leader()
	election := time.Since(began)
	time.Sleep(5*time.Second - election)
	stop()
	// No client can hurry a machine that stands still, or an election that needs more than one try.
	excused := stalled()
	if f.leader {
		excused = max(excused, election-oneElection)
	}
	// A new leader starts every lease afresh, so an unrenewed one shows only a whole TTL after the election.
	time.Sleep(time.Until(began.Add(election + pastTheLease + time.Second)))

	lost := countLost(b, witness, holds)
	b.report(f.name+": locks lost", "%d", lost)
	b.report(f.name+": slowest acquire", "%s", seconds(load.slowest))
	if b.login {
		b.report(f.name+": logins", "%d", b.logins(survivors...)-logins)
	}
	if !c.asserted {
		b.report(f.name+": attempts that failed or timed out", "%d", load.failures)
		return
	}
	if f.leader {
		b.report(f.name+": etcd's election", "%s", seconds(election))
	}
	if lost > 0 {
		b.Errorf("%d locks were lost", lost)
	}
	if load.slowest-excused >= f.slowest {
		b.Errorf("the slowest acquire took %v, of which %v is excused; want under %v", load.slowest, excused, f.slowest)
	}
	b.must(load.err)
}

// acquireLoad has users take and release free locks, each about four times a second.
type acquireLoad struct {
	acquires atomic.Int64

	mu       sync.Mutex
	slowest  time.Duration
	failures int
	err      error // the latest from an acquire or a release
}

// start returns a function that lets the calls under way finish, and waits for them.
func (l *acquireLoad) start(ctx context.Context, users []acquirer) (stop func()) {
	const pause = 250 * time.Millisecond
	var (
		stopped atomic.Bool
		running sync.WaitGroup
	)
	for i, user := range users {
		running.Go(func() {
			time.Sleep(pause * time.Duration(i) / holders)
			for n := 0; !stopped.Load(); n++ {
				l.cycle(ctx, user, fmt.Sprintf("free/%d/%d", i, n))
				time.Sleep(pause)
			}
		})
	}
	return func() {
		stopped.Store(true)
		running.Wait()
	}
}

func (l *acquireLoad) cycle(ctx context.Context, user acquirer, name string) {
	began := time.Now()
	h, err := user(ctx, name)
	took := time.Since(began)
	if err == nil {
		ctx, cancel := context.WithTimeout(ctx, attemptTimeout)
		defer cancel()
		err = h.release(ctx)
	}
	l.acquires.Add(1)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.slowest, l.failures = max(l.slowest, took), l.failures+h.failures
	if err != nil {
		l.err = err
	}
}
