package cluster_test

import (
	"context"
	"os"
	"path/filepath"
	"testing"
	"time"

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

func TestEachVersionIsWhatItSays(t *testing.T) {
	t.Parallel()
	for _, version := range cluster.Versions() {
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
