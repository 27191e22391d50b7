package test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/etcdtest"
)

// holds reports whether a transaction that is fenced by a token would be applied.
func (r *rig) holds(name string, token etcdlock.Token) bool {
	r.t.Helper()
	resp, err := r.cluster.Client().Txn(within(r.t, soon)).If(r.Cmp(name, token)).Then(clientv3.OpGet("anything")).Commit()
	noError(r.t, err)
	return resp.Succeeded
}

func TestDoAllTakesEveryNameWithOneTokenInOneRoundTrip(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{Holder: "a", TTL: longTTL})
	names := numbered("", 32)
	given := append(slices.Clone(names), names...) // Repeats do not count towards the limit.
	slices.Reverse(given)
	asGiven := slices.Clone(given)
	j, rival := r.begin(byDoAll(given...), etcdlock.WithNote("why")), r.rival()
	for _, name := range names {
		equal(t, "the token's hold on "+name, r.holds(name, j.Token), true)
		_, err := rival.TryAcquire(t.Context(), name)
		equal(t, "the refusal", refusedBy(t, err), etcdlock.Grant{Name: name, Holder: "a", Token: j.Token})
	}
	noError(t, j.finish())
	equal(t, "the keys", len(r.stored()), 0)
	equal(t, "the caller's slice being as it was", slices.Equal(given, asGiven), true)
	equal(t, "the grants reported", len(r.awaitEvents(etcdlock.EventGranted, 32)), 32)
	r.costs("Txn Txn", func() { noError(t, r.DoAll(t.Context(), names, nothing)) })
}

func TestDoAllHoldsNothingWhileOneNameIsInItsWay(t *testing.T) {
	t.Parallel()
	names := []string{"a", "b", "c"}
	for _, name := range names {
		r := newRig(t, etcdlock.Config{TTL: longTTL})
		first := r.rival().lock(name)
		equal(t, "the refusal", refusedBy(t, r.DoAll(t.Context(), names, nothing, etcdlock.WithMaxWait(0))), first.Grant())
		result := later(func() error { return r.DoAll(within(t, soon), names, nothing) })
		r.awaitWatch()
		equal(t, "the locks while it waits", fmt.Sprint(listed(t, r)), fmt.Sprint([]etcdlock.Grant{first.Grant()}))
		equal(t, "the refusal after a read", refusedBy(t, r.DoAll(t.Context(), names, nothing, etcdlock.WithMaxWait(1))), first.Grant())
		noError(t, first.Release(t.Context()))
		noError(t, result())
		r.awaitEmpty()
	}
}

func TestTransfersInEveryDirectionNeitherDeadlockNorOverlap(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	clients := []*etcdlock.Client{r.Client, r.sibling()}
	pairs := [][]string{{"a", "b"}, {"b", "a"}, {"a", "a"}, {"b", "c"}, {"c", "a"}}
	var audit audit
	noError(t, errors.Join(together(len(clients)*len(pairs), func(i int) (err error) {
		for pair, n := pairs[i/2], 0; n < 4 && err == nil; n++ {
			err = clients[i%2].DoAll(within(t, 2*soon), pair, func(ctx context.Context, token etcdlock.Token) error {
				return audit.hold(ctx, token, slices.Compact(slices.Clone(pair))...)
			})
		}
		return err
	})...))
}

// An audit fails work that overlaps other work on a name, or whose token has not grown.
type audit struct {
	mu     sync.Mutex
	inside map[string]bool
	last   map[string]etcdlock.Token
}

func (a *audit) hold(ctx context.Context, token etcdlock.Token, names ...string) error {
	mark := func(inside bool) (err error) {
		a.mu.Lock()
		defer a.mu.Unlock()
		if a.inside == nil {
			a.inside, a.last = map[string]bool{}, map[string]etcdlock.Token{}
		}
		for _, name := range names {
			if inside && (a.inside[name] || token <= a.last[name]) {
				err = fmt.Errorf("%q has token %d after %d, whose work is running: %v", name, token, a.last[name], a.inside[name])
			}
			a.inside[name], a.last[name] = inside, token
		}
		return err
	}
	overlap := mark(true)
	_, err := shared.Client().Get(ctx, "anything") // Time for a second holder to get in.
	return errors.Join(overlap, err, mark(false))
}

func TestEveryWayExcludesEveryOther(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	clients, kinds := []*etcdlock.Client{r.Client, r.sibling()}, []string{"Acquire", "Do", "DoAll", "DoAny", "DoAny"}
	var audit audit
	noError(t, errors.Join(together(len(clients)*len(kinds), func(i int) (err error) {
		for kind, n := kinds[i/2], 0; n < 4 && err == nil; n++ {
			err = ways[kind](within(t, 2*soon), clients[i%2], func(ctx context.Context, g etcdlock.Grant) error {
				if kind == "DoAll" {
					return audit.hold(ctx, g.Token, "x", "y")
				}
				return audit.hold(ctx, g.Token, g.Name)
			})
		}
		return err
	})...))
}

func TestLosingOneNameEndsTheWorkAndFreesTheRestWhenItReturns(t *testing.T) {
	t.Parallel()
	names := []string{"a", "b", "c"}
	for _, finder := range []string{"watch", "renewal", "release"} {
		for i, name := range names {
			t.Run(fmt.Sprint(name, " found by the ", finder), func(t *testing.T) {
				t.Parallel()
				cfg := etcdlock.Config{TTL: longTTL}
				if finder == "renewal" {
					cfg.RenewEvery = 100 * time.Millisecond
				}
				r := newRig(t, cfg)
				if finder != "watch" {
					noError(t, r.etcd.Watcher.Close())
				}
				j := r.begin(byDoAll(names...))
				token := r.put(r.key(name), "the next holder")
				if finder != "release" {
					await(t, "the work's context to end", j.ctx.Done())
					isError(t, context.Cause(j.ctx), etcdlock.ErrLost)
				}
				rival := r.rival()
				for _, other := range slices.Delete(slices.Clone(names), i, i+1) {
					_, err := rival.TryAcquire(t.Context(), other)
					equal(t, "the token on a name while the work runs", refusedBy(t, err).Token, j.Token)
				}
				isError(t, j.finish(), etcdlock.ErrLost)
				eventually(t, "the other records to go", func() bool { return len(r.stored()) == 1 })
				equal(t, "the next holder's hold", r.holds(name, etcdlock.Token(token)), true)
			})
		}
	}
}

// A key has one request in flight for the whole Client, and that request may fail.
func TestGrantBehindARefusedSetOfItsOwnClientIsStillGranted(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.warm()
	r.put(r.key("taken"), "rival")
	open, before := r.block("Txn"), r.sent("Txn")
	set := later(func() error { return r.DoAll(t.Context(), []string{"free", "taken"}, nothing, etcdlock.WithMaxWait(0)) })
	eventually(t, "the set's grant", func() bool { return r.sent("Txn") > before })
	single := later(func() error { return byHand("free")(t.Context(), r.Client, noWork, etcdlock.WithMaxWait(0)) })
	_, err := r.TryAcquire(briefly(), "free")
	isError(t, err, context.DeadlineExceeded, etcdlock.ErrUnavailable)
	open()
	isError(t, set(), etcdlock.ErrHeld)
	noError(t, single())
}

func TestBatchesOfLargeSetsFitEtcdsLimit(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	r.crowd(4)
	noError(t, errors.Join(together(24, func(i int) error {
		return r.DoAll(t.Context(), numbered(fmt.Sprint(i, "/"), 32>>(i%4)), nothing, etcdlock.WithMaxWait(0))
	})...))
	batched := false
	for _, txn := range r.sentTxns() {
		for _, op := range txn.Success {
			if nested := op.GetRequestTxn(); nested != nil {
				batched = true
				equal(t, "a batch's being within 128", len(txn.Success)+len(nested.Compare) <= 128, true)
			}
		}
	}
	equal(t, "a batch's being sent", batched, true)
	equal(t, "the keys", len(r.stored()), 0)
}

func TestDoAllSaysWhenMaxTxnOpsIsTooLowForTheSet(t *testing.T) {
	t.Parallel()
	cluster := etcdtest.New(t, etcdtest.WithConfig(func(cfg *embed.Config) { cfg.MaxTxnOps = 8 }))
	r := newRigOn(t, cluster, etcdlock.Config{RenewEvery: 100 * time.Millisecond}, nil)
	waiting := func(names []string) error { return r.DoAll(within(t, soon), names, nothing) }
	err := waiting(numbered("", 9))
	isError(t, err, rpctypes.ErrTooManyOps)
	mentions(t, err, "--max-txn-ops is below the 9")

	j := r.begin(byDoAll(numbered("", 7)...)) // What can be taken can be renewed and released.
	r.awaitEvents(etcdlock.EventRenewed, 1)
	noError(t, r.DoAny(within(t, soon), numbered("", 40), noWork))
	noError(t, j.finish())
	equal(t, "the keys", len(r.stored()), 0)

	noError(t, waiting(numbered("", 8))) // Its release has one compare too many, so a sweep deletes the records.
	r.awaitEmpty()
}
