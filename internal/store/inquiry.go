package store

// An inquiry asks the endpoints which cluster they belong to. An inquiry runs at first contact, and again whenever
// another cluster has answered.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/task"
)

const (
	// inquireEvery is the least time between inquiries, which dial every endpoint.
	inquireEvery = time.Second
	// stragglers is how much longer the other endpoints may take after each answer.
	stragglers = time.Second
	// ballotTTL lets the lease of a vote outlast the vote.
	ballotTTL = 3 * hedge.Timeout
)

type inquiry struct {
	need  trust
	done  chan struct{}
	ended time.Time // guarded by the Store's mutex
	err   error     // set before done is closed
}

// Admit returns nil if locks may be granted, because the cluster is known to be the right one.
func (s *Store) Admit(ctx context.Context) error { return s.await(ctx, trusted) }

func (s *Store) await(ctx context.Context, need trust) error {
	for !s.Cluster.has(need) {
		q := s.inquire(need)
		select {
		case <-q.done:
		case <-ctx.Done():
			return hedge.ErrNoAnswer
		}
		if q.err != nil && !s.Cluster.has(need) {
			return q.err
		}
	}
	return nil
}

// inquire returns the inquiry that is running or has just refused the endpoints, or else starts one. The inquiry uses
// no caller's context, so that callers with short deadlines cannot keep it from finishing.
func (s *Store) inquire(need trust) *inquiry {
	s.mu.Lock()
	defer s.mu.Unlock()
	var pause time.Duration
	if last := s.inquiry; last != nil {
		if last.ended.IsZero() || errors.Is(last.err, ErrWrongCluster) && time.Since(last.ended) < inquireEvery {
			return last
		}
		if last.err == nil && need == looked && last.need == looked {
			pause = inquireEvery - time.Since(last.ended)
		}
	}
	q := &inquiry{need: need, done: make(chan struct{})}
	s.inquiry = q
	s.cfg.Tasks.Go(func() {
		task.Sleep(s.cfg.Life, pause)
		err := s.findCluster(s.cfg.Life, need)
		s.mu.Lock()
		defer s.mu.Unlock()
		q.ended, q.err = time.Now(), err
		close(q.done)
	})
	return q
}

func (s *Store) findCluster(ctx context.Context, need trust) error {
	endpoints := s.endpoints()
	if !s.Cluster.has(looked) { // A healthy cluster costs this one request.
		first, err := hedge.DoFromMemory(ctx, s.Hedger, func(ctx context.Context) (view, error) {
			return viewOf(ctx, s.etcd.ActiveConnection(), grpc.WaitForReady(true))
		})
		if err != nil || first.members >= len(endpoints) && s.Cluster.accept(first.id) {
			return err
		}
	}
	// A vote's lease is made at the first endpoint that fits, which must not always be a member that is cut off.
	rand.Shuffle(len(endpoints), func(i, j int) { endpoints[i], endpoints[j] = endpoints[j], endpoints[i] })
	views, err := s.survey(ctx, endpoints)
	candidate := s.Cluster.judge(views)
	if s.Cluster.has(need) {
		return nil
	}
	if err != nil {
		return err
	}
	if at := slices.IndexFunc(views, func(v view) bool { return v.id == candidate }); candidate != 0 && at >= 0 {
		ballots, err := s.vote(ctx, endpoints, at)
		if err != nil || wins(candidate, ballots, s.Cluster.fixed) && s.Cluster.accept(candidate) {
			return err
		}
	}
	said := make([]string, len(views))
	for i, v := range views {
		if said[i] = endpoints[i] + " gave no answer"; v.id != 0 {
			said[i] = fmt.Sprintf("%s is in cluster %x of size %d", endpoints[i], v.id, v.members)
		}
	}
	return fmt.Errorf("%w: most of them are not in one cluster (%s); list only the members of one cluster, "+
		"or set Config.ClusterID if some are just down", ErrWrongCluster, strings.Join(said, "; "))
}

func viewOf(ctx context.Context, cc *grpc.ClientConn, opts ...grpc.CallOption) (view, error) {
	list, err := pb.NewClusterClient(cc).MemberList(ctx, &pb.MemberListRequest{}, opts...)
	if id := list.GetHeader().GetClusterId(); id != 0 {
		return view{id, len(list.Members)}, nil
	}
	if err = rpctypes.Error(err); err != nil && !errors.Is(err, rpctypes.ErrPermissionDenied) {
		return view{}, err
	}
	// Some servers show the member list only to root, and grpc-proxy leaves out its header. So get the cluster's ID from a
	// lease look-up, which any user may make.
	resp, err := pb.NewLeaseClient(cc).LeaseTimeToLive(ctx, &pb.LeaseTimeToLiveRequest{ID: int64(newLeaseID())}, opts...)
	return view{id: resp.GetHeader().GetClusterId()}, rpctypes.Error(err)
}

func (s *Store) survey(ctx context.Context, endpoints []string) ([]view, error) {
	return askEach(ctx, s, endpoints, func(ctx context.Context, cc *grpc.ClientConn) (view, error) { return viewOf(ctx, cc) })
}

// A ballot says whether an endpoint knows the lease of a vote. It is zero if the endpoint did not answer.
type ballot struct {
	cluster uint64
	knows   bool
}

// vote makes a lease at one endpoint, and asks every endpoint whether it knows that lease. That tells apart even
// clusters with the same ID.
func (s *Store) vote(ctx context.Context, endpoints []string, at int) ([]ballot, error) {
	id := int64(newLeaseID())
	if _, err := askEach(ctx, s, endpoints[at:at+1], func(ctx context.Context, cc *grpc.ClientConn) (*pb.LeaseGrantResponse, error) {
		return pb.NewLeaseClient(cc).LeaseGrant(ctx, &pb.LeaseGrantRequest{ID: id, TTL: int64(ballotTTL / time.Second)})
	}); err != nil {
		return nil, err
	}
	return askEach(ctx, s, endpoints, func(ctx context.Context, cc *grpc.ClientConn) (ballot, error) {
		resp, err := pb.NewLeaseClient(cc).LeaseTimeToLive(ctx, &pb.LeaseTimeToLiveRequest{ID: id})
		return ballot{resp.GetHeader().GetClusterId(), resp.GetGrantedTTL() > 0}, err
	})
}

// wins reports whether the candidate won a vote. The candidate loses if another cluster has the same ID, since the two
// clusters' answers could not be told apart.
func wins(candidate uint64, ballots []ballot, configured bool) bool {
	var yes int
	for _, b := range ballots {
		if b.knows {
			yes++
		}
	}
	return !slices.Contains(ballots, ballot{cluster: candidate}) && (configured || yes > len(ballots)/2)
}

// Verify fails if an endpoint that answers does not know a lease that was made at another, or is in the wrong cluster.
// It must not use GrantLease, whose hedged attempts could make the lease in both clusters.
func (s *Store) Verify(ctx context.Context) error {
	if err := s.Admit(ctx); err != nil {
		return err
	}
	if err := s.checkRenewable(ctx); err != nil {
		return err
	}
	if _, err := s.TimeLeft(ctx, newLeaseID()); err != nil { // Any request would show whether the right cluster answers.
		return err
	}
	endpoints := s.endpoints()
	views, err := s.survey(ctx, endpoints)
	for at, v := range views {
		if v.id == 0 {
			continue
		}
		var ballots []ballot
		ballots, err = s.vote(ctx, endpoints, at)
		if i := slices.IndexFunc(ballots, func(b ballot) bool { return b.cluster != 0 && !b.knows }); i >= 0 {
			return fmt.Errorf("%w: %s does not know a lease that was just made at %s, so they are in different clusters; "+
				"list only the members of one", ErrWrongCluster, endpoints[i], endpoints[at])
		}
		if !errors.Is(err, hedge.ErrUnavailable) { // A member that is cut off answers the survey, but cannot make a lease.
			return err
		}
	}
	return cmp.Or(err, hedge.ErrNoAnswer)
}

// askEach dials each endpoint and asks it. An endpoint that fails has a zero answer, and askEach returns an error only
// if all endpoints fail.
func askEach[T any](ctx context.Context, s *Store, endpoints []string, ask func(context.Context, *grpc.ClientConn) (T, error)) ([]T, error) {
	ctx, cancel := context.WithTimeout(metadata.NewOutgoingContext(ctx, nil), hedge.Timeout)
	defer cancel()
	cutOff := time.AfterFunc(hedge.Timeout, cancel)
	defer cutOff.Stop()
	answers, errs := make([]T, len(endpoints)), make([]error, len(endpoints))
	var wg sync.WaitGroup
	for i, endpoint := range endpoints {
		wg.Go(func() {
			c, err := s.dial(ctx, endpoint)
			if err == nil {
				defer c.letGo()
				answers[i], err = ask(ctx, c.grpc)
			}
			if errs[i] = rpctypes.Error(err); err == nil {
				cutOff.Reset(stragglers)
			}
		})
	}
	wg.Wait()
	switch err := cmp.Or(errs...); {
	case slices.Contains(errs, nil):
		return answers, nil
	case hedge.Transient(err):
		return answers, hedge.Unavailable(err)
	default:
		return answers, err
	}
}
