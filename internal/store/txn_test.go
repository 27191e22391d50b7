package store

// What a batch means to a real etcd. The batches are made by hand, since callers cannot choose whom they travel with.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/etcdtest"
	"github.com/etcdlock/etcdlock/internal/batch"
	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/task"
)

// take is shaped like a grant: it has one compare more than keys.
func take(value string, keys ...string) *Change {
	ch := &Change{If: []clientv3.Cmp{HasRevision("hint", 0)}, Else: keys}
	for _, key := range keys {
		ch.If, ch.Put = append(ch.If, HasRevision(key, 0)), append(ch.Put, Entry{key, value})
	}
	return ch
}

func TestRequestsOnEtcd(t *testing.T) {
	cluster := etcdtest.New(t)
	run := func(name string, id uint64, configure func(*clientv3.Config), test func(*testing.T, *Store)) {
		t.Run(name, func(t *testing.T) {
			tasks := new(task.Group)
			t.Cleanup(tasks.Wait)
			test(t, New(Config{
				Etcd: cluster.NewClient(configure), ClusterID: id, HedgeDelay: time.Minute, ProbeKey: "probe", Life: t.Context(), Tasks: tasks,
				Split: func(stored string) (string, string, bool) { return "", stored, true },
			}))
		})
	}
	plain := func(*clientv3.Config) {}
	send := func(t *testing.T, s *Store, changes ...*Change) []Outcome {
		t.Helper()
		outcomes, err := s.puts.Send(t.Context(), changes)
		if err != nil {
			t.Fatal(err)
		}
		return outcomes
	}

	run("one of two releases of a grant in a batch wins", 0, plain, func(t *testing.T, s *Store) {
		out := send(t, s, take("first", "a"), take("second", "b"))
		if !out[0].Wrote || !out[1].Wrote || s.Cluster.Revision() != out[0].Revision {
			t.Fatalf("the grants gave %+v", out)
		}
		release := &Change{If: []clientv3.Cmp{HasRevision("a", out[0].Revision)}, Delete: []string{"a"}, Else: []string{"a"}}
		if out = send(t, s, release, release); !out[0].Wrote || out[1].Wrote {
			t.Fatalf("the releases gave %+v", out)
		}
	})

	run("a batch that puts a key twice is rejected, and so is split", 0, plain, func(t *testing.T, s *Store) {
		if _, err := s.puts.Send(t.Context(), []*Change{take("", "twice"), take("", "twice")}); !hedge.Rejected(err) {
			t.Fatalf("got %v", err)
		}
	})

	run("the write that is there for older servers to check is never made", 0, plain, func(t *testing.T, s *Store) {
		send(t, s, take("held", "kept"))
		stale := &Change{If: []clientv3.Cmp{HasRevision("kept", 1)}, Delete: []string{"kept"}, Else: []string{"kept"}}
		send(t, s, take("rival", "kept"), take("", "other"))
		send(t, s, stale, stale)
		if reads, err := s.Read(t.Context(), "kept"); err != nil || reads[0].Found == nil || string(reads[0].Found.Value) != "held" {
			t.Fatalf("got %+v: %v", reads, err)
		}
	})

	run("a release never travels with puts, which a full etcd refuses", 0, plain, func(t *testing.T, s *Store) {
		send(t, s, take("", "full"))
		s.puts.Send = func(context.Context, []*Change) ([]Outcome, error) { return nil, rpctypes.ErrNoSpace }
		if out, _, err := s.Write(t.Context(), time.Now(), &Change{Delete: []string{"full"}}); !out.Wrote || err != nil {
			t.Fatalf("got %+v: %v", out, err)
		}
	})

	run("a full batch fits the default limit", 0, plain, func(t *testing.T, s *Store) {
		for _, width := range []int{1, 32} {
			var keys []string
			for i := range width {
				keys = append(keys, fmt.Sprint("wide", width, "/", i))
			}
			changes := []*Change{take("", keys...)}
			for i := range batch.MaxSize - changes[0].size() {
				changes = append(changes, take("", fmt.Sprint("narrow", width, "/", i)))
			}
			if out := send(t, s, changes...); slices.ContainsFunc(out, func(o Outcome) bool { return !o.Wrote }) {
				t.Fatalf("got %+v", out)
			}
		}
	})

	run("a lease shows its keys, and one that is unknown has no TTL", 0, plain, func(t *testing.T, s *Store) {
		granted, err := s.GrantLease(t.Context(), time.Hour)
		if granted.TTL != time.Hour || err != nil {
			t.Fatalf("got %v: %v", granted, err)
		}
		made := granted.ID
		ch := take("", "leased")
		ch.Lease = made
		send(t, s, ch)
		for id, keys := range map[clientv3.LeaseID][]string{made: {"leased"}, 78: nil} {
			state, err := s.Lease(t.Context(), id)
			if err != nil || (state.TTL > 0) != (id == made) || !slices.Equal(state.Keys, keys) {
				t.Errorf("lease %d is %+v: %v", id, state, err)
			}
			if alive, err := s.KeepAlive(t.Context(), id); err != nil || (alive.TTL > 0) != (id == made) || alive.Term == 0 {
				t.Errorf("lease %d was renewed as %+v: %v", id, alive, err)
			}
		}
	})

	run("answers shrink to what the client takes", 0, func(cfg *clientv3.Config) { cfg.MaxCallRecvMsgSize = 16 << 10 }, func(t *testing.T, s *Store) {
		var keys []string
		for i := range 40 {
			keys = append(keys, fmt.Sprint("long/", i, strings.Repeat("x", 1000)))
		}
		send(t, s, take("", keys...))
		reads, err := s.Read(t.Context(), keys...)
		if err != nil || !slices.EqualFunc(reads, keys, func(r Read, key string) bool { return r.Found != nil && string(r.Found.Key) == key }) {
			t.Errorf("%d reads: %v", len(reads), err)
		}
		if page, more, err := s.Page(t.Context(), "long/", "long0"); len(page) == 0 || !more || err != nil {
			t.Errorf("a page of %d, %v: %v", len(page), more, err)
		}
	})

	run("no answer of another cluster counts", 1, plain, func(t *testing.T, s *Store) {
		errs := map[string]error{}
		_, _, errs["Write"] = s.Write(t.Context(), time.Now(), take("", "stray"))
		_, errs["Read"] = s.Read(t.Context(), "stray")
		_, _, errs["Page"] = s.Page(t.Context(), "stray", "straz")
		_, errs["GrantLease"] = s.GrantLease(t.Context(), time.Hour)
		_, errs["Lease"] = s.Lease(t.Context(), 99)
		_, errs["TimeLeft"] = s.TimeLeft(t.Context(), 99)
		_, errs["KeepAlive"] = s.KeepAlive(t.Context(), 99)
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		_, errs["Renew"] = s.Renew(ctx, Renewal{Lease: 99, TTL: time.Hour, Failed: func(error) { cancel() }})
		for call, err := range errs {
			if !errors.Is(err, ErrWrongCluster) {
				t.Errorf("%s gave %v", call, err)
			}
		}
	})
}
