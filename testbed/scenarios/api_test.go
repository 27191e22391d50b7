package scenarios

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

func TestWholeAPIWorks(t *testing.T) {
	on(t, everyServer, cluster.Config{}, func(b *bed) {
		useWholeAPI(b, b.config())
		useManyCallers(b, b.config())
	})
}

func TestLowMaxTxnOpsCostsNoCall(t *testing.T) {
	on(t, currentServers, cluster.Config{Members: 1, Flags: []string{"--max-txn-ops=4"}}, func(b *bed) {
		useWholeAPI(b, b.config())
		useManyCallers(b, b.config())
	})
}

// useWholeAPI makes every call, as two processes would. It touches no key outside the default prefix.
func useWholeAPI(b *bed, cfg clientv3.Config) {
	b.Helper()
	etcd := b.connect(cfg)
	mine := b.locksOn(etcd, etcdlock.Config{Holder: "mine"})
	theirs := b.locksOn(b.connect(cfg), etcdlock.Config{Holder: "theirs"})
	guarded := func(lock *etcdlock.Lock) bool {
		resp, err := etcd.Txn(b.ctx).If(lock.Cmp()).Then(clientv3.OpGet(recordKey("api"))).Commit()
		b.must(err)
		return resp.Succeeded
	}

	b.must(mine.Verify(b.ctx))
	first, err := mine.TryAcquire(b.ctx, "api")
	b.must(err)
	_, err = theirs.TryAcquire(b.ctx, "api")
	if held, ok := errors.AsType[*etcdlock.HeldError](err); !ok || held.Holder != "mine" || held.Token != first.Token() {
		b.Fatalf("a second TryAcquire: got %v, want a refusal that names %v", err, first.Grant())
	}
	record, err := theirs.Inspect(b.ctx, "api")
	b.must(err)
	if record.Grant != first.Grant() || record.ExpiresIn <= 0 || record.ExpiresIn > defaultTTL {
		b.Errorf("Inspect: got %+v, want %v", record, first.Grant())
	}
	if !slices.Contains(list(b, theirs), first.Grant()) || !guarded(first) {
		b.Error("List or Cmp does not know the lock")
	}

	var next etcdlock.Token
	b.must(together(2, func(i int) error {
		if i == 0 {
			time.Sleep(200 * time.Millisecond) // either order is right, but this one has Do wait
			return first.Release(b.ctx)
		}
		return theirs.Do(b.ctx, "api", func(_ context.Context, token etcdlock.Token) error {
			next = token
			return nil
		})
	}))
	if next <= first.Token() || guarded(first) {
		b.Errorf("after the release: token %d follows %d, and Cmp is %t", next, first.Token(), guarded(first))
	}

	detached := b.acquire(mine, "api")
	beforeDetach := detached.Grant()
	until, err := detached.Detach()
	b.must(err)
	if detached.Token() <= beforeDetach.Token || !guarded(detached) {
		b.Errorf("Detach took the token from %d to %d, and Cmp is %t", beforeDetach.Token, detached.Token(), guarded(detached))
	}
	_, err = theirs.Renew(b.ctx, beforeDetach)
	b.wantError("renewing the grant from before Detach", err, etcdlock.ErrLost)
	later, err := theirs.Renew(b.ctx, detached.Grant())
	b.must(err)
	if !later.After(until) {
		b.Errorf("Renew moved the deadline from %v to %v", until, later)
	}
	b.wantError("releasing an old grant", theirs.Release(b.ctx, first.Grant()), etcdlock.ErrLost)
	b.must(theirs.Release(b.ctx, detached.Grant()))
	_, err = theirs.Renew(b.ctx, detached.Grant())
	b.wantError("renewing a released grant", err, etcdlock.ErrLost)
	_, err = theirs.Inspect(b.ctx, "api")
	b.wantError("inspecting a free lock", err, etcdlock.ErrNotHeld)

	deleted := b.acquire(b.locksOn(etcd, rarelyRenewed), "api")
	b.deleteRecord(etcd, deleted)
	b.wantError("releasing a deleted lock", deleted.Release(b.ctx), etcdlock.ErrLost)

	useSetsAndOptions(b, mine, theirs)
}

func useSetsAndOptions(b *bed, mine, theirs *etcdlock.Client) {
	b.Helper()
	observed, stop := iter.Pull2(theirs.Observe(b.ctx, "set/a"))
	defer stop()
	wantObserved := func(token etcdlock.Token) {
		if grant, err, _ := observed(); err != nil || grant.Token != token {
			b.Errorf("Observe: got %v, %v; want token %d", grant, err, token)
		}
	}
	wantObserved(0)
	b.must(mine.DoAll(b.ctx, []string{"set/a", "set/b"}, func(ctx context.Context, token etcdlock.Token) error {
		wantObserved(token)
		record, err := theirs.Inspect(ctx, "set/b")
		if err != nil || record.Grant.Token != token || record.Note != "why" {
			b.Errorf("Inspect under DoAll: got %+v, %v; want token %d and the note", record, err, token)
		}
		return theirs.DoAny(ctx, []string{"set/a", "set/b", "set/c"}, func(ctx context.Context, g etcdlock.Grant) error {
			listed := 0
			for _, err := range mine.ListPrefix(ctx, "set/") {
				b.must(err)
				listed++
			}
			if g.Name != "set/c" || listed != 3 {
				b.Errorf("DoAny took %s, and ListPrefix has %d locks; want set/c and 3", g.Name, listed)
			}
			return nil
		})
	}, etcdlock.WithNote("why")))
	wantObserved(0)

	long, err := mine.TryAcquire(b.ctx, "long", etcdlock.WithTTL(time.Minute))
	b.must(err)
	if record, err := theirs.Inspect(b.ctx, "long"); err != nil || record.ExpiresIn <= defaultTTL {
		b.Errorf("Inspect under WithTTL: got %+v, %v; want about a minute left", record, err)
	}
	b.release(long)

	const minHold = 500 * time.Millisecond
	began := time.Now()
	b.must(mine.Do(b.ctx, "tick", func(context.Context, etcdlock.Token) error { return nil }, etcdlock.WithMinHold(minHold)))
	next := b.acquire(theirs, "tick")
	if took := time.Since(began); took < minHold {
		b.Errorf("a minimum hold of %v ended after %v", minHold, took)
	}
	b.release(next)
}

// useManyCallers gives a Client enough calls at once that it batches its grants, renewals and releases.
func useManyCallers(b *bed, cfg clientv3.Config) {
	b.Helper()
	const callers = 300
	var renewals atomic.Int64
	locks := b.locksOn(b.connect(cfg), etcdlock.Config{OnEvent: func(e etcdlock.Event) {
		if e.Kind == etcdlock.EventRenewed {
			renewals.Add(1)
		}
	}})
	held := b.acquireMany(locks, "many", callers)
	if n := len(list(b, locks)); n != callers {
		b.Errorf("List has %d locks, want %d", n, callers)
	}

	// Three callers race for each of these names, and share transactions with callers who must be refused.
	var winners [callers / 3]atomic.Pointer[etcdlock.Lock]
	b.must(together(2*callers, func(i int) error {
		name := fmt.Sprintf("many/%d", i/2)
		if i%2 == 0 {
			name = fmt.Sprintf("raced/%d", i/6)
		}
		lock, err := locks.TryAcquire(b.ctx, name)
		if err == nil && (i%2 != 0 || winners[i/6].Swap(lock) != nil) {
			return fmt.Errorf("%s was granted twice", name)
		}
		if errors.Is(err, etcdlock.ErrHeld) {
			return nil
		}
		return err
	}))
	for i := range winners {
		if winners[i].Load() == nil {
			b.Fatalf("nobody won race %d", i)
		}
		held = append(held, winners[i].Load())
	}
	b.eventually("the locks are renewed", func() bool { return renewals.Load() >= int64(len(held)) })
	b.release(held...)
	if left := list(b, locks); len(left) > 0 {
		b.Errorf("%d records are left, such as %v", len(left), left[0])
	}
}

func list(b *bed, locks *etcdlock.Client) (grants []etcdlock.Grant) {
	b.Helper()
	for grant, err := range locks.List(b.ctx) {
		b.must(err)
		grants = append(grants, grant)
	}
	return grants
}

func TestCheckPassesEveryServerAndWarnsOfTheOlderOnes(t *testing.T) {
	on(t, everyServer, cluster.Config{Members: 1}, func(b *bed) {
		fit, findings := b.check(b.config())
		warned := slices.ContainsFunc(strings.Split(findings, "\n"), func(line string) bool {
			return strings.HasPrefix(line, "warning") && strings.Contains(line, string(b.version[1:]))
		})
		if !fit || warned != slices.Contains(cluster.OlderVersions(), b.version) {
			b.Errorf("check says:\n%s", findings)
		}
	})
}
