//go:build unix

package grpcfence_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/grpcfence"
	"github.com/etcdlock/etcdlock/internal/pausetest"
)

func init() { pausetest.Main(oldHolder) }

func dial(address string) *grpc.ClientConn {
	conn, err := grpc.NewClient("passthrough:///"+address, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithUnaryInterceptor(grpcfence.UnaryClientInterceptor()),
		grpc.WithStreamInterceptor(grpcfence.StreamClientInterceptor()))
	if err != nil {
		log.Fatal(err)
	}
	return conn
}

// oldHolder makes one call with token 5, and says how it ended.
func oldHolder(args []string) string {
	client := pb.NewTestServiceClient(dial(args[0]))
	ctx, cancel := context.WithTimeout(grpcfence.WithToken(context.Background(), 5), 30*time.Second)
	defer cancel()
	var err error
	if args[1] == "unary" {
		_, err = client.UnaryCall(ctx, &pb.SimpleRequest{})
	} else {
		var stream pb.TestService_StreamingOutputCallClient
		for stream, err = client.StreamingOutputCall(ctx, &pb.StreamingOutputCallRequest{}); err == nil; {
			_, err = stream.Recv()
		}
	}
	if errors.Is(err, etcdlock.ErrStale) {
		return "stale"
	}
	return fmt.Sprint(err)
}

// A stallingService has two methods that never finish by themselves, and one for the successor.
type stallingService struct {
	pb.UnimplementedTestServiceServer
	progress atomic.Pointer[time.Time]
	returned atomic.Bool
}

func (s *stallingService) UnaryCall(ctx context.Context, _ *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	defer s.returned.Store(true)
	s.progress.Store(new(time.Now()))
	<-ctx.Done()
	return nil, ctx.Err()
}

func (s *stallingService) StreamingOutputCall(
	_ *pb.StreamingOutputCallRequest, stream pb.TestService_StreamingOutputCallServer,
) (err error) {
	defer s.returned.Store(true)
	for err == nil {
		s.progress.Store(new(time.Now()))
		err = stream.Send(&pb.StreamingOutputCallResponse{Payload: &pb.Payload{Body: make([]byte, 32<<10)}})
	}
	return err
}

func (s *stallingService) EmptyCall(context.Context, *pb.Empty) (*pb.Empty, error) {
	if !s.returned.Load() {
		return nil, errors.New("the successor ran beside the old holder")
	}
	return &pb.Empty{}, nil
}

func (s *stallingService) awaitQuiet(t *testing.T, quiet time.Duration) {
	for limit := time.After(30 * time.Second); s.progress.Load() == nil || time.Since(*s.progress.Load()) < quiet; {
		select {
		case <-time.After(5 * time.Millisecond):
		case <-limit:
			t.Fatalf("the old holder's call was never quiet for %v", quiet)
		}
	}
}

func TestSuccessorGetsPastAHolderThatIsStoppedInsideACall(t *testing.T) {
	for _, kind := range []string{"unary", "download"} {
		t.Run(kind, func(t *testing.T) {
			fence, service := always(new(etcdlock.Fence)), new(stallingService)
			server := grpc.NewServer(grpc.WaitForHandlers(true),
				grpc.UnaryInterceptor(grpcfence.UnaryServerInterceptor(fence)),
				grpc.StreamInterceptor(grpcfence.StreamServerInterceptor(fence)))
			pb.RegisterTestServiceServer(server, service)
			listener, err := net.Listen("tcp", "127.0.0.1:0")
			if err != nil {
				t.Fatal(err)
			}
			var serving sync.WaitGroup
			serving.Go(func() { _ = server.Serve(listener) })
			defer serving.Wait()
			defer server.Stop()
			conn := dial(listener.Addr().String())
			defer conn.Close()

			holder := pausetest.Start(t, listener.Addr().String(), kind)
			service.awaitQuiet(t, 0)
			holder.Stop()
			service.awaitQuiet(t, 100*time.Millisecond)

			began := time.Now()
			ctx, cancel := context.WithTimeout(grpcfence.WithToken(t.Context(), 6), time.Second)
			defer cancel()
			_, err = pb.NewTestServiceClient(conn).EmptyCall(ctx, &pb.Empty{})
			wantCode(t, err, codes.OK)
			t.Logf("the successor was served in %v", time.Since(began))
			if got := holder.Resume(); got != "stale" {
				t.Errorf("the old holder's result is %q, want stale", got)
			}
		})
	}
}
