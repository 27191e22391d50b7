package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/task"
)

var errUnseen = fmt.Errorf("%w: the records cannot be read on a new connection", hedge.ErrUnavailable)

// A Renewal is a keepalive, with a linearizable read of the lease's records beside it.
type Renewal struct {
	Lease   clientv3.LeaseID
	TTL     time.Duration
	Records []string
	Newest  int64       // the largest token among the records; a read at a lower revision says nothing of them
	Failed  func(error) // called for a failure that lasts, while the attempts go on
}

// Renewed is a renewal that counts.
type Renewed struct {
	Sent  time.Time
	TTL   time.Duration
	Reads []Read // of the records
}

// Renew tries until a renewal counts, the lease is found to be gone, or ctx ends. When an attempt fails or is silent, Renew
// starts another attempt on another connection. The silent attempt is not cancelled, since the link may just be slow.
func (s *Store) Renew(ctx context.Context, r Renewal) (Renewed, error) {
	type result struct {
		Renewed
		err error
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	patience, failure := min(r.TTL/10, time.Second), hedge.ErrNoAnswer
	results, pauses := make(chan result), task.Backoff(10*time.Millisecond, min(r.TTL/80, time.Second))
	next, report := time.NewTimer(0), time.Tick(min(r.TTL/3, hedge.Timeout))
	defer next.Stop()
	for attempts := 0; ; {
		select {
		case <-next.C:
			attempt := attempts
			attempts++
			next.Reset(patience)
			s.cfg.Tasks.Go(func() {
				renewed, err := s.attemptRenewal(ctx, r, attempt)
				select {
				case results <- result{renewed, err}:
				case <-ctx.Done():
				}
			})
		case res := <-results:
			switch {
			case res.err == nil || errors.Is(res.err, ErrGone):
				return res.Renewed, res.err
			case hedge.Transient(res.err):
				failure = hedge.Unavailable(res.err)
				next.Reset(pauses.NextBackOff())
			default: // Such as a changed password. Each try then costs a login, so the next try is not brought forward.
				failure = res.err
				r.Failed(failure)
			}
		case <-report:
			r.Failed(s.Explain(failure))
		case <-ctx.Done():
			return Renewed{}, failure
		}
	}
}

// connFor returns the connection that renewed last for a first attempt. Later attempts dial each endpoint in turn, and
// then try the borrowed connection again. The caller must letGo of it.
func (s *Store) connFor(ctx context.Context, attempt int) (*conn, error) {
	switch endpoints := s.endpoints(); {
	case s.Closed(): // A dialled connection would keep the locks of a program that has shut down.
		return nil, hedge.ErrConnClosed
	case attempt == 0:
		return s.renewing(), nil
	case attempt%(len(endpoints)+1) == 0:
		return s.borrowed.use(), nil
	default:
		return s.dial(ctx, endpoints[s.dials.Add(1)%uint32(len(endpoints))])
	}
}

// attemptRenewal sends the keepalive and the reads side by side. The first to fail ends the attempt.
func (s *Store) attemptRenewal(ctx context.Context, r Renewal, attempt int) (Renewed, error) {
	c, err := s.connFor(ctx, attempt)
	if err != nil {
		return Renewed{}, err
	}
	defer c.letGo()
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var keepalive LeaseState
	first, answered := make(chan struct{}, 1), make(chan struct{})
	keepAlive := func() {
		if state, err := s.keepAlive(ctx, c, r.Lease); err != nil {
			fail(err)
		} else if task.Poke(first) {
			keepalive = state
			close(answered)
		}
	}
	sent := time.Now()
	s.cfg.Tasks.Go(keepAlive)

	// On a dialled connection only the lease's list of keys can show the namespace. If the list does not show it, the
	// reads guess that there is none.
	guessing := c != s.borrowed && s.namespace.Load() == nil
	if guessing && task.Await(ctx, answered, hedge.Timeout) {
		_, _ = s.lookUp(ctx, c, r.Lease)
		guessing = s.namespace.Load() == nil
	}
	keys := r.Records
	if len(keys) == 0 {
		keys = []string{s.cfg.ProbeKey}
	}
	reads, err := c.reads.DoAll(ctx, keys...)
	if err != nil {
		return Renewed{}, cmp.Or(context.Cause(ctx), err)
	}
	// etcd is answering, so a keepalive that is still out has met a frozen member. Send another, which goes to the next member.
	for wait := s.Hedger.Delay - time.Since(sent); !task.Await(ctx, answered, max(wait, s.Hedger.Delay/3)); wait = s.Hedger.Delay {
		if ctx.Err() != nil {
			return Renewed{}, context.Cause(ctx)
		}
		s.cfg.Tasks.Go(keepAlive)
	}

	var term uint64
	revision := reads[0].Revision
	for _, read := range reads {
		term, revision = max(term, read.Term), min(revision, read.Revision)
	}
	switch err := keepalive.Judge(term); {
	case err != nil:
		return Renewed{}, err
	case revision < r.Newest:
		return Renewed{}, Rewound("the read's revision", revision, r.Newest)
	case guessing && len(r.Records) > 0:
		if !slices.ContainsFunc(reads, func(read Read) bool { return read.On(r.Lease) }) {
			return Renewed{}, errUnseen
		}
		s.namespace.CompareAndSwap(nil, new(""))
	}
	s.prefer(c)
	return Renewed{Sent: sent, TTL: keepalive.TTL, Reads: reads[:len(r.Records)]}, nil
}
