package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

const (
	bystanders   = 10 // idle processes that hold a lock, and as many again among the callers
	writeRate    = 10 // of the other user
	writeTimeout = 5 * time.Second
	expirySlack  = 2 * time.Second // for etcd to notice that a lease has run out
	leastWarmUp  = 2 * time.Second
	leastNormal  = 3 * time.Second // fewer normal seconds at the end are no recovery
)

// A trial is one way through one scenario, on a new cluster.
type trial struct {
	*fleet
	scenario
	way way
	log io.Writer

	cluster       *cluster.Cluster
	calls, writes stream

	mu    sync.Mutex
	nodes []*node
}

func (t *trial) run(ctx context.Context, cfg cluster.Config, profile string) (o fleetOutcome, err error) {
	ctx, cancel := context.WithTimeout(ctx, 3*t.steady+t.pause+t.recovery+2*t.ttl+2*patience)
	defer cancel()
	if t.cluster, err = startSlow(ctx, cfg, t.diskDelay()); err != nil {
		return o, err
	}
	defer func() {
		closeAll(t.nodes)
		err = errors.Join(err, t.cluster.Close())
	}()
	callers, err := t.connect(ctx, t.clients, "/fleet")
	if err != nil {
		return o, err
	}
	idle, err := t.connect(ctx, bystanders, "/fleet")
	if err != nil {
		return o, err
	}
	var standing []held
	defer func() {
		ctx, cancel := context.WithTimeout(ctx, writeTimeout)
		defer cancel()
		o.lost += endAll(ctx, standing)
	}()
	for i, n := range slices.Concat(idle, callers[:min(bystanders, len(callers))]) {
		l, err := n.take(ctx, "standing/"+strconv.Itoa(i))
		if err != nil {
			return o, err
		}
		standing = append(standing, l)
	}
	strike, err := t.prepareFault(ctx)
	if err != nil {
		return o, err
	}
	runtime.GC()
	err = profiled(profile, func() (err error) {
		o, err = t.play(ctx, callers, strike)
		return err
	})
	return o, err
}

func (t *trial) diskDelay() time.Duration {
	if t.waiters > 0 {
		return 0
	}
	return t.delay
}

func startSlow(ctx context.Context, cfg cluster.Config, delay time.Duration) (*cluster.Cluster, error) {
	c, err := cluster.Start(ctx, cfg)
	if err != nil {
		return nil, err
	}
	if err := c.SlowDisk(delay); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

func (t *trial) connect(ctx context.Context, count int, prefix string) ([]*node, error) {
	nodes := make([]*node, count)
	return nodes, inParallel(ctx, 16, count, func(ctx context.Context, i int) (err error) {
		nodes[i], err = newNode(ctx, t.cluster.ClientConfig(), t.way, etcdlock.Config{Prefix: prefix, TTL: t.ttl})
		if err == nil {
			t.mu.Lock()
			defer t.mu.Unlock()
			t.nodes = append(t.nodes, nodes[i])
		}
		return err
	})
}

func closeAll(nodes []*node) {
	var group sync.WaitGroup
	for _, n := range nodes {
		group.Go(n.close)
	}
	group.Wait()
}

// play runs the load through the warm-up, the steady time, the fault and the recovery.
func (t *trial) play(ctx context.Context, callers []*node, strike fault) (fleetOutcome, error) {
	o := fleetOutcome{scenario: t.scenario, ttl: t.ttl}
	var flows sync.WaitGroup
	stop, began := make(chan struct{}), time.Now()
	flows.Go(func() {
		t.calls.flow(stop, t.rate, func(i int) (time.Duration, error) {
			if i < len(callers) { // the warm-up reaches everyone
				return t.call(ctx, callers[i], i)
			}
			return t.call(ctx, callers[rand.N(len(callers))], i)
		})
	})
	flows.Go(func() { t.writes.flow(stop, writeRate, func(int) (time.Duration, error) { return t.write(ctx) }) })

	steady := t.steady
	if t.faultless() {
		steady *= 3
	}
	warmErr := sleep(ctx, max(leastWarmUp, time.Second+time.Duration(t.clients)*time.Second/time.Duration(t.rate)))
	endsBefore, beforeErr := leaseEnds(ctx, t.cluster)
	warm := time.Now()
	steadyErr := sleep(ctx, steady)
	untouched := time.Now().Add(-min(mostQuick, steady/2)) // the fault may catch later calls
	t.calls.quick = quickLimit(durations(t.calls.between(warm, untouched)))
	o.quick = t.calls.quick
	over, seen, faultErr := strike(&o)
	ended := time.Now()
	endsAfter, afterErr := leaseEnds(ctx, t.cluster)
	o.leaseEnds = (endsAfter - endsBefore) / time.Since(warm).Seconds()
	close(stop)
	flows.Wait()

	calls, writes := t.calls.between(began, time.Now()), t.writes.between(began, time.Now())
	o.calls, o.failed = len(calls), count(calls, arrival.failed)
	o.lost += count(calls, func(a arrival) bool { return isLoss(a.err) })
	o.writes, o.failedWrites, o.worstWrite = len(writes), count(writes, arrival.failed), quantile(durations(writes), 1)
	o.latencies = durations(t.calls.between(warm, untouched))
	o.normalAfter = t.calls.normalSince(over, seen)
	if seen > 0 && time.Duration(seen)*time.Second-o.normalAfter < leastNormal {
		o.normalAfter = never
	}
	for n := range int(ended.Sub(warm) / time.Second) {
		o.deciles = append(o.deciles, quantile(durations(t.calls.second(warm, n)), normalShare))
	}
	o.timeline = fmt.Sprintf("p90 by second, ms: %s | %s",
		t.calls.timeline(began, over), t.calls.timeline(over, ended))
	if i := slices.IndexFunc(calls, arrival.failed); i >= 0 {
		o.timeline += fmt.Sprintf("; first failure: %q", calls[i].err)
	}
	return o, errors.Join(warmErr, beforeErr, steadyErr, faultErr, afterErr)
}

// call takes a new name, and returns the time to acquire and release it.
func (t *trial) call(ctx context.Context, n *node, i int) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, t.timeout)
	defer cancel()
	began := time.Now()
	l, err := n.take(ctx, lockName(i))
	acquire := time.Since(began)
	if err != nil {
		return acquire, err
	}
	time.Sleep(t.hold)
	began = time.Now()
	err = l.end(ctx)
	return acquire + time.Since(began), err
}

func (t *trial) write(ctx context.Context) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	began := time.Now()
	_, err := t.cluster.Client().Put(ctx, "/other", "")
	return time.Since(began), err
}

// leaseEnds counts revocations and expiries so far, on the member that has applied the most.
func leaseEnds(ctx context.Context, c *cluster.Cluster) (ends float64, _ error) {
	for i := range c.Endpoints() {
		n, err := c.Metric(ctx, i, "etcd_debugging_lease_revoked_total")
		if err != nil {
			return 0, err
		}
		ends = max(ends, n)
	}
	return ends, nil
}
