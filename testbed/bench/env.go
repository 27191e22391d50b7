package main

import (
	"cmp"
	"context"
	"errors"
	"io"
	"math"
	"os"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/api/v3/version"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"

	"github.com/etcdlock/etcdlock/testbed/cluster"
)

// patience bounds each wait for something that should take moments.
const patience = 2 * time.Minute

// env is what a part runs against and reports to.
type env struct {
	settings
	command  string
	out, log io.Writer // the report, and progress
	cluster  *cluster.Cluster
}

// start starts etcd, and opens the report with what a reader needs to repeat it.
func (e *env) start(ctx context.Context) (err error) {
	cfg := cluster.Config{Version: cluster.Version(e.version), Members: e.members}
	if e.cluster, err = cluster.Start(ctx, cfg); err != nil {
		return err
	}
	e.introduce()
	e.printf("- etcd %s: %s on loopback, fsync on. Client %s, %s.\n",
		e.version, plural(e.members, "member"), version.Version, runtime.Version())
	return nil
}

func (e *env) introduce() {
	e.printf("`%s`\n\n", strings.TrimSpace("go run ./bench "+e.command))
	e.printf("- Machine: %d cores of %s, %.1f GiB, %s/%s, shared by the clients and etcd; load average %s at the start.\n",
		runtime.NumCPU(), procField("/proc/cpuinfo", `model name\s*: (.*)`), procKiB("/proc/meminfo", "MemTotal")/mib,
		runtime.GOOS, runtime.GOARCH, procField("/proc/loadavg", `(\S+)`))
}

// tidy removes what one measurement left in etcd, so that the next does not pay for it.
func (e *env) tidy(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	etcd := e.cluster.Client()
	// The write comes first, so that there is always a new revision to compact.
	if _, err := etcd.Put(ctx, "/tidy", ""); err != nil {
		return err
	}
	list, err := etcd.Leases(ctx)
	if err != nil {
		return err
	}
	err = inParallel(ctx, 64, len(list.Leases), func(ctx context.Context, i int) error {
		_, err := etcd.Revoke(ctx, list.Leases[i].ID)
		if errors.Is(err, rpctypes.ErrLeaseNotFound) {
			return nil
		}
		return err
	})
	if err != nil {
		return err
	}
	deleted, err := etcd.Delete(ctx, "/", clientv3.WithPrefix())
	if err != nil {
		return err
	}
	_, err = etcd.Compact(ctx, deleted.Header.Revision, clientv3.WithCompactPhysical())
	runtime.GC()
	return err
}

// inParallel calls do once for each number below n, on that many callers, and stops at the first error.
func inParallel(ctx context.Context, callers, n int, do func(context.Context, int) error) error {
	var next atomic.Int64
	group, ctx := errgroup.WithContext(ctx)
	for range callers {
		group.Go(func() error {
			for i := int(next.Add(1)) - 1; i < n; i = int(next.Add(1)) - 1 {
				if err := cmp.Or(ctx.Err(), do(ctx, i)); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return group.Wait()
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(d):
		return nil
	}
}

func procField(path, pattern string) string {
	text, _ := os.ReadFile(path) // an unreadable file matches nothing
	if match := regexp.MustCompile(pattern).FindSubmatch(text); match != nil {
		return string(match[1])
	}
	return "unknown"
}

// procKiB returns NaN for a field that is not there.
func procKiB(path, field string) float64 {
	n, err := strconv.ParseFloat(procField(path, field+`:\s*(\d+) kB`), 64)
	if err != nil {
		return math.NaN()
	}
	return n
}

// liveBytes is the heap and the stacks that are in use after a collection.
func liveBytes() (heap, stacks float64) {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc), float64(stats.StackInuse)
}
