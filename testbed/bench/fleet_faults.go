package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"
)

// A fault strikes, waits for the recovery, and adds its own figures to the outcome. It returns the moment from which
// the recovery counts, and for how many seconds it then watched.
type fault func(*fleetOutcome) (over time.Time, seen int, err error)

// prepareFault does what must come before the load. The fault that it returns must be called.
func (t *trial) prepareFault(ctx context.Context) (fault, error) {
	switch {
	case t.pause > 0:
		return func(*fleetOutcome) (time.Time, int, error) { return t.pauseEtcd(ctx) }, nil
	case t.dying > 0:
		return t.prepareDeath(ctx)
	case t.waiters > 0:
		return t.prepareWaiters(ctx)
	}
	return func(*fleetOutcome) (time.Time, int, error) { return time.Now(), 0, nil }, nil
}

// watch runs the rest of a fault beside the recovery. Calls must stay normal for a whole lease, since leases that were
// dropped in the trouble end only then, and can bring it back.
func (t *trial) watch(ctx context.Context, rest func(context.Context)) (over time.Time, seen int) {
	over, settle, done := time.Now(), t.ttl+expirySlack, make(chan struct{})
	restCtx, cancel := context.WithCancel(ctx)
	go func() {
		defer close(done)
		rest(restCtx)
	}()
	seen = t.calls.awaitNormal(ctx, over, settle, t.recovery+settle, done)
	cancel()
	<-done
	return over, seen
}

func (t *trial) pauseEtcd(ctx context.Context) (over time.Time, seen int, err error) {
	for i := range t.cluster.Endpoints() {
		err = errors.Join(err, t.cluster.Freeze(i))
	}
	err = errors.Join(err, sleep(ctx, t.pause))
	for i := range t.cluster.Endpoints() {
		err = errors.Join(err, t.cluster.Resume(i))
	}
	over, seen = t.watch(ctx, func(context.Context) {})
	return over, seen, err
}

func (t *trial) prepareDeath(ctx context.Context) (fault, error) {
	order := holdOrder{Endpoints: t.cluster.Endpoints(), Way: t.way, Locks: t.dying, TTL: t.ttl}
	holder, _, err := startHolder(ctx, order, t.log)
	return func(o *fleetOutcome) (over time.Time, seen int, err error) {
		over, seen = t.watch(ctx, func(ctx context.Context) {
			began := time.Now()
			records, freed, killErr := killHolder(ctx, t.cluster.Client(), holder)
			o.lost += t.dying - records
			o.left, o.doneAfter = records-len(freed), quantile(freed, 1)
			if o.left > 0 && ctx.Err() != nil {
				o.doneAfter = time.Since(began)
			} else {
				err = killErr
			}
		})
		return over, seen, err
	}, err
}

// prepareWaiters has one process hold every name. In the fault another waits for each, and after half a TTL the first
// releases them all at once.
func (t *trial) prepareWaiters(ctx context.Context) (fault, error) {
	nodes, err := t.connect(ctx, 2, "/waiters")
	if err != nil {
		return nil, err
	}
	locks, err := nodes[0].takeMany(ctx, t.waiters)
	if err != nil {
		nodes[0].close()
		endAll(ctx, locks)
		return nil, fmt.Errorf("after %s: %w", plural(len(locks), "lock"), err)
	}
	return func(o *fleetOutcome) (over time.Time, seen int, err error) {
		waitCtx, giveUp := context.WithCancel(ctx)
		defer giveUp()
		var waiters sync.WaitGroup
		errs := make([]error, t.waiters)
		for i := range errs {
			waiters.Go(func() {
				var l held
				if l, errs[i] = nodes[1].take(waitCtx, lockName(i)); errs[i] == nil {
					errs[i] = l.end(waitCtx)
				}
			})
		}
		err = sleep(ctx, t.ttl/2)
		over, seen = t.watch(ctx, func(ctx context.Context) {
			defer context.AfterFunc(ctx, giveUp)()
			began := time.Now()
			o.lost += endAll(ctx, locks)
			waiters.Wait()
			o.doneAfter = time.Since(began)
		})
		failures := slices.DeleteFunc(errs, func(err error) bool { return err == nil })
		if o.left, o.lost = len(failures), o.lost+count(failures, isLoss); o.left > 0 {
			fmt.Fprintln(t.log, "a waiter failed:", failures[0])
		}
		return over, seen, err
	}, nil
}
