package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"google.golang.org/grpc"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

// A rareOutcome is what the second acquire of each way cost, a gap after its first.
type rareOutcome struct {
	gap       time.Duration
	callers   []*rareCaller
	leaseEnds float64 // of all callers, from the start
}

type rareCaller struct {
	*node
	requests   requestLog
	roundTrips int
	took       time.Duration
}

func (f *fleet) playRare(ctx context.Context, cfg cluster.Config) (o rareOutcome, err error) {
	ctx, cancel := context.WithTimeout(ctx, f.rareGap+patience)
	defer cancel()
	c, err := startSlow(ctx, cfg, f.delay)
	if err != nil {
		return o, err
	}
	defer func() { err = errors.Join(err, c.Close()) }()
	o.gap = f.rareGap
	for _, w := range []way{byMutex, byAcquire, byDo} {
		if w == byMutex && f.oursOnly {
			continue
		}
		caller, conn := new(rareCaller), c.ClientConfig()
		conn.DialOptions = []grpc.DialOption{grpc.WithChainUnaryInterceptor(caller.requests.intercept)}
		if caller.node, err = newNode(ctx, conn, w, etcdlock.Config{Prefix: "/rare", TTL: f.ttl}); err != nil {
			return o, err
		}
		defer caller.close()
		o.callers = append(o.callers, caller)
	}
	for _, wait := range []time.Duration{0, f.rareGap} {
		if err := sleep(ctx, wait); err != nil {
			return o, err
		}
		for _, caller := range o.callers {
			if err := caller.call(ctx); err != nil {
				return o, err
			}
		}
	}
	o.leaseEnds, err = leaseEnds(ctx, c)
	return o, err
}

func (c *rareCaller) call(ctx context.Context) error {
	began := time.Now()
	l, err := c.take(ctx, string(c.way))
	if err != nil {
		return err
	}
	c.took, c.roundTrips = time.Since(began), c.requests.roundTrips(began)
	return l.end(ctx)
}

func (o rareOutcome) report(e *env) (faults error) {
	e.header(fmt.Sprintf("An acquire after %v", o.gap), "Round trips", "ms", "Lease ends, of all these", "Result")
	for _, c := range o.callers {
		id, result := rareRow+"-"+string(c.way), ""
		if c.way != byMutex {
			met := c.roundTrips == 1 && o.leaseEnds == 0
			if result = verdict(met); !met {
				faults = errors.Join(faults, fmt.Errorf("%s %w: one round trip, and no lease ends", id, errMissed))
			}
		}
		e.row(id, whole(c.roundTrips), fixed(1000*c.took.Seconds(), 1), whole(o.leaseEnds), result)
	}
	return faults
}

// A requestLog has the times of a connection's unary calls, in the order of their ends.
type requestLog struct {
	mu       sync.Mutex
	requests []request
}

type request struct{ sent, answered time.Time }

func (l *requestLog) intercept(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn,
	invoke grpc.UnaryInvoker, opts ...grpc.CallOption,
) error {
	sent := time.Now()
	err := invoke(ctx, method, req, reply, conn, opts...)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.requests = append(l.requests, request{sent, time.Now()})
	return err
}

// roundTrips is the longest series of requests since then in which each was sent after the answer to the last. A hedged
// request, or a renewal at the same moment, therefore adds nothing.
func (l *requestLog) roundTrips(since time.Time) (n int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, r := range l.requests {
		if !r.sent.Before(since) {
			n, since = n+1, r.answered
		}
	}
	return n
}
