package store_test

// The keepalive streams, on fake time, against a server in memory whose answers are scripted.

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/test/bufconn"

	"github.com/etcdlock/etcdlock/internal/faketime"
	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/store"
	"github.com/etcdlock/etcdlock/internal/task"
)

const (
	hedgeDelay          = 300 * time.Millisecond
	clusterID, raftTerm = 1, 5
)

// A server answers a lease's keepalive with its ID as the TTL, and finds no key.
type server struct {
	pb.UnimplementedKVServer
	pb.UnimplementedLeaseServer
	// before runs before each keepalive is answered, and may change its header. Both numbers count from 1.
	before  func(ctx context.Context, stream, message int64, header *pb.ResponseHeader) error
	streams atomic.Int64
	// beforeTxn, if set, runs before each transaction is answered.
	beforeTxn func(context.Context, *pb.TxnRequest) error
}

func (s *server) Txn(ctx context.Context, req *pb.TxnRequest) (*pb.TxnResponse, error) {
	if s.beforeTxn != nil {
		if err := s.beforeTxn(ctx, req); err != nil {
			return nil, err
		}
	}
	resp := &pb.TxnResponse{Header: &pb.ResponseHeader{ClusterId: clusterID, RaftTerm: raftTerm}}
	for range req.Success {
		resp.Responses = append(resp.Responses, &pb.ResponseOp{})
	}
	return resp, nil
}

func (s *server) LeaseKeepAlive(rpc pb.Lease_LeaseKeepAliveServer) error {
	for stream, message := s.streams.Add(1), int64(1); ; message++ {
		req, err := rpc.Recv()
		if err != nil {
			return err
		}
		header := &pb.ResponseHeader{ClusterId: clusterID, RaftTerm: raftTerm}
		if err := s.before(rpc.Context(), stream, message, header); err != nil {
			return err
		}
		if err := rpc.Send(&pb.LeaseKeepAliveResponse{Header: header, ID: req.ID, TTL: req.ID}); err != nil {
			return err
		}
	}
}

func onFakeTime(t *testing.T, s *server, test func(*testing.T, *store.Store)) {
	t.Helper()
	faketime.Test(t, func(t *testing.T) {
		listener, rpcs := bufconn.Listen(1<<20), grpc.NewServer()
		pb.RegisterKVServer(rpcs, s)
		pb.RegisterLeaseServer(rpcs, s)
		go func() { _ = rpcs.Serve(listener) }()
		defer rpcs.Stop()
		etcd, err := clientv3.New(clientv3.Config{
			Endpoints: []string{"a", "b"}, Logger: zap.NewNop(),
			DialOptions: []grpc.DialOption{
				grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }),
			},
		})
		if err != nil {
			t.Fatal(err)
		}
		defer etcd.Close()
		test(t, newStore(t, etcd, clusterID))
	})
}

func newStore(t *testing.T, etcd *clientv3.Client, id uint64) *store.Store {
	tasks := new(task.Group)
	t.Cleanup(tasks.Wait)
	return store.New(store.Config{Etcd: etcd, ClusterID: id, HedgeDelay: hedgeDelay, ProbeKey: "probe", Life: t.Context(), Tasks: tasks})
}

// renew returns how long it took to renew the leases 1 to n at once.
func renew(t *testing.T, s *store.Store, n int) time.Duration {
	var wg sync.WaitGroup
	began := time.Now()
	for id := range clientv3.LeaseID(n) {
		wg.Go(func() {
			var reads []store.Read
			got, err := s.Renew(t.Context(), id+1, []string{"a", "b"}, func(r []store.Read) { reads = r })
			if want := (store.Keepalive{TTL: time.Duration(id+1) * time.Second, Term: raftTerm}); err != nil || got != want ||
				!slices.Equal(reads, []store.Read{{Term: raftTerm}, {Term: raftTerm}}) {
				t.Errorf("lease %d got %+v and %+v: %v", id+1, got, reads, err)
			}
		})
	}
	wg.Wait()
	return time.Since(began)
}

func TestRenewalsKeepOneStreamUntilItFailsThem(t *testing.T) {
	for name, c := range map[string]struct {
		fault func(context.Context, *pb.ResponseHeader) error
		most  time.Duration
	}{
		"an unresponsive member": {func(ctx context.Context, _ *pb.ResponseHeader) error { <-ctx.Done(); return ctx.Err() }, hedgeDelay * 3 / 2},
		"an expired auth token":  {func(context.Context, *pb.ResponseHeader) error { return rpctypes.ErrGRPCInvalidAuthToken }, 20 * time.Millisecond},
		"a changed role":         {func(context.Context, *pb.ResponseHeader) error { return rpctypes.ErrGRPCPermissionDenied }, 20 * time.Millisecond},
		"a stray cluster":        {func(_ context.Context, h *pb.ResponseHeader) error { h.ClusterId++; return nil }, 20 * time.Millisecond},
	} {
		t.Run(name, func(t *testing.T) {
			srv := &server{before: func(ctx context.Context, stream, message int64, header *pb.ResponseHeader) error {
				if stream == 1 && message > 3 {
					return c.fault(ctx, header)
				}
				return nil
			}}
			onFakeTime(t, srv, func(t *testing.T, s *store.Store) {
				for i, streams := range []int64{1, 1, 1, 2, 2, 2} {
					if took := renew(t, s, 1); srv.streams.Load() != streams || took > c.most || took > 0 && i != 3 {
						t.Fatalf("renewal %d took %v, with %d streams so far", i, took, srv.streams.Load())
					}
					time.Sleep(3 * time.Second)
				}
			})
		})
	}
}

func TestNewStreamsRefusalIsFinalUnlessItsMemberHasYetToHearOfTheLogin(t *testing.T) {
	for refusal, want := range map[error]error{
		rpctypes.ErrGRPCInvalidAuthToken: nil, rpctypes.ErrGRPCPermissionDenied: rpctypes.ErrPermissionDenied,
	} {
		srv := &server{before: func(_ context.Context, stream, _ int64, _ *pb.ResponseHeader) error {
			if stream == 1 {
				return refusal
			}
			return nil
		}}
		onFakeTime(t, srv, func(t *testing.T, s *store.Store) {
			if _, err := s.Renew(t.Context(), 1, []string{"a"}, func([]store.Read) {}); !errors.Is(err, want) {
				t.Fatalf("%v gave %v", refusal, err)
			}
		})
	}
}

// A follower forwards the keepalives of one stream to the leader one at a time.
func TestThousandLeasesAreRenewedInTimeThroughAFollowerFarFromItsLeader(t *testing.T) {
	srv := &server{before: func(ctx context.Context, _, _ int64, _ *pb.ResponseHeader) error {
		task.Sleep(ctx, 50*time.Millisecond)
		return ctx.Err()
	}}
	onFakeTime(t, srv, func(t *testing.T, s *store.Store) {
		for round := range 2 {
			if took := renew(t, s, 1000); took > 3*time.Second {
				t.Fatalf("round %d took %v", round, took)
			}
		}
	})
}

func TestReadsAreHandedOverWhileTheKeepaliveHangs(t *testing.T) {
	srv := &server{before: func(ctx context.Context, _, _ int64, _ *pb.ResponseHeader) error { <-ctx.Done(); return ctx.Err() }}
	onFakeTime(t, srv, func(t *testing.T, s *store.Store) {
		began, read := time.Now(), time.Hour
		_, err := s.Renew(t.Context(), 1, []string{"a"}, func([]store.Read) { read = time.Since(began) })
		if read != 0 || !errors.Is(err, hedge.ErrUnavailable) {
			t.Fatalf("read after %v: %v", read, err)
		}
	})
}

// A restart, a lost leader or an expired token breaks every stream at once, and each shows it only when it is used.
func TestRenewalIsNotHeldUpByTheBrokenStreamsOfABusierTime(t *testing.T) {
	var broken atomic.Int64
	srv := &server{before: func(ctx context.Context, stream, _ int64, _ *pb.ResponseHeader) error {
		if stream <= broken.Load() {
			return rpctypes.ErrGRPCNoLeader
		}
		task.Sleep(ctx, 50*time.Millisecond)
		return ctx.Err()
	}}
	onFakeTime(t, srv, func(t *testing.T, s *store.Store) {
		renew(t, s, 1000)
		for range 200 {
			time.Sleep(3 * time.Second)
			renew(t, s, 1)
		}
		broken.Store(srv.streams.Load())
		began := time.Now()
		for {
			if _, err := s.Renew(t.Context(), 1, []string{"a"}, func([]store.Read) {}); err == nil {
				break
			}
		}
		if took := time.Since(began); took > time.Second {
			t.Fatalf("the renewal took %v", took)
		}
	})
}

// etcd 3.7 answers keepalives from memory while its apply loop is behind, and reads and writes wait.
func TestAnsweredKeepalivesAreNoReasonToHedgeAWrite(t *testing.T) {
	var copies atomic.Int64
	srv := &server{before: func(context.Context, int64, int64, *pb.ResponseHeader) error { return nil }}
	srv.beforeTxn = func(ctx context.Context, req *pb.TxnRequest) error {
		if req.Success[0].GetRequestRange() == nil {
			copies.Add(1)
		}
		<-ctx.Done()
		return ctx.Err()
	}
	onFakeTime(t, srv, func(t *testing.T, s *store.Store) {
		for i := range 10 { // Leases whose renewals are spread over the period.
			time.AfterFunc(time.Duration(i+1)*hedgeDelay, func() {
				_, _ = s.Renew(t.Context(), 1, []string{"a"}, func([]store.Read) {})
			})
		}
		_, _, _ = s.Write(t.Context(), time.Now(), &store.Change{Put: []store.Entry{{Key: "k"}}})
		if copies.Load() != 1 {
			t.Fatalf("the write was sent %d times", copies.Load())
		}
	})
}
