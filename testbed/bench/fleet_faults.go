package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
)

// A setUp does what must come before the load. The fault that it returns must be called.
type setUp func(context.Context, *trial) (fault, error)

// A fault has two parts. The recovery counts from the end of the first, and is watched while the second runs. The second
// adds its own figures to the outcome, and its context ends if the recovery takes too long.
type fault struct {
	first  func(context.Context) error // may be nil
	beside func(context.Context, *fleetOutcome) error
}

// pause freezes every member.
func pause(length time.Duration) setUp {
	return func(_ context.Context, t *trial) (fault, error) {
		return fault{first: func(ctx context.Context) (err error) {
			for i := range t.cluster.Endpoints() {
				err = errors.Join(err, t.cluster.Freeze(i))
			}
			err = errors.Join(err, sleep(ctx, length))
			for i := range t.cluster.Endpoints() {
				err = errors.Join(err, t.cluster.Resume(i))
			}
			return err
		}}, nil
	}
}

// death kills a process that holds many locks.
func death(locks int) setUp {
	return func(ctx context.Context, t *trial) (fault, error) {
		holder, _, err := startHolder(ctx, holdOrder{Endpoints: t.cluster.Endpoints(), Way: t.way, Locks: locks, TTL: t.config.TTL}, t.log)
		return fault{beside: func(ctx context.Context, o *fleetOutcome) error {
			return t.timeFreeing(ctx, o, locks, holder.Kill)
		}}, err
	}
}

// expire detaches many locks at once, and leaves them to expire together.
func expire(count int) setUp {
	return func(ctx context.Context, t *trial) (fault, error) {
		n, err := t.newNode(ctx, t.way)
		if err != nil {
			return fault{}, err
		}
		locks, err := n.takeMany(ctx, setUpCallers, count)
		return fault{beside: func(ctx context.Context, o *fleetOutcome) error {
			return t.timeFreeing(ctx, o, count, func() error {
				return inParallel(ctx, count, count, func(_ context.Context, i int) error {
					_, err := locks[i].lock.Detach()
					return err
				})
			})
		}}, err
	}
}

// timeFreeing calls abandon, and times the end of the records of takeMany's locks.
func (t *trial) timeFreeing(ctx context.Context, o *fleetOutcome, locks int, abandon func() error) error {
	watchCtx, stop := context.WithCancel(ctx)
	defer stop()
	before, err := t.other.Get(ctx, "/", clientv3.WithPrefix(), clientv3.WithKeysOnly())
	if err != nil {
		return errors.Join(err, abandon())
	}
	o.left = count(before.Kvs, isOneOfMany)
	o.lost += locks - o.left
	deletes := t.other.Watch(watchCtx, "/", clientv3.WithPrefix(), clientv3.WithFilterPut(), clientv3.WithRev(before.Header.Revision+1))
	began := time.Now()
	if err := abandon(); err != nil {
		return err
	}
	for o.left > 0 && ctx.Err() == nil {
		response := <-deletes
		if err := response.Err(); err != nil && ctx.Err() == nil {
			return err
		}
		o.left -= count(response.Events, func(e *clientv3.Event) bool { return isOneOfMany(e.Kv) })
	}
	o.freeAfter = time.Since(began)
	o.note = outOf(locks-o.left, locks) + " free after " + seconds(o.freeAfter)
	return nil
}

// burst has a new process ask for many locks at once, hold them, release them, and exit.
func burst(count int, hold time.Duration) setUp {
	return func(ctx context.Context, t *trial) (fault, error) {
		n, err := t.newNode(ctx, t.way)
		return fault{beside: func(ctx context.Context, o *fleetOutcome) error {
			began := time.Now()
			locks, err := n.takeMany(ctx, count, count)
			o.left, o.note = count-len(locks), outOf(len(locks), count)+" granted in "+seconds(time.Since(began))
			if err != nil {
				fmt.Fprintln(t.log, "a call of the burst failed:", err)
			}
			_ = sleep(ctx, hold) // The locks must be released even if time is up.
			o.lost += endAll(ctx, locks)
			n.exit()
			return t.outlastLeases(ctx)
		}}, err
	}
}

// restart has each caller hold some locks at once before the load. In the fault they are replaced in turn, as in a
// deploy, except for the bystanders among them.
func restart(locksEach int, gap time.Duration) setUp {
	return func(ctx context.Context, t *trial) (fault, error) {
		err := inParallel(ctx, 8, len(t.callers), func(_ context.Context, i int) error {
			var locks []held
			defer func() { endAll(ctx, locks) }()
			for j := range locksEach {
				l, err := t.callers[i].take(ctx, fmt.Sprint("once/", i, "/", j))
				if err != nil {
					return err
				}
				locks = append(locks, l)
			}
			return nil
		})
		return fault{beside: func(ctx context.Context, o *fleetOutcome) error {
			var exits sync.WaitGroup
			defer exits.Wait()
			began, turns := time.Now(), time.NewTicker(gap)
			defer turns.Stop()
			for i := bystanders; i < t.clients; i++ {
				<-turns.C
				successor, err := t.newNode(ctx, t.way)
				if err != nil {
					return err
				}
				old := t.replace(i, successor)
				exits.Go(func() { old.calls.Wait(); old.exit() })
			}
			o.note = whole(t.clients-bystanders) + " restarted in " + seconds(time.Since(began))
			return t.outlastLeases(ctx)
		}}, err
	}
}

// refuse has new processes each ask once for a lock that is held, and exit, as the hosts that share a cron job do.
func refuse(hosts int) setUp {
	return func(ctx context.Context, t *trial) (fault, error) {
		nodes, err := t.connect(ctx, hosts, t.way)
		return fault{beside: func(ctx context.Context, o *fleetOutcome) error {
			before, beforeErr := t.leases(ctx)
			var refused atomic.Int64
			err := inParallel(ctx, hosts, hosts, func(ctx context.Context, i int) error {
				defer nodes[i].exit()
				l, err := nodes[i].take(ctx, standingName(0), etcdlock.WithMaxWait(0))
				if err == nil {
					return errors.Join(errTwoHolders, l.end(ctx))
				}
				if errors.Is(err, etcdlock.ErrHeld) {
					refused.Add(1)
				}
				return nil
			})
			err = errors.Join(err, t.outlastLeases(ctx))
			after, afterErr := t.leases(ctx)
			o.left, o.leasesMade = hosts-int(refused.Load()), after.made-before.made
			o.note = outOf(hosts-o.left, hosts) + " refused, with " + plural(o.leasesMade, "lease")
			return errors.Join(beforeErr, err, afterErr)
		}}, err
	}
}

// contend has many processes each hold one name, and ask for it again at once. A wait that outlasts the contest counts.
func contend(rivals int, hold, length time.Duration) setUp {
	return func(ctx context.Context, t *trial) (fault, error) {
		nodes, err := t.connect(ctx, rivals, t.way)
		return fault{beside: func(ctx context.Context, o *fleetOutcome) error {
			var name occupancy
			waits, ends := make([][]time.Duration, rivals), time.Now().Add(length)
			err := inParallel(ctx, rivals, rivals, func(ctx context.Context, i int) error {
				for asked := time.Now(); asked.Before(ends); asked = time.Now() {
					l, err := nodes[i].take(ctx, "hot")
					if waits[i] = append(waits[i], time.Since(asked)); err != nil {
						return err
					}
					if err := errors.Join(name.occupy(hold), l.end(ctx)); err != nil {
						return err
					}
				}
				return nil
			})
			all := slices.Concat(waits...)
			o.worstWait, o.contest = quantile(all, 1), length
			o.note = plural(len(all), "turn") + "; worst wait " + seconds(o.worstWait)
			return err
		}}, err
	}
}

// outlastLeases waits until the leases of processes that have exited are due to have ended.
func (t *trial) outlastLeases(ctx context.Context) error { return sleep(ctx, t.ttl()+expirySlack) }

func standingName(i int) string { return "standing/" + strconv.Itoa(i) }
