package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

const (
	bystanders   = 10 // callers that also hold a lock throughout, and as many idle processes that do
	callHold     = 20 * time.Millisecond
	callTimeout  = 10 * time.Second
	writeRate    = 10 // of the other user
	writeTimeout = 5 * time.Second
	expirySlack  = 2 * time.Second // for etcd to notice that a lease has run out
	leastWarmUp  = 2 * time.Second
	leastNormal  = 3 * time.Second // fewer normal seconds at the end are no recovery
)

// A trial is one row, on a new cluster.
type trial struct {
	fleetRow
	config etcdlock.Config
	log    io.Writer

	cluster       *cluster.Cluster
	conn          clientv3.Config
	other         *clientv3.Client // of a user who takes no locks
	calls, writes stream

	mu             sync.Mutex
	nodes, callers []*node
}

func (t *trial) ttl() time.Duration { return ttlOf(t.config) }

func (t *trial) run(ctx context.Context, cfg cluster.Config, profile string) (o fleetOutcome, err error) {
	ctx, cancel := context.WithTimeout(ctx, t.steady+t.recovery+2*t.ttl()+2*patience)
	defer cancel()
	defer func() { err = errors.Join(err, t.stop()) }()
	if err := t.start(ctx, cfg); err != nil {
		return o, err
	}
	if t.callers, err = t.connect(ctx, t.clients, t.way); err != nil {
		return o, err
	}
	standing, err := t.takeStanding(ctx)
	defer func() {
		ctx, cancel := context.WithTimeout(ctx, writeTimeout)
		defer cancel()
		o.lost += endAll(ctx, standing)
	}()
	var f fault
	if err == nil && t.fault != nil {
		f, err = t.fault(ctx, t)
	}
	if err != nil {
		return o, err
	}
	runtime.GC()
	err = profiled(profile, func() (err error) {
		o, err = t.play(ctx, f)
		return err
	})
	return o, err
}

// takeStanding takes the bystanders' locks. Where nothing is compared, half of the idle bystanders are Mutex's sessions.
func (t *trial) takeStanding(ctx context.Context) (standing []held, _ error) {
	holders := slices.Clone(t.callers[:min(bystanders, len(t.callers))])
	for i := range bystanders {
		w := t.way
		if t.mutex == notCompared && i%2 == 1 {
			w = byMutex
		}
		n, err := t.newNode(ctx, w)
		if err != nil {
			return nil, err
		}
		holders = append(holders, n)
	}
	for i, n := range holders {
		l, err := n.take(ctx, standingName(i))
		if err != nil {
			return standing, err
		}
		standing = append(standing, l)
	}
	return standing, nil
}

// play runs the load through the warm-up, the steady time, the fault and the recovery.
func (t *trial) play(ctx context.Context, f fault) (fleetOutcome, error) {
	o := fleetOutcome{scenario: t.scenario, ttl: t.ttl()}
	var flows sync.WaitGroup
	stop, began := make(chan struct{}), time.Now()
	flows.Go(func() { t.calls.flow(stop, t.rate, func(i int) (time.Duration, error) { return t.call(ctx, i) }) })
	flows.Go(func() { t.writes.flow(stop, writeRate, func(int) (time.Duration, error) { return t.write(ctx) }) })

	warmErr := sleep(ctx, max(leastWarmUp, time.Second+time.Duration(t.clients)*time.Second/time.Duration(t.rate)))
	before, beforeErr := t.leases(ctx)
	warm := time.Now()
	steadyErr := sleep(ctx, t.steady)
	untouched := time.Now().Add(-min(mostQuick, t.steady/2)) // the fault may catch later calls
	t.calls.quick = quickLimit(durations(t.calls.between(warm, untouched)))
	o.quick = t.calls.quick
	over, seen, faultErr := t.strike(ctx, f, &o)
	ended := time.Now()
	after, afterErr := t.leases(ctx)
	o.leaseEnds = float64(after.ended-before.ended) / time.Since(warm).Seconds()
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
	o.timeline = fmt.Sprintf("p90 by second, ms: %s | %s", t.calls.timeline(began, over), t.calls.timeline(over, ended))
	if i := slices.IndexFunc(calls, arrival.failed); i >= 0 {
		o.timeline += fmt.Sprintf("; first failure: %q", calls[i].err)
	}
	if t.detach {
		o.note = fmt.Sprintf("%s made, counting one for each of %d Clients", plural(after.made, "lease"), t.clients+bystanders)
	}
	return o, errors.Join(warmErr, beforeErr, steadyErr, faultErr, afterErr)
}

// strike returns the moment from which the recovery counts, and for how many seconds it then watched. Calls must stay
// normal for a whole lease, since leases that were dropped in the trouble end only then, and can bring it back.
func (t *trial) strike(ctx context.Context, f fault, o *fleetOutcome) (over time.Time, seen int, err error) {
	if t.fault == nil {
		return time.Now(), 0, nil
	}
	if f.first != nil {
		err = f.first(ctx)
	}
	over, settle, done := time.Now(), t.ttl()+expirySlack, make(chan struct{})
	besideCtx, cancel := context.WithCancelCause(ctx)
	go func() {
		defer close(done)
		if f.beside != nil {
			err = errors.Join(err, f.beside(besideCtx, o))
		}
	}()
	seen = t.calls.awaitNormal(ctx, over, settle, t.recovery+settle, done)
	cancel(fmt.Errorf("the fault was not over after %d s", seen))
	<-done
	return over, seen, err
}

// call takes a new name, and returns the time to acquire and release it.
func (t *trial) call(ctx context.Context, i int) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	n := t.enter(i)
	defer n.calls.Done()
	take := n.take
	if t.detach {
		take = n.takeDetached
	}
	began := time.Now()
	l, err := take(ctx, lockName(i))
	acquire := time.Since(began)
	if err != nil {
		return acquire, err
	}
	time.Sleep(callHold)
	began = time.Now()
	err = l.end(ctx)
	return acquire + time.Since(began), err
}

// enter chooses the caller of the ith call, and counts the call there. The warm-up reaches each caller in turn.
func (t *trial) enter(i int) *node {
	t.mu.Lock()
	defer t.mu.Unlock()
	if i >= len(t.callers) {
		i = rand.N(len(t.callers))
	}
	t.callers[i].calls.Add(1)
	return t.callers[i]
}

// replace gives a caller's later calls to its successor.
func (t *trial) replace(i int, successor *node) (old *node) {
	t.mu.Lock()
	defer t.mu.Unlock()
	old, t.callers[i] = t.callers[i], successor
	return old
}

func (t *trial) write(ctx context.Context) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	began := time.Now()
	_, err := t.other.Put(ctx, "/other", "")
	return time.Since(began), err
}
