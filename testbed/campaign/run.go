package main

import (
	"context"
	"errors"
	"fmt"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"

	"github.com/etcdlock/etcdlock/testbed/campaign/check"
	"github.com/etcdlock/etcdlock/testbed/campaign/history"
	"github.com/etcdlock/etcdlock/testbed/campaign/observer"
	"github.com/etcdlock/etcdlock/testbed/campaign/resource"
	"github.com/etcdlock/etcdlock/testbed/campaign/schedule"
	"github.com/etcdlock/etcdlock/testbed/campaign/workload"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

const workerCount = 5

// A run is a plan under way.
type run struct {
	plan
	dir      string
	program  string // the worker's
	log      *history.Log
	cluster  *cluster.Cluster
	observer *observer.Observer
	resource *resource.Resource
	server   *httptest.Server // of the resource
	slots    []*slot
	findings check.Report // what the history alone would not show
}

// execute carries out a plan, and checks it. Real timing may keep a defect from showing in one run, so it gets more.
func execute(ctx context.Context, p plan, program string, opts options) result {
	const maxTries = 8
	for try := 1; ; try++ {
		res := executeOnce(ctx, p, program, opts)
		if res.tries = try; !res.missed() || try == maxTries {
			return res
		}
		if !opts.keep {
			if res.err = os.RemoveAll(res.kept); res.err != nil {
				return res
			}
		}
		p.seed++
	}
}

func executeOnce(ctx context.Context, p plan, program string, opts options) result {
	res := result{plan: p, faults: map[schedule.Kind]int{}}
	dir, err := os.MkdirTemp(opts.out, p.String()+"-")
	if err != nil {
		res.err = err
		return res
	}
	r := &run{plan: p, dir: dir, program: program}
	res.err = r.perform(ctx)
	events, err := history.Read(dir)
	if res.err = errors.Join(res.err, err); res.err == nil {
		res.Report = check.Run(events, check.Config{
			TTL: p.profile.ttl, MinUpdates: int(p.length.Seconds()), Timeout: time.Minute, PictureDir: dir,
		})
	}
	res.Failures = append(res.Failures, r.findings.Failures...)
	for _, e := range events {
		if e.Kind == history.Fault {
			kind, _, _ := strings.Cut(e.Detail, " ")
			res.faults[schedule.Kind(kind)]++
		}
	}
	if res.passed() && !opts.keep {
		res.err = os.RemoveAll(dir)
		return res
	}
	res.kept = dir
	var failures []byte
	if res.err != nil {
		failures = fmt.Appendf(failures, "broke down: %v\n", res.err)
	}
	for _, f := range res.Failures {
		failures = fmt.Appendf(failures, "%s: %s\n", f.Rule, f.Detail)
	}
	res.err = errors.Join(res.err, os.WriteFile(filepath.Join(dir, "failures.txt"), failures, 0o644))
	return res
}

func (r *run) perform(ctx context.Context) (err error) {
	closing := func(f func() error) { err = errors.Join(err, f()) }
	if r.log, err = history.Create(r.dir, "campaign"); err != nil {
		return err
	}
	defer closing(r.log.Close)
	r.cluster, err = cluster.Start(ctx, cluster.Config{
		Version: r.version, Members: members, Partitionable: true, Slowable: true, Flags: []string{cheapLogins},
	})
	if err != nil {
		return err
	}
	defer closing(r.closeCluster)
	cfg := r.cluster.ClientConfig()
	if r.passwords {
		if err := enablePasswords(ctx, r.cluster.Client()); err != nil {
			return err
		}
		cfg.Username, cfg.Password = root, password
	}
	direct, err := dialMembers(cfg)
	for _, member := range direct {
		defer member.Close()
	}
	if err != nil {
		return err
	}
	r.observer = observer.Start(direct, r.log)
	defer closing(r.observer.Close)
	r.resource = resource.New(r.log, !r.unfenced)
	r.server = httptest.NewServer(r.resource)
	defer r.server.Close()
	defer closing(r.killWorkers)
	if err := r.startWorkers(); err != nil {
		return err
	}
	if err := r.injectAll(ctx); err != nil {
		return err
	}
	return r.settle(ctx)
}

// dialMembers returns a client for each member, which is back as soon as its member is.
func dialMembers(cfg clientv3.Config) ([]*clientv3.Client, error) {
	redial := backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1, MaxDelay: 100 * time.Millisecond}
	cfg.DialOptions = append(cfg.DialOptions,
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: redial, MinConnectTimeout: time.Minute}))
	var clients []*clientv3.Client
	for _, endpoint := range cfg.Endpoints {
		one := cfg
		one.Endpoints = []string{endpoint}
		client, err := clientv3.New(one)
		if err != nil {
			return clients, err
		}
		clients = append(clients, client)
	}
	return clients, nil
}

func (r *run) closeCluster() error {
	logs := r.cluster.KeepLogs()
	return errors.Join(r.cluster.Close(), os.CopyFS(filepath.Join(r.dir, "etcd"), os.DirFS(logs)), os.RemoveAll(logs))
}

// injectAll returns when the run's time is up, and every fault is healed.
func (r *run) injectAll(ctx context.Context) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	start := time.Now()
	var lanes sync.WaitGroup
	for _, lane := range schedule.New(uint64(r.seed), r.profile.lanes, r.length, r.profile.ttl) {
		lanes.Go(func() {
			for _, f := range lane {
				if !sleep(ctx, f.At-time.Since(start)) {
					return
				}
				if err := r.inject(ctx, f); err != nil {
					fail(fmt.Errorf("%s at %v: %w", f.Kind, f.At, err))
				}
			}
		})
	}
	sleep(ctx, r.length)
	lanes.Wait()
	return context.Cause(ctx)
}

// settle checks the healed system, and ends the workers.
func (r *run) settle(ctx context.Context) error {
	if err := r.cluster.WaitReady(ctx); err != nil {
		return err
	}
	// Time for a dead worker's lease, a long hold, an election's extension, and gRPC's wait before it dials again.
	patience := 3*r.profile.ttl + 30*time.Second
	healed := r.log.Now()
	if len(r.mustBreak) == 0 {
		r.expect(ctx, patience, func(context.Context) error {
			names, workers := r.resource.WrittenSince(healed, workload.BusyNames())
			if names < len(workload.BusyNames()) || workers < workerCount {
				return fmt.Errorf("only %d busy names were updated, and only %d workers updated", names, workers)
			}
			return nil
		})
	}
	if err := r.drainWorkers(ctx, patience); err != nil {
		return err
	}
	if len(r.mustBreak) == 0 {
		r.expect(ctx, patience, func(ctx context.Context) error { return r.observer.Ask(ctx, observer.Records) })
	}
	if err := r.stopWorkers(ctx, patience); err != nil {
		return err
	}
	// No lease is renewed any more. The rest is for an election's extension, and the pace at which etcd ends them.
	r.expect(ctx, 2*r.profile.ttl+5*time.Second, func(ctx context.Context) error {
		return r.observer.Ask(ctx, r.observer.Leftovers)
	})
	return nil
}

// expect fails the run unless condition returns nil in time.
func (r *run) expect(ctx context.Context, patience time.Duration, condition func(context.Context) error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for err := condition(ctx); err != nil; err = condition(ctx) {
		if !sleep(ctx, 100*time.Millisecond) {
			r.findings.Failf(check.Recovery, "after %v: %v", patience, err)
			return
		}
	}
}

// sleep reports whether ctx lasted.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err() == nil
}
