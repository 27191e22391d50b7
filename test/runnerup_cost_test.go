package test

// Waiting costs etcd little. The tests with many callers are not parallel, since they would starve the others.

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/embed"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/etcdtest"
)

// window is how long a cost is measured for. It is over twice the time between a Client's checks of its watches.
const window = 2500 * time.Millisecond

// perSecond returns how fast a count grows, over one window.
func perSecond(count func() int) float64 {
	began, before := time.Now(), count()
	<-time.After(window)
	return float64(count()-before) / time.Since(began).Seconds()
}

func (r *rig) raftIndex() int {
	r.t.Helper()
	status, err := r.cluster.Client().Status(within(r.t, soon), r.cluster.Endpoints()[0])
	noError(r.t, err)
	return int(status.RaftIndex)
}

// writeBeside keeps etcd's revision moving until the test ends, so that a Client must ask whether its watches have kept up.
func (r *rig) writeBeside() {
	ctx := r.t.Context()
	done := later(func() error {
		for tick := time.Tick(100 * time.Millisecond); ctx.Err() == nil; <-tick {
			if _, err := r.cluster.Client().Put(ctx, r.cfg.Prefix+"-another user's", ""); err != nil && ctx.Err() == nil {
				return err
			}
		}
		return nil
	})
	r.t.Cleanup(func() { noError(r.t, done()) })
}

// It has an etcd of its own, since other writes would change the guess that the second waiter makes of its turn.
func TestRunnerUpAloneWatchesAndOthersReadWithBackoff(t *testing.T) {
	t.Parallel()
	first := newRigOn(t, etcdtest.New(t), etcdlock.Config{TTL: longTTL}, nil).contender()
	second := first.contender()
	first.put(first.key("x"), "rival")
	first.acquireLater(t.Context(), "x")
	first.awaitHint("x")
	began := time.Now()
	second.acquireLater(t.Context(), "x")
	eventually(t, "14 reads of the record and the hint", func() bool { return second.keysRead() >= 2*14 })
	if took := time.Since(began); took < time.Second {
		t.Fatalf("the second waiter read 14 times in %v", took)
	}
	equal(t, "its watches", second.sent("Watch"), 0)
	equal(t, "its requests for the hint", len(second.claims()), 0)
	atMost(t, "the keys that the runner-up reads a second", perSecond(first.keysRead), 4)
}

// The runner-up began a few revisions earlier, and other users keep the revision moving, so the waiter's turn always seems near.
func TestWaiterBehindALongHoldBacksOffOnABusyEtcd(t *testing.T) {
	t.Parallel()
	r := newRigOn(t, etcdtest.New(t), etcdlock.Config{TTL: longTTL}, nil).contender()
	r.put(r.hintKey("x"), fmt.Sprintf("%016x", r.put(r.key("x"), "rival")-2))
	r.acquireLater(t.Context(), "x")
	r.awaitEvents(etcdlock.EventRefused, 1)
	writeFor := func(d time.Duration) {
		for began, tick := time.Now(), time.Tick(10*time.Millisecond); time.Since(began) < d; <-tick {
			r.put("another user's", "")
		}
	}
	writeFor(time.Second)
	began, read := time.Now(), r.keysRead()
	writeFor(window)
	atMost(t, "the keys read a second", float64(r.keysRead()-read)/time.Since(began).Seconds(), 15)
}

func TestStandbyCostsAQuietEtcdNoRaftEntryAfterALostQuorum(t *testing.T) {
	t.Parallel()
	cluster := etcdtest.New(t, etcdtest.WithMembers(2), etcdtest.WithConfig(func(cfg *embed.Config) { cfg.TickMs, cfg.ElectionMs = 30, 300 }))
	r := newRigOn(t, cluster, etcdlock.Config{TTL: longTTL}, nil)
	r.put(r.key("x"), "rival")
	result := r.acquireLater(within(t, 4*soon), "x")
	r.awaitWatch()
	r.awaitRunnerUp("x")
	read := r.keysRead()
	eventually(t, "a read, which follows the answer about the hint", func() bool { return r.keysRead() > read })
	streams := r.sent("Watch")
	cluster.StopMember(1)
	// One new stream is not enough: the watch may just have moved to the other member, which has yet to miss the quorum.
	eventually(t, "the watch to be refused again and again", func() bool { return r.sent("Watch") > streams+3 })
	watches := r.sent("watching")
	cluster.RestartMember(1)
	eventually(t, "the watch to be back", func() bool { return r.sent("watching") > watches })

	entries := r.raftEntries() // On a busy machine, etcd's own index also counts elections.
	atMost(t, "the keys read a second", perSecond(r.keysRead), 10)
	equal(t, "the raft entries", r.raftEntries()-entries, 0)
	eventually(t, "a quorum to remove the record", func() bool {
		_, err := cluster.Client().Delete(within(t, time.Second), r.key("x"))
		return err == nil
	})
	_, err := result()
	noError(t, err)
}

func TestWaitingFor32NamesCostsAQuietEtcdNoRaftEntry(t *testing.T) {
	t.Parallel()
	r := newRigOn(t, etcdtest.New(t), etcdlock.Config{TTL: longTTL}, nil)
	names := numbered("", 32)
	r.fill(names)
	r.link.Delay(5 * time.Millisecond)
	for _, name := range names {
		r.acquireLater(t.Context(), name)
	}
	eventually(t, "every watch", func() bool { return r.sent("watching") > len(names) })
	for _, name := range names {
		r.awaitRunnerUp(name)
	}
	index := r.raftIndex()
	atMost(t, "the keys read a second", perSecond(r.keysRead), 4*float64(len(names)))
	equal(t, "the raft entries", r.raftIndex()-index, 0)
}

// A Client that polled would read a thousand keys a second, or more.
func TestClientsThatWaitForAFullDoAnyReadOnlyWhatChanges(t *testing.T) {
	const clients = 50
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	names := numbered("", 1000)
	r.fill(names)
	r.writeBeside()
	var granted atomic.Int32
	for i := range clients {
		c := r.sibling()
		result := later(func() error {
			return c.DoAny(t.Context(), names, func(ctx context.Context, _ etcdlock.Grant) error {
				granted.Add(1)
				<-ctx.Done()
				return nil
			})
		})
		t.Cleanup(func() { _ = result() }) // A release that began after Close would outlast the test.
		eventually(t, "it to watch", func() bool { return r.sent("Watch") > i && r.sent("watching") >= 2*(i+1) })
	}
	mostly(t, func() error { return limited(t, "the keys read a second", perSecond(r.keysRead), 100) })
	mostly(t, func() error {
		read, n := r.keysRead(), granted.Load()
		r.deleteRecord(names[n])
		eventually(t, "a waiter to take the name", func() bool { return granted.Load() > n })
		return limited(t, "the keys read for one release", r.keysRead()-read, len(names)-1)
	})
}

// If each late answer made it read its whole list, waiters would keep a slow etcd slow.
func TestDoAnyReadsNoMoreWhenEtcdIsSlow(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	names := numbered("", 200)
	r.fill(names)
	later(func() error { return r.DoAny(t.Context(), names, noWork) })
	eventually(t, "the watch that reports progress, which may be queued behind 128 others", func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		return slices.ContainsFunc(r.watches, func(w *pb.WatchCreateRequest) bool { return path.Base(string(w.Key)) == "leases" })
	})
	r.writeBeside()
	r.link.Delay(400 * time.Millisecond)
	mostly(t, func() error { return limited(t, "the keys read a second", perSecond(r.keysRead), 20) })
}

func TestTenThousandIdleObserversMakeUnder3000ReadsASecond(t *testing.T) {
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.writeBeside()
	names := numbered("", 10_000)
	var seen, held atomic.Int32
	for _, name := range names {
		go func() {
			for g, err := range r.Observe(t.Context(), name) {
				if err == nil && g.Token == 0 {
					seen.Add(1)
				} else if err == nil {
					held.Add(1)
				}
			}
		}()
	}
	eventually(t, "every observer's first read", func() bool { return int(seen.Load()) >= len(names) })
	r.put(r.key(names[0]), "rival")
	eventually(t, "an observer to see a change", func() bool { return held.Load() > 0 })
	mostly(t, func() error { return limited(t, "the keys read a second", perSecond(r.keysRead), 3000) })
}

func TestHostsThatWaitForASecondAndGiveUpLeaveFewLeases(t *testing.T) {
	const hosts = 200
	mostly(t, func() error {
		r := newRig(t, etcdlock.Config{TTL: longTTL})
		r.put(r.key("x"), "rival")
		clients := make([]*etcdlock.Client, hosts)
		for i := range clients {
			clients[i] = r.sibling()
		}
		for _, err := range together(hosts, func(i int) error {
			defer clients[i].Close()
			return clients[i].Do(t.Context(), "x", nothing, etcdlock.WithMaxWait(time.Second))
		}) {
			if !errors.Is(err, etcdlock.ErrUnavailable) { // On a busy machine, so many hosts can make etcd look silent.
				isError(t, err, etcdlock.ErrHeld)
			}
		}
		return limited(t, "the leases", r.sent("LeaseGrant"), hosts/5)
	})
}
