package grpcfence_test

import (
	"context"
	"errors"
	"io"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/grpcfence"
	"github.com/etcdlock/etcdlock/internal/faketime"
)

type (
	serverStream = pb.TestService_FullDuplexCallServer
	clientStream = pb.TestService_FullDuplexCallClient
	fenceFunc    = func(ctx context.Context, method string, req any) (*etcdlock.Fence, error)
)

type streamService struct {
	pb.UnimplementedTestServiceServer
	handle func(serverStream) error
}

func (s streamService) FullDuplexCall(stream serverStream) error { return s.handle(stream) }

func always(f *etcdlock.Fence) fenceFunc {
	return func(context.Context, string, any) (*etcdlock.Fence, error) { return f, nil }
}

// serveStreams puts handle behind the interceptors, and returns a way to open a stream. Token 0 sends no token.
func serveStreams(t *testing.T, fence fenceFunc, handle func(serverStream) error) (open func(etcdlock.Token) clientStream) {
	client, stop := start(streamService{handle: handle},
		[]grpc.ServerOption{grpc.StreamInterceptor(grpcfence.StreamServerInterceptor(fence))},
		grpc.WithStreamInterceptor(grpcfence.StreamClientInterceptor()))
	t.Cleanup(stop)
	return func(token etcdlock.Token) clientStream {
		ctx := t.Context()
		if token != 0 {
			ctx = grpcfence.WithToken(ctx, token)
		}
		stream, err := client.FullDuplexCall(ctx)
		if err != nil {
			t.Fatal(err)
		}
		return stream
	}
}

// eachLine is a handler that gives each message to apply, and then acknowledges it.
func eachLine(apply func(stream serverStream, line string)) func(serverStream) error {
	return func(stream serverStream) error {
		for {
			msg, err := stream.Recv()
			if err != nil {
				return nil // The caller must hear of a refusal all the same.
			}
			apply(stream, string(msg.GetPayload().GetBody()))
			_ = stream.Send(&pb.StreamingOutputCallResponse{})
		}
	}
}

func send(stream clientStream, line string) {
	// A send fails with EOF if the stream has ended, and Recv says why.
	_ = stream.Send(&pb.StreamingOutputCallRequest{Payload: &pb.Payload{Body: []byte(line)}})
}

func exchange(stream clientStream, line string) error {
	send(stream, line)
	_, err := stream.Recv()
	return err
}

// drain returns the error that ends the stream.
func drain(stream clientStream) (err error) {
	for err == nil {
		_, err = stream.Recv()
	}
	return err
}

func TestStreamWithAnOldTokenIsRefused(t *testing.T) {
	var lines []string // the fence is its only guard
	open := serveStreams(t, always(new(etcdlock.Fence)), eachLine(func(_ serverStream, line string) {
		lines = append(lines, line)
	}))
	old := open(5)
	wantCode(t, exchange(old, "old"), codes.OK)
	wantCode(t, exchange(open(5), "equal"), codes.OK) // An open stream holds nothing between its messages.
	wantCode(t, exchange(open(6), "next"), codes.OK)
	wantStale(t, exchange(old, "late"), 5, 6)
	wantStale(t, exchange(open(4), "new stream"), 4, 6)
	wantCode(t, exchange(open(0), "no token"), codes.InvalidArgument)
	if want := []string{"old", "equal", "next"}; !slices.Equal(lines, want) {
		t.Errorf("the handler got %q, want %q", lines, want)
	}
}

func TestLargerTokenInterruptsAStreamAndWaitsForItsHandler(t *testing.T) {
	for what, block := range map[string]func(serverStream) error{
		"on its context": func(stream serverStream) error {
			<-stream.Context().Done()
			return context.Cause(stream.Context())
		},
		"in a send": func(stream serverStream) (err error) {
			body := make([]byte, 32<<10)
			for err == nil {
				err = stream.Send(&pb.StreamingOutputCallResponse{Payload: &pb.Payload{Body: body}})
				body[0]++
			}
			return err
		},
	} {
		t.Run(what, func(t *testing.T) {
			faketime.Test(t, func(t *testing.T) {
				began := time.Now()
				open := serveStreams(t, always(new(etcdlock.Fence)), eachLine(func(stream serverStream, line string) {
					if line == "block" {
						wantStale(t, block(stream), 5, 6)
						time.Sleep(time.Hour)
					}
				}))
				old, equal := open(5), open(5)
				send(old, "block")
				synctest.Wait()
				send(equal, "")
				time.Sleep(time.Minute)
				wantCode(t, exchange(open(6), ""), codes.OK)
				if took := time.Since(began); took != time.Minute+time.Hour {
					t.Errorf("the successor got in after %v, want an hour after it arrived", took)
				}
				wantStale(t, drain(old), 5, 6)
				wantStale(t, drain(equal), 5, 6)
			})
		})
	}
}

func TestEndOfAnUploadIsAnAccess(t *testing.T) {
	var commits int // the fence is its only guard
	open := serveStreams(t, always(new(etcdlock.Fence)), func(stream serverStream) (err error) {
		for err == nil {
			if _, err = stream.Recv(); err == nil {
				err = stream.Send(&pb.StreamingOutputCallResponse{})
			}
		}
		if errors.Is(err, io.EOF) {
			commits++
		}
		return nil
	})
	old, empty, next := open(5), open(5), open(6)
	wantCode(t, exchange(old, "old"), codes.OK)
	wantCode(t, exchange(next, "next"), codes.OK)
	for _, stream := range []clientStream{old, empty} {
		wantCode(t, stream.CloseSend(), codes.OK)
		wantStale(t, drain(stream), 5, 6)
	}
	wantCode(t, next.CloseSend(), codes.OK)
	if err := drain(next); !errors.Is(err, io.EOF) || commits != 1 {
		t.Errorf("the successor got %v, after %d commits; want its own alone", err, commits)
	}
}

func TestStreamFreesTheFenceHoweverItsHandlerEnds(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		var fence etcdlock.Fence
		failure := status.Error(codes.Aborted, "no")
		open := serveStreams(t, always(&fence), func(stream serverStream) error {
			if msg, _ := stream.Recv(); string(msg.GetPayload().GetBody()) == "leave a receiver" {
				go func() { _, _ = stream.Recv() }()
				time.Sleep(time.Minute)
			}
			return failure
		})
		wantCode(t, exchange(open(5), "return"), codes.Aborted)
		stream := open(5)
		send(stream, "leave a receiver")
		synctest.Wait()
		wantCode(t, fence.Do(5, func() error {
			send(stream, "the receiver waits for its turn")
			wantCode(t, drain(stream), codes.Aborted)
			return nil
		}), codes.OK)
		synctest.Wait()
		wantCode(t, fence.Do(5, func() error { return nil }), codes.OK) // or the bubble deadlocks
	})
}

func TestEachMessageChoosesItsFence(t *testing.T) {
	fences := map[string]*etcdlock.Fence{"a": {}, "b": etcdlock.NewFence(9, nil), "open": nil}
	tokens := make(chan []string, 1)
	open := serveStreams(t, func(_ context.Context, method string, req any) (*etcdlock.Fence, error) {
		if f, ok := fences[string(req.(*pb.StreamingOutputCallRequest).GetPayload().GetBody())]; ok {
			return f, nil
		}
		return nil, status.Error(codes.NotFound, method)
	}, eachLine(func(stream serverStream, _ string) {
		tokens <- metadata.ValueFromIncomingContext(stream.Context(), "fencing-token")
	}))
	wantSeen := func(stream clientStream, line string, want ...string) {
		t.Helper()
		if err := exchange(stream, line); err != nil {
			t.Fatal(err)
		}
		if got := <-tokens; !slices.Equal(got, want) {
			t.Errorf("for %q the handler saw the tokens %q, want %q", line, got, want)
		}
	}
	wantSeen(open(0), "open")
	stream := open(5)
	wantSeen(stream, "open", "5")
	wantSeen(stream, "a")
	wantSeen(stream, "open")
	wantStale(t, exchange(stream, "b"), 5, 9)
	want := status.Error(codes.NotFound, pb.TestService_FullDuplexCall_FullMethodName)
	if err := exchange(open(5), "c"); !errors.Is(err, want) {
		t.Errorf("got %v, want %v", err, want)
	}
}

func TestUnfencedStreamsOwnRefusalReachesTheCaller(t *testing.T) {
	open := serveStreams(t, always(nil), func(serverStream) error { return &etcdlock.StaleError{Token: 5, Largest: 9} })
	wantStale(t, drain(open(5)), 5, 9)
	wantCode(t, drain(open(7)), codes.Unknown)
}

func TestStreamInterceptorsRejectBadArguments(t *testing.T) {
	_, err := grpcfence.StreamClientInterceptor()(grpcfence.WithToken(t.Context(), 0), nil, nil, "", nil)
	if !errors.Is(err, etcdlock.ErrInvalid) {
		t.Errorf("token 0 got %v, want ErrInvalid", err)
	}
	defer func() {
		if err, _ := recover().(error); !errors.Is(err, etcdlock.ErrInvalid) {
			t.Errorf("recovered %v, want ErrInvalid", err)
		}
	}()
	grpcfence.StreamServerInterceptor(nil)
}
