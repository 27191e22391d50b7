package cluster_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/etcdlock/etcdlock/testbed/cluster"
)

// quickSyncs is how many commits of the log and of the database have taken at most 64 ms, and how many there were.
func quickSyncs(t *testing.T, c *cluster.Cluster) (quick, all [2]float64) {
	t.Helper()
	for i, name := range []string{"etcd_disk_wal_fsync_duration_seconds", "etcd_disk_backend_commit_duration_seconds"} {
		var err error
		quick[i], err = c.Metric(t.Context(), 0, name+"_bucket", `le="0.064"`)
		must(t, err)
		all[i], err = c.Metric(t.Context(), 0, name+"_count")
		must(t, err)
	}
	return quick, all
}

// endLease makes etcd commit both its log and its database.
func endLease(t *testing.T, c *cluster.Cluster) {
	t.Helper()
	lease, err := c.Client().Grant(t.Context(), 60)
	must(t, err)
	_, err = c.Client().Revoke(t.Context(), lease.ID)
	must(t, err)
}

func TestSlowDiskDelaysEveryCommitUntilSwitchedOff(t *testing.T) {
	t.Parallel()
	for _, version := range cluster.Versions() {
		t.Run(string(version), func(t *testing.T) {
			t.Parallel()
			c := start(t, cluster.Config{Version: version, Members: 1, Slowable: true})
			must(t, c.SlowDisk(70*time.Millisecond))
			wantSlow := func() {
				endLease(t, c) // so that no commit from before the change is under way
				quickBefore, allBefore := quickSyncs(t, c)
				endLease(t, c)
				if quick, all := quickSyncs(t, c); quick != quickBefore || all[0] == allBefore[0] || all[1] == allBefore[1] {
					t.Fatalf("quick commits went from %v of %v to %v of %v", quickBefore, allBefore, quick, all)
				}
			}
			wantSlow()
			must(t, c.Restart(t.Context(), 0))
			must(t, c.WaitReady(t.Context()))
			wantSlow()

			must(t, c.SlowDisk(0, 0))
			before, _ := quickSyncs(t, c)
			for range 100 {
				endLease(t, c)
				if quick, _ := quickSyncs(t, c); quick[0] > before[0] && quick[1] > before[1] {
					return
				}
			}
			t.Error("the disk stayed slow")
		})
	}
}

func children(t *testing.T) (pids []string) {
	t.Helper()
	paths, err := filepath.Glob("/proc/[0-9]*/stat")
	must(t, err)
	self, err := os.Readlink("/proc/self")
	must(t, err)
	for _, path := range paths {
		stat, _ := os.ReadFile(path) // the process may have gone
		fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))
		if len(fields) > 1 && fields[1] == self {
			pids = append(pids, filepath.Base(filepath.Dir(path)))
		}
	}
	return pids
}

// It counts this process's children, so it cannot run beside other tests.
func TestFaultsReachAMemberOnASlowDiskAndLeaveNoProcess(t *testing.T) {
	c := start(t, cluster.Config{Members: 1, Slowable: true})
	must(t, c.SlowDisk(20*time.Millisecond))
	must(t, c.Freeze(0))
	if put(t, c.Client(), 500*time.Millisecond, "frozen") == nil {
		t.Error("a frozen member took a write")
	}
	must(t, c.Resume(0))
	must(t, put(t, c.Client(), time.Minute, "resumed"))
	for name, end := range map[string]func(int) error{"Kill": c.Kill, "Stop": c.Stop} {
		must(t, c.Restart(t.Context(), 0))
		must(t, c.WaitReady(t.Context()))
		if pids := children(t); len(pids) != 2 {
			t.Errorf("want etcd and its supervisor, got %v", pids)
		}
		must(t, end(0))
		if pids := children(t); len(pids) != 0 {
			t.Errorf("%s left %v", name, pids)
		}
	}
}

func TestSlowDiskMustBeAskedForAtTheStart(t *testing.T) {
	t.Parallel()
	if err := start(t, cluster.Config{Members: 1}).SlowDisk(time.Millisecond); err == nil {
		t.Error("SlowDisk had no effect, and did not say so")
	}
}
