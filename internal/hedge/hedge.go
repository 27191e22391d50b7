// Package hedge makes a request to etcd outlast an unresponsive member, without adding to the load of a slow cluster.
//
// gRPC sends calls to the members in turn, so one frozen member of three hangs a third of them. Such a call is hedged:
// it is sent again while the first attempt still runs, and the first answer wins. If the first attempt were cancelled
// instead, no attempt would ever finish on a slow link. But a hedged write costs a raft entry and has an unknown
// outcome, so a hedge is sent only once a later request has been answered. When etcd is slow for everyone, no later
// request is answered, so the only extra load is a probing read now and then.
package hedge

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"

	"github.com/etcdlock/etcdlock/internal/task"
)

// Timeout is how long a request may go unanswered before etcd counts as unavailable.
const Timeout = 5 * time.Second

// maxStaleAuth is how often a request may meet an outdated auth revision. A change of roles in mid-request causes that
// error once, but a token that the etcd client cannot refresh causes it for ever.
const maxStaleAuth = 3

// requireLeader makes a member that has no leader refuse at once. It replaces the caller's metadata, which is meant for
// other services and may hold their credentials.
var requireLeader = metadata.Pairs(rpctypes.MetadataRequireLeaderKey, rpctypes.MetadataHasLeader)

// ErrConnClosed ends a request on an etcd client that has been closed.
var ErrConnClosed = Permanent(fmt.Errorf("etcd's %w", ErrClosed))

// Do makes one request, and returns the first answer or permanent error. Any other failure matches [ErrUnavailable]. An
// attempt must end with its context. etcd may apply the request more than once, and after Do has returned.
//
// began is when the caller started to wait for its turn. That wait counts towards [Timeout] only while etcd was silent.
// So a burst is served in order, and in an outage a whole queue gives up together.
func Do[T any](ctx context.Context, h *Hedger, began time.Time, attempt func(context.Context) (T, error)) (T, error) {
	return do(ctx, h, began, attempt, h.answered)
}

// DoFromMemory is Do for a request that the leader answers from memory, even while it serves nothing else. Such an answer
// is no sign that an earlier request has been overtaken.
func DoFromMemory[T any](ctx context.Context, h *Hedger, attempt func(context.Context) (T, error)) (T, error) {
	return do(ctx, h, time.Now(), attempt, func(_ time.Time, err error) bool { return !Transient(err) })
}

func do[T any](ctx context.Context, h *Hedger, began time.Time, attempt func(context.Context) (T, error),
	answered func(sent time.Time, err error) bool,
) (T, error) {
	ctx, cancel := context.WithCancel(metadata.NewOutgoingContext(ctx, requireLeader))
	defer cancel()
	r := &request[T]{h: h, attempt: attempt, answered: answered, results: make(chan result[T], 1), running: 1, lastSent: time.Now()}
	sent, left := r.lastSent, Timeout-h.Silence(began)

	// The first attempt runs on the caller's goroutine, since handing it to another adds a tenth to a call's time. Only if
	// it is slow or fails does supervise begin. The jitter keeps requests from falling into step with the round robin.
	final := make(chan result[T], 1)
	supervise := func() {
		final <- r.supervise(ctx, sent, sent.Add(left))
		cancel()
	}
	slow := time.AfterFunc(min(task.Jitter(h.Delay), left), supervise)
	res := r.try(ctx, sent)
	switch {
	case !slow.Stop():
		r.report(ctx, res)
		res = <-final
	case !res.answered:
		r.results <- res
		supervise()
		res = <-final
	}
	if errors.Is(res.err, ErrInconclusive) {
		return res.value, nil
	}
	return res.value, res.err
}

type result[T any] struct {
	value    T
	err      error
	answered bool
}

// A request is the state of one Do. Only supervise changes it.
type request[T any] struct {
	h        *Hedger
	attempt  func(context.Context) (T, error)
	answered func(sent time.Time, err error) bool
	results  chan result[T]
	running  int
	lastSent time.Time
}

func (r *request[T]) start(ctx context.Context) {
	sent := time.Now()
	r.running, r.lastSent = r.running+1, sent
	r.h.Tasks.Go(func() { r.report(ctx, r.try(ctx, sent)) })
}

// try makes one attempt. A member that is behind the others can refuse a good auth token. With a password that is only an
// outage, since the etcd client can log in again, and a wrong password has an error of its own.
func (r *request[T]) try(ctx context.Context, sent time.Time) result[T] {
	value, err := r.attempt(ctx)
	if r.h.HasPassword && errors.Is(err, rpctypes.ErrInvalidAuthToken) {
		err = Unavailable(err)
	}
	return result[T]{value, err, r.answered(sent, err)}
}

func (r *request[T]) report(ctx context.Context, res result[T]) {
	select {
	case r.results <- res:
	case <-ctx.Done():
	}
}

// supervise hedges and retries a request whose first attempt is slow or has failed, and returns the final result.
func (r *request[T]) supervise(ctx context.Context, first, deadline time.Time) result[T] {
	h, failure := r.h, ErrNoAnswer
	pauses := task.Backoff(10*time.Millisecond, h.Delay)
	next, timeout := time.NewTimer(0), time.After(time.Until(deadline))
	defer next.Stop()
	if len(r.results) > 0 {
		next.Stop()
	}
	var probed <-chan struct{}
	var allowed, staleAuth int // attempts that may start without new evidence; ErrAuthOldRevisions so far
	for !h.closed() {
		select {
		case res := <-r.results:
			if r.running--; res.answered {
				return r.hearOut(ctx, res, time.Since(first))
			}
			if errors.Is(res.err, rpctypes.ErrAuthOldRevision) {
				if staleAuth++; staleAuth == maxStaleAuth {
					return result[T]{err: Permanent(fmt.Errorf("the auth token is out of date; log in again: %w", res.err))}
				}
			}
			if ctx.Err() == nil {
				failure = Unavailable(res.err)
			}
			allowed, probed = 1, nil
			next.Reset(pauses.NextBackOff())
		case <-next.C:
			probed = nil
			switch grace, overtaken := h.overtaken(r.lastSent); {
			case !time.Now().Before(deadline):
				return result[T]{err: failure}
			case allowed > 0:
				if allowed--; allowed > 0 {
					grace = 0
				}
				r.start(ctx)
				next.Reset(task.Jitter(h.Delay) + grace)
			case overtaken:
				allowed = 2 // With two endpoints, lone attempts would alternate with probes, and always meet the same member.
				next.Reset(grace)
			default:
				probed = h.probe(ctx)
				next.Reset(task.Jitter(h.Delay))
			}
		case <-probed:
			probed = nil
			next.Reset(0)
		case <-timeout:
			return result[T]{err: failure}
		case <-ctx.Done():
			return result[T]{err: failure}
		}
	}
	return result[T]{err: ErrConnClosed}
}

// hearOut waits for the other attempts after an inconclusive answer. On a link that is only slow, those attempts take
// about as long as the first did, so hearOut waits that long again. It counts the time in small steps, so that a pause
// of this process cannot use it all up while the answers are waiting to be read.
func (r *request[T]) hearOut(ctx context.Context, best result[T], took time.Duration) result[T] {
	step := r.h.Delay / 10
	for left := took + r.h.Delay; left > 0 && r.running > 0 && errors.Is(best.err, ErrInconclusive); {
		select {
		case res := <-r.results:
			if r.running--; res.err == nil {
				best = res
			}
		case <-time.After(step):
			left -= step
		case <-ctx.Done():
			return best
		}
	}
	return best
}
