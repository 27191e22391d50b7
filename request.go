package etcdlock

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v4"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"
)

// requestTimeout is how long a request may go unanswered before etcd counts as unavailable.
const requestTimeout = 5 * time.Second

var errNoAnswer = fmt.Errorf("%w: no answer", ErrUnavailable)

// patience is how long an attempt runs before it gets company.
func (c *Client) patience() time.Duration { return min(300*time.Millisecond, c.cfg.TTL/10) }

// whenDoneOrSlow runs next once: when done is called, or when the Client's patience is up. It lets others take turns
// behind a request without hanging with it.
func (c *Client) whenDoneOrSlow(next func()) (done func()) {
	timer := time.AfterFunc(c.patience(), next)
	return func() {
		if timer.Stop() {
			next()
		}
	}
}

// ask makes one request to etcd, and returns the first answer or lasting error. An attempt that fails in passing is
// made again. One that is slow, as a third are when one member of three is frozen, is joined by another: cancelling
// it instead would never succeed on a slow link. So etcd may apply the request more than once, and after ask returns.
//
// The time since began, spent waiting for a turn, counts only while etcd was silent. So a burst is served in order, and
// in an outage a whole queue gives up together.
func ask[T any](ctx context.Context, c *Client, began int64, attempt func(context.Context) (T, error)) (T, error) {
	ctx, cancel := context.WithTimeout(clientv3.WithRequireLeader(ctx), requestTimeout-c.silence(began))
	defer cancel()

	type result struct {
		value T
		err   error
		sent  int64
	}
	results := make(chan result)
	var running int
	var lastSent int64
	start := func() {
		sent := c.clock()
		running, lastSent = running+1, sent
		c.spawn(func() {
			value, err := attempt(ctx)
			select {
			case results <- result{value, err, sent}:
			case <-ctx.Done():
			}
		})
	}
	start()

	// The jitter keeps requests from falling into step with gRPC's round robin, and so meeting one member each time.
	next := time.NewTimer(jitter(c.patience()))
	defer next.Stop()
	pauses := newBackoff(10*time.Millisecond, c.patience())
	failure := errNoAnswer
	var none T
	for !c.etcdClosed() {
		select {
		case r := <-results:
			switch running--; {
			case c.noteAnswer(r.sent, r.err):
				return r.value, r.err
			case ctx.Err() == nil:
				failure = fmt.Errorf("%w: %s", ErrUnavailable, r.err.Error()) // Not wrapped: it may be a context's.
			}
			next.Reset(pauses.NextBackOff())
		case <-next.C:
			// Company helps an attempt that later ones have overtaken. If none has, etcd may be slow for everyone,
			// and more attempts would make it slower.
			if running == 0 || c.answeredSend.Load() > lastSent || c.probe() {
				start()
			}
			next.Reset(jitter(c.patience()))
		case <-ctx.Done():
			return none, failure
		}
	}
	return none, fmt.Errorf("etcd's %w", ErrClosed)
}

// etcdClosed asks the connection. A closed etcd client's calls retry for seconds before they fail, and its Ctx also ends
// with the context that it was made with, while it goes on working.
func (c *Client) etcdClosed() bool {
	conn := c.etcd.ActiveConnection()
	return conn != nil && conn.GetState() == connectivity.Shutdown
}

// silence is how long etcd has answered nothing, since began at most.
func (c *Client) silence(began int64) time.Duration {
	return time.Duration(c.clock() - max(began, c.answeredAt.Load()))
}

// noteAnswer reports whether an attempt ended with etcd's answer, which may be a lasting error, and notes when.
func (c *Client) noteAnswer(sent int64, err error) bool {
	if err != nil && passing(err) {
		return false
	}
	raise(&c.answeredSend, sent)
	raise(&c.answeredAt, c.clock())
	return true
}

// probe lets a few attempts a second through, for the whole Client, while etcd is silent. It also makes gRPC try its
// dead connections now: left alone it waits longer after each failure, and a lease could run out while etcd is back.
func (c *Client) probe() bool {
	now, last := c.clock(), c.probedAt.Load()
	if now-last < int64(c.patience()/2) || !c.probedAt.CompareAndSwap(last, now) {
		return false
	}
	if conn := c.etcd.ActiveConnection(); conn != nil {
		conn.ResetConnectBackoff()
	}
	return true
}

// clock is the monotonic time in a form that fits an atomic: nanoseconds since New.
func (c *Client) clock() int64 { return int64(time.Since(c.born)) }

// raise sets mark to value, unless it is larger already.
func raise(mark *atomic.Int64, value int64) {
	for old := mark.Load(); old < value && !mark.CompareAndSwap(old, value); {
		old = mark.Load()
	}
}

// passing reports whether the same request could succeed a moment later.
func passing(err error) bool {
	if isEtcd(err, rpctypes.ErrTooManyRequests, rpctypes.ErrNotLeader, rpctypes.ErrAuthOldRevision,
		rpctypes.Error(rpctypes.ErrGRPCNotSupportedForLearner)) {
		return true
	}
	code := status.Code(err)
	if known, ok := errors.AsType[rpctypes.EtcdError](err); ok {
		code = known.Code()
	}
	switch code {
	case codes.Unavailable, codes.DeadlineExceeded, codes.Canceled, codes.Aborted, codes.Internal, codes.Unknown:
		return true
	default:
		return false
	}
}

// rejected reports whether err proves that etcd did not apply the request, and never will. ErrNoSpace does not: etcd
// applies the write that crosses its quota, and reports the error all the same.
func rejected(err error) bool {
	return isEtcd(err, rpctypes.ErrLeaseNotFound, rpctypes.ErrPermissionDenied, rpctypes.ErrTooManyOps,
		rpctypes.ErrRequestTooLarge, rpctypes.ErrTooManyRequests) ||
		strings.Contains(status.Convert(err).Message(), "send message larger than max") // The client's own size limit.
}

func isEtcd(err error, kinds ...error) bool {
	for _, kind := range kinds {
		if errors.Is(err, kind) {
			return true
		}
	}
	return false
}

// newBackoff returns jittered pauses that grow from first to most, and never stop.
func newBackoff(first, most time.Duration) *backoff.ExponentialBackOff {
	return backoff.NewExponentialBackOff(backoff.WithInitialInterval(first), backoff.WithMaxInterval(most),
		backoff.WithMultiplier(2), backoff.WithMaxElapsedTime(0))
}

// jitter returns from half of d to one and a half times d.
func jitter(d time.Duration) time.Duration { return d/2 + rand.N(d) }

// sleep reports whether d passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return ctx.Err() == nil
	case <-ctx.Done():
		return false
	}
}
