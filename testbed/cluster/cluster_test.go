package cluster_test

import (
	"context"
	"flag"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/testbed/cluster"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func start(t *testing.T, cfg cluster.Config) *cluster.Cluster {
	t.Helper()
	c, err := cluster.Start(t.Context(), cfg)
	must(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			t.Log("logs in", c.KeepLogs())
		}
		must(t, c.Close())
	})
	return c
}

func leader(t *testing.T, c *cluster.Cluster) int {
	t.Helper()
	i, err := c.Leader(t.Context())
	must(t, err)
	return i
}

var older = flag.Bool("older", false, "also test the older releases, of which 3.4 needs Debian 12")

func versions() []cluster.Version {
	if *older {
		return append(cluster.OlderVersions(), cluster.Versions()...)
	}
	return cluster.Versions()
}

func TestEachVersionIsWhatItSays(t *testing.T) {
	t.Parallel()
	for _, version := range versions() {
		t.Run(string(version), func(t *testing.T) {
			t.Parallel()
			c := start(t, cluster.Config{Version: version, Members: 1})
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			status, err := c.Client().Status(ctx, c.Endpoints()[0])
			must(t, err)
			if "v"+status.Version != string(version) {
				t.Errorf("the server is %s", status.Version)
			}
		})
	}
}

func TestAnotherMemberLeadsAfterAFault(t *testing.T) {
	t.Parallel()
	c := start(t, cluster.Config{})
	killed := leader(t, c)
	must(t, c.Kill(killed))
	frozen := leader(t, c)
	must(t, c.Restart(t.Context(), killed))
	must(t, c.WaitReady(t.Context()))
	must(t, c.Freeze(frozen))
	last := leader(t, c)
	must(t, c.Resume(frozen))
	must(t, c.WaitReady(t.Context()))
	if killed == frozen || frozen == last {
		t.Errorf("the leaders were %d, %d and %d", killed, frozen, last)
	}
}

func TestBadFlagIsReportedWithTheLog(t *testing.T) {
	t.Setenv("TMPDIR", t.TempDir())
	if _, err := cluster.Start(t.Context(), cluster.Config{Members: 1, Flags: []string{"--nonsense"}}); err == nil {
		t.Fatal("the cluster started")
	}
	if logs, _ := filepath.Glob(filepath.Join(os.TempDir(), "*", "m0.log")); len(logs) != 1 {
		t.Errorf("logs kept: %v", logs)
	}
}

func TestHangUpStopsAProgramInGoodOrder(t *testing.T) {
	if signal.Ignored(syscall.SIGHUP) {
		t.Skip("under nohup")
	}
	ctx, stop := cluster.UntilStopped()
	defer stop()
	if err := syscall.Kill(os.Getpid(), syscall.SIGHUP); err != nil {
		t.Fatal(err)
	}
	<-ctx.Done()
}

func connect(t *testing.T, cfg clientv3.Config) *clientv3.Client {
	t.Helper()
	client, err := clientv3.New(cfg)
	must(t, err)
	t.Cleanup(func() { client.Close() })
	return client
}

func put(t *testing.T, client *clientv3.Client, within time.Duration, key string) error {
	ctx, cancel := context.WithTimeout(t.Context(), within)
	defer cancel()
	_, err := client.Put(ctx, key, "")
	return err
}

func TestPartitionCutsBothDirections(t *testing.T) {
	t.Parallel()
	for _, version := range versions() {
		t.Run(string(version), func(t *testing.T) {
			t.Parallel()
			c := start(t, cluster.Config{Version: version, Partitionable: true})
			old := leader(t, c)
			must(t, c.Partition(old))
			next := leader(t, c) // so nothing of the old leader's gets out

			cfg := c.ClientConfig()
			cfg.Endpoints = c.Endpoints()[next : next+1]
			must(t, put(t, connect(t, cfg), time.Minute, "key"))
			cfg.Endpoints = c.Endpoints()[old : old+1]
			minority := connect(t, cfg)
			if put(t, minority, 2*time.Second, "other") == nil {
				t.Error("the isolated member took a write")
			}
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			stale, err := minority.Get(ctx, "key", clientv3.WithSerializable())
			must(t, err)
			if stale.Count != 0 {
				t.Error("the majority's write reached the isolated member")
			}

			c.Heal()
			must(t, c.WaitReady(ctx))
			fresh, err := minority.Get(ctx, "key")
			must(t, err)
			if fresh.Count != 1 {
				t.Error("the healed member did not catch up")
			}
		})
	}
}

func TestLinkOutlivesARestartAndDeliversHeldRequests(t *testing.T) {
	t.Parallel()
	c := start(t, cluster.Config{Members: 1})
	link, err := c.Link()
	must(t, err)
	must(t, c.Restart(t.Context(), 0))
	client := connect(t, link.ClientConfig())
	must(t, put(t, client, time.Minute, "first"))

	link.HoldRequests()
	for link.Caught() == 0 {
		if put(t, client, 200*time.Millisecond, "late") == nil {
			t.Fatal("a held request was answered")
		}
	}
	link.Heal()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	late, err := client.Get(ctx, "late")
	must(t, err)
	if late.Count != 1 {
		t.Error("the held request was not delivered")
	}
}

func TestForcedMemberKeepsTheIDAndTheDataBesideTheOthers(t *testing.T) {
	t.Parallel()
	c := start(t, cluster.Config{})
	must(t, put(t, c.Client(), time.Minute, "before"))
	must(t, c.WaitReady(t.Context())) // Every member has applied the put.
	must(t, c.ForceNewCluster(t.Context(), 0))
	must(t, c.WaitReady(t.Context()))

	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	writeAndList := func(member int, key string) *clientv3.GetResponse {
		cfg := c.ClientConfig()
		cfg.Endpoints = cfg.Endpoints[member : member+1]
		client := connect(t, cfg)
		must(t, put(t, client, time.Minute, key))
		all, err := client.Get(ctx, "", clientv3.WithPrefix())
		must(t, err)
		return all
	}
	forced, old := writeAndList(0, "forced"), writeAndList(1, "old")
	if forced.Header.ClusterId != old.Header.ClusterId || forced.Count != 2 || old.Count != 2 {
		t.Errorf("want one ID, and on each side the earlier key and its own; got %v and %v", forced, old)
	}
}
