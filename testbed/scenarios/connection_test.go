package scenarios

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

// gRPC pings after 10 s of silence at the soonest, and Connect gives it 5 s for the answer.
func TestConnectReplacesASilentConnectionForNewLocks(t *testing.T) {
	on(t, newestServer, cluster.Config{Members: 1}, func(b *bed) {
		var w wire
		locks := b.locksOn(b.reconnectingTo(w.attach(b.config())), etcdlock.Config{})
		held := b.acquire(locks, "held")
		w.silence()
		began := time.Now()
		b.release(b.acquire(locks, "next"))
		b.report("Connection silently dead, with `Connect`: the next grant after", "%s", seconds(time.Since(began)))
		b.keep(pastTheLease-time.Since(began), held)
		b.release(held)
	})
}

// A waiter has only the connection that Connect set up. A holder also dials for its renewals, 80 times in a TTL.
func TestRefusingEndpointIsDialledAtABoundedRate(t *testing.T) {
	on(t, newestServer, cluster.Config{Members: 1}, func(b *bed) {
		var holderWire, waiterWire wire
		cfg := etcdlock.Config{TTL: time.Minute, RenewEvery: time.Second}
		held := b.acquire(b.locksOn(b.reconnectingTo(holderWire.attach(b.config())), cfg), "held")
		waiter := b.locksOn(b.reconnectingTo(waiterWire.attach(b.config())), cfg)
		b.killAll()
		waited := make(chan error, 1)
		go func() {
			waited <- waiter.Do(b.ctx, "wanted", func(context.Context, etcdlock.Token) error { return nil })
		}()

		time.Sleep(2 * time.Second) // The backoff grows to its limit.
		began := time.Now()
		holderWire.dials.Store(0)
		waiterWire.dials.Store(0)
		time.Sleep(8 * time.Second)
		wantDials := func(who string, w *wire, every time.Duration) {
			dials, took := w.dials.Load(), time.Since(began)
			b.report("Endpoint refuses "+who+": dials", "%d in %s", dials, seconds(took))
			if most := int64(took/every) + 2; dials == 0 || dials > most {
				b.Errorf("%s made %d dials in %v, want 1 to %d", who, dials, took, most)
			}
		}
		wantDials("a waiter", &waiterWire, 800*time.Millisecond) // The jitter is a fifth.
		wantDials("a holder", &holderWire, 300*time.Millisecond) // Its two ways to etcd add up.
		b.restartAll()
		b.must(<-waited)
		b.release(held)
	})
}

// etcd serves a watch from a past revision by reading all history since, under the lock that writes need.
func TestResetConnectionMakesEtcdScanNoOldHistory(t *testing.T) {
	inTurnOn(t, newestServer, cluster.Config{Members: 1}, func(b *bed) {
		var (
			ourWire, plainWire wire
			ourTap, plainTap   watchTap
		)
		held := b.acquire(b.locksOn(b.connect(ourWire.attach(ourTap.attach(b.config()))), rarelyRenewed), "held")
		plain := b.connect(plainWire.attach(plainTap.attach(b.config())))
		<-plain.Watch(b.ctx, "quiet", clientv3.WithCreatedNotify())
		b.eventually("the holder watches", func() bool { return ourTap.answersSince(1) > 0 })

		transactions := 100
		if *printFigures {
			transactions = 3000
		}
		revision := b.writeHistory(transactions, 100)
		// By the second answer, the etcd client has taken in the first.
		b.eventually("the holder has heard of the present", func() bool { return ourTap.answersSince(revision) > 1 })

		old := func(start int64) bool { return start != 0 && start < revision }
		stall, starts := b.resetUnderWrites(&ourWire, &ourTap)
		if slices.ContainsFunc(starts, old) {
			b.Errorf("watches were resumed from revisions %v, and the history ends at %d", starts, revision)
		}
		plainStall, starts := b.resetUnderWrites(&plainWire, &plainTap)
		if !slices.ContainsFunc(starts, old) {
			b.Errorf("a plain watch was resumed from %v, so the scenario shows nothing", starts)
		}
		fault := fmt.Sprintf("Connection reset after %d,000 writes: ", transactions/10)
		b.report(fault+"slowest write by others", "%s", millis(stall))
		b.report(fault+"slowest write by others, for a plain watch", "%s", millis(plainStall))
		b.deleteRecord(b.cluster.Client(), held)
	})
}

// writeHistory writes as another user of etcd would, and returns the last revision.
func (b *bed) writeHistory(transactions, putsInEach int) (revision int64) {
	b.Helper()
	puts := make([]clientv3.Op, putsInEach)
	for i := range puts {
		puts[i] = clientv3.OpPut(fmt.Sprint("other/", i), "value")
	}
	for range transactions {
		resp, err := b.cluster.Client().Txn(b.ctx).Then(puts...).Commit()
		b.must(err)
		revision = resp.Header.Revision
	}
	return revision
}

// resetUnderWrites returns the slowest of another user's writes, and the revisions from which watches were resumed.
func (b *bed) resetUnderWrites(w *wire, tap *watchTap) (slowest time.Duration, starts []int64) {
	b.Helper()
	before := len(tap.startRevisions())
	w.reset()
	resumed := time.Now()
	for time.Since(resumed) < 500*time.Millisecond { // etcd looks for such watches every 100 ms.
		began := time.Now()
		b.writeHistory(1, 1)
		slowest = max(slowest, time.Since(began))
		if starts = tap.startRevisions()[before:]; len(starts) == 0 {
			resumed = time.Now()
		}
	}
	return slowest, starts
}

// A watchTap notes what passes on an etcd client's watch streams.
type watchTap struct {
	mu              sync.Mutex
	starts, answers []int64 // revisions
}

func (t *watchTap) attach(cfg clientv3.Config) clientv3.Config {
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc,
		conn *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption,
	) (grpc.ClientStream, error) {
		stream, err := open(ctx, desc, conn, method, opts...)
		if err != nil {
			return nil, err
		}
		return tappedStream{stream, t}, nil
	}))
	return cfg
}

func (t *watchTap) startRevisions() []int64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.starts)
}

func (t *watchTap) answersSince(revision int64) (n int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, at := range t.answers {
		if at >= revision {
			n++
		}
	}
	return n
}

func (t *watchTap) note(list *[]int64, revision int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	*list = append(*list, revision)
}

type tappedStream struct {
	grpc.ClientStream
	tap *watchTap
}

func (s tappedStream) SendMsg(m any) error {
	if req, ok := m.(*pb.WatchRequest); ok && req.GetCreateRequest() != nil {
		s.tap.note(&s.tap.starts, req.GetCreateRequest().StartRevision)
	}
	return s.ClientStream.SendMsg(m)
}

func (s tappedStream) RecvMsg(m any) error {
	err := s.ClientStream.RecvMsg(m)
	if resp, ok := m.(*pb.WatchResponse); ok && err == nil {
		s.tap.note(&s.tap.answers, resp.Header.GetRevision())
	}
	return err
}
