package grpcfence_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/grpcfence"
	"github.com/etcdlock/etcdlock/internal/faketime"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// start serves the service in memory, and returns a connection to it.
func start(service pb.TestServiceServer, server []grpc.ServerOption, dial ...grpc.DialOption) (
	client pb.TestServiceClient, stop func(),
) {
	listener := bufconn.Listen(1 << 16)
	dialer := func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }
	s := grpc.NewServer(append(server, grpc.WaitForHandlers(true))...)
	pb.RegisterTestServiceServer(s, service)
	var serving sync.WaitGroup
	serving.Go(func() { _ = s.Serve(listener) })
	conn, err := grpc.NewClient("passthrough:///memory", append(dial,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(dialer),
	)...)
	if err != nil {
		panic(err)
	}
	return pb.NewTestServiceClient(conn), func() {
		_ = conn.Close()
		s.Stop()
		serving.Wait()
	}
}

type unaryService struct {
	pb.UnimplementedTestServiceServer
	handle func(context.Context) error
}

func (s unaryService) UnaryCall(ctx context.Context, req *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	return &pb.SimpleResponse{Payload: req.GetPayload()}, s.handle(ctx)
}

var decoding = grpc.WithUnaryInterceptor(grpcfence.UnaryClientInterceptor())

func guardedBy(f *etcdlock.Fence) grpc.UnaryServerInterceptor {
	return grpcfence.UnaryServerInterceptor(func(context.Context, string, any) (*etcdlock.Fence, error) {
		return f, nil
	})
}

// serve puts handle behind the interceptor, and returns a way to call it.
func serve(
	t *testing.T, guard grpc.UnaryServerInterceptor, handle func(context.Context) error, dial ...grpc.DialOption,
) (call func(context.Context) error) {
	client, stop := start(unaryService{handle: handle}, []grpc.ServerOption{grpc.UnaryInterceptor(guard)}, dial...)
	t.Cleanup(stop)
	return func(ctx context.Context) error {
		resp, err := client.UnaryCall(ctx, &pb.SimpleRequest{Payload: &pb.Payload{Body: []byte("echo")}})
		if err == nil && string(resp.GetPayload().GetBody()) != "echo" {
			t.Errorf("the response is %v, want the handler's", resp)
		}
		return err
	}
}

func succeed(context.Context) error { return nil }

func never(t *testing.T) func(context.Context) error {
	return func(context.Context) error { t.Error("the handler ran"); return nil }
}

func wantCode(t *testing.T, err error, code codes.Code) {
	t.Helper()
	if status.Code(err) != code {
		t.Errorf("got %v, want the code %v", err, code)
	}
}

func wantStale(t *testing.T, err error, token, largest etcdlock.Token) {
	t.Helper()
	wantCode(t, err, codes.FailedPrecondition)
	want := etcdlock.StaleError{Token: token, Largest: largest}
	if got, ok := errors.AsType[*etcdlock.StaleError](err); !ok || *got != want || !errors.Is(err, etcdlock.ErrStale) {
		t.Errorf("got %v, want %v", err, &want)
	}
}

// The client here uses nothing of this package, as one in another language would not.
func TestServerFollowsTheWireForm(t *testing.T) {
	var ran atomic.Bool
	call := serve(t, guardedBy(new(etcdlock.Fence)), func(context.Context) error { ran.Store(true); return nil })
	const missing, malformed, stale = "FENCING_TOKEN_MISSING", "FENCING_TOKEN_MALFORMED", "FENCING_TOKEN_STALE"
	for _, c := range []struct {
		tokens []string
		code   codes.Code
		reason string
		fields map[string]string
	}{
		{[]string{"7"}, codes.OK, "", nil},
		{nil, codes.InvalidArgument, missing, nil},
		{[]string{""}, codes.InvalidArgument, malformed, nil},
		{[]string{"0"}, codes.InvalidArgument, malformed, nil},
		{[]string{"-9"}, codes.InvalidArgument, malformed, nil},
		{[]string{"9.0"}, codes.InvalidArgument, malformed, nil},
		{[]string{"9223372036854775808"}, codes.InvalidArgument, malformed, nil},
		{[]string{"9", "9"}, codes.InvalidArgument, malformed, nil},
		{[]string{"9,9"}, codes.InvalidArgument, malformed, nil}, // as a proxy joins repeated headers
		{[]string{"6"}, codes.FailedPrecondition, stale, map[string]string{"token": "6", "largest": "7"}},
		{[]string{"7"}, codes.OK, "", nil}, // no refused call raised the mark
		{[]string{"9223372036854775807"}, codes.OK, "", nil},
		{[]string{"9"}, codes.FailedPrecondition, stale,
			map[string]string{"token": "9", "largest": "9223372036854775807"}},
	} {
		s := status.Convert(call(metadata.NewOutgoingContext(t.Context(), metadata.MD{"fencing-token": c.tokens})))
		if ran := ran.Swap(false); s.Code() != c.code || ran != (c.code == codes.OK) {
			t.Errorf("tokens %q: got %v, and the handler ran: %t; want %v", c.tokens, s, ran, c.code)
		}
		if c.code == codes.OK {
			continue
		}
		if len(s.Details()) != 1 {
			t.Fatalf("tokens %q: the details are %v, want one", c.tokens, s.Details())
		}
		info, _ := s.Details()[0].(*errdetails.ErrorInfo)
		if info.GetDomain() != "etcdlock" || info.GetReason() != c.reason || !maps.Equal(info.GetMetadata(), c.fields) {
			t.Errorf("tokens %q: the detail is %v, want %s with %v", c.tokens, info, c.reason, c.fields)
		}
	}
}

// The server here uses nothing of this package.
func TestClientTakesOnlyARefusalOfItsOwnTokenForStale(t *testing.T) {
	answer := func(code codes.Code, domain, reason, token, largest string) error {
		s, err := status.New(code, "no").WithDetails(&errdetails.RetryInfo{}, &errdetails.ErrorInfo{
			Domain: domain, Reason: reason, Metadata: map[string]string{"token": token, "largest": largest},
		})
		if err != nil {
			t.Fatal(err)
		}
		return s.Err()
	}
	call := func(answer error) error {
		handle := func(context.Context) error { return answer }
		return serve(t, nil, handle, decoding)(grpcfence.WithToken(t.Context(), 5))
	}
	const stale = "FENCING_TOKEN_STALE"
	wantStale(t, call(answer(codes.FailedPrecondition, "etcdlock", stale, "5", "9")), 5, 9)
	for what, want := range map[string]error{
		"no detail":       status.Error(codes.FailedPrecondition, "no"),
		"another code":    answer(codes.Aborted, "etcdlock", stale, "5", "9"),
		"another domain":  answer(codes.FailedPrecondition, "billing", stale, "5", "9"),
		"another reason":  answer(codes.FailedPrecondition, "etcdlock", "CLOSED", "5", "9"),
		"another token":   answer(codes.FailedPrecondition, "etcdlock", stale, "4", "9"),
		"no larger token": answer(codes.FailedPrecondition, "etcdlock", stale, "5", "5"),
		"not a token":     answer(codes.FailedPrecondition, "etcdlock", stale, "5", "many"),
	} {
		if err := call(want); errors.Is(err, etcdlock.ErrStale) || !errors.Is(err, want) {
			t.Errorf("%s: got %v, want the server's error unchanged", what, err)
		}
	}
}

func TestClientSendsNoMalformedToken(t *testing.T) {
	call := serve(t, nil, never(t), decoding)
	for _, ctx := range []context.Context{
		grpcfence.WithToken(grpcfence.WithToken(t.Context(), 5), 0), // must not fall back on the outer token
		metadata.AppendToOutgoingContext(grpcfence.WithToken(t.Context(), 5), "fencing-token", "6"),
	} {
		err := call(ctx)
		wantCode(t, err, codes.InvalidArgument)
		if !errors.Is(err, etcdlock.ErrInvalid) {
			t.Errorf("got %v, want ErrInvalid", err)
		}
	}
}

// recordMetadata serves a method that is not fenced, and keeps the metadata of its last call.
func recordMetadata(t *testing.T) (call func(context.Context) error, last *atomic.Pointer[metadata.MD]) {
	last = new(atomic.Pointer[metadata.MD])
	return serve(t, guardedBy(nil), func(ctx context.Context) error {
		md, _ := metadata.FromIncomingContext(ctx)
		last.Store(&md)
		return nil
	}, decoding), last
}

func wantMetadata(t *testing.T, md *metadata.MD, tokens ...string) {
	t.Helper()
	if !slices.Equal(md.Get("fencing-token"), tokens) || !slices.Equal(md.Get("tenant"), []string{"a"}) {
		t.Errorf("the metadata is %v, want the tenant and the tokens %q", *md, tokens)
	}
}

func TestInnerTokenReplacesTheOuter(t *testing.T) {
	call, last := recordMetadata(t)
	base := metadata.AppendToOutgoingContext(t.Context(), "Fencing-Token", "3", "tenant", "a")
	outer := grpcfence.WithToken(base, 9)
	inner := grpcfence.WithToken(outer, 5)
	for token, ctx := range map[string]context.Context{"3": base, "9": outer, "5": inner} {
		wantCode(t, call(ctx), codes.OK)
		wantMetadata(t, last.Load(), token)
	}
}

func TestFencedHandlerForwardsOnlyATokenThatItAdds(t *testing.T) {
	propagate := func(ctx context.Context) context.Context {
		md, _ := metadata.FromIncomingContext(ctx)
		return metadata.NewOutgoingContext(ctx, md)
	}
	same := func(ctx context.Context) context.Context { return ctx }
	for what, c := range map[string]struct {
		before, inside func(context.Context) context.Context
		want           []string
	}{
		"the handler copies metadata":            {same, propagate, nil},
		"an earlier interceptor copies metadata": {propagate, same, nil},
		"the handler has a lock of its own": {
			propagate, func(ctx context.Context) context.Context { return grpcfence.WithToken(ctx, 5) }, []string{"5"},
		},
	} {
		t.Run(what, func(t *testing.T) {
			downstream, last := recordMetadata(t)
			guard := guardedBy(new(etcdlock.Fence))
			chain := func(ctx context.Context, req any, i *grpc.UnaryServerInfo, h grpc.UnaryHandler) (any, error) {
				return guard(c.before(ctx), req, i, h)
			}
			call := serve(t, chain, func(ctx context.Context) error { return downstream(c.inside(ctx)) })
			tenant := metadata.AppendToOutgoingContext(t.Context(), "tenant", "a")
			wantCode(t, call(grpcfence.WithToken(tenant, 9)), codes.OK)
			wantMetadata(t, last.Load(), c.want...)
		})
	}
}

func TestHandlersRefusalCountsOnlyForTheCallersToken(t *testing.T) {
	refuse := func(context.Context) error {
		return fmt.Errorf("settle: %w", &etcdlock.StaleError{Token: 5, Largest: 9})
	}
	downstream := serve(t, guardedBy(etcdlock.NewFence(9, nil)), never(t), decoding)
	passOn := func(ctx context.Context) error { return downstream(grpcfence.WithToken(ctx, 5)) }
	for _, handle := range []func(context.Context) error{refuse, passOn} {
		for _, fence := range []*etcdlock.Fence{nil, {}} {
			call := serve(t, guardedBy(fence), handle, decoding)
			wantStale(t, call(grpcfence.WithToken(t.Context(), 5)), 5, 9)
			if err := call(grpcfence.WithToken(t.Context(), 7)); err == nil || errors.Is(err, etcdlock.ErrStale) {
				t.Errorf("a refusal of 5 reached the holder of 7 as %v", err)
			}
		}
	}
}

func TestFenceFunctionSeesTheCallAndMayRefuseIt(t *testing.T) {
	guard := grpcfence.UnaryServerInterceptor(func(_ context.Context, method string, req any) (*etcdlock.Fence, error) {
		return nil, status.Errorf(codes.NotFound, "%s %s", method, req.(*pb.SimpleRequest).GetPayload().GetBody())
	})
	want := status.Error(codes.NotFound, "/grpc.testing.TestService/UnaryCall echo")
	if err := serve(t, guard, never(t))(grpcfence.WithToken(t.Context(), 5)); !errors.Is(err, want) {
		t.Errorf("got %v, want %v", err, want)
	}
}

func TestMethodThatIsNotFencedNeedsNoToken(t *testing.T) {
	wantCode(t, serve(t, guardedBy(nil), succeed, decoding)(t.Context()), codes.OK)
}

func TestHandlersErrorPassesAndTheMarkStays(t *testing.T) {
	want := status.Error(codes.FailedPrecondition, "the account is closed")
	call := serve(t, guardedBy(new(etcdlock.Fence)), func(context.Context) error { return want }, decoding)
	if err := call(grpcfence.WithToken(t.Context(), 9)); !errors.Is(err, want) {
		t.Errorf("got %v, want %v", err, want)
	}
	wantStale(t, call(grpcfence.WithToken(t.Context(), 5)), 5, 9)
}

func TestFailedSaveIsUnavailable(t *testing.T) {
	fence := etcdlock.NewFence(0, func(etcdlock.Token) error { return context.DeadlineExceeded })
	wantCode(t, serve(t, guardedBy(fence), never(t))(grpcfence.WithToken(t.Context(), 5)), codes.Unavailable)
}

func TestCallsThatTimeOutLeaveTheBacklog(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		var ran, left atomic.Int64
		guard := guardedBy(new(etcdlock.Fence))
		call := serve(t, func(ctx context.Context, req any, i *grpc.UnaryServerInfo, h grpc.UnaryHandler) (any, error) {
			resp, err := guard(ctx, req, i, h)
			if code := status.Code(err); code == codes.DeadlineExceeded || code == codes.Canceled {
				left.Add(1)
			}
			return resp, err
		}, func(context.Context) error {
			ran.Add(1)
			time.Sleep(time.Minute)
			return nil
		})
		began, old := time.Now(), grpcfence.WithToken(t.Context(), 5)
		var calls sync.WaitGroup
		defer calls.Wait()
		calls.Go(func() { wantCode(t, call(old), codes.OK) })
		synctest.Wait()
		hurried, cancel := context.WithTimeout(old, time.Second)
		defer cancel()
		for range 400 {
			calls.Go(func() { wantCode(t, call(hurried), codes.DeadlineExceeded) })
		}
		time.Sleep(2 * time.Second)
		if left.Load() != 400 {
			t.Errorf("%d calls stopped waiting, want 400", left.Load())
		}
		wantCode(t, call(grpcfence.WithToken(t.Context(), 6)), codes.OK)
		if took := time.Since(began); ran.Load() != 2 || took != 2*time.Minute {
			t.Errorf("%d handlers ran in %v; want the slow one and then the new holder's", ran.Load(), took)
		}
	})
}

func TestLargerTokenInterruptsACallAndWaitsForItsHandler(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		began := time.Now()
		var first sync.Once
		call := serve(t, guardedBy(new(etcdlock.Fence)), func(ctx context.Context) (err error) {
			first.Do(func() {
				<-ctx.Done()
				wantStale(t, context.Cause(ctx), 5, 6)
				time.Sleep(time.Hour)
				err = ctx.Err()
			})
			return err
		}, decoding)
		var calls sync.WaitGroup
		defer calls.Wait()
		for range 2 { // The second call has an equal token, which must interrupt nothing.
			calls.Go(func() { wantStale(t, call(grpcfence.WithToken(t.Context(), 5)), 5, 6) })
			synctest.Wait()
		}
		time.Sleep(time.Minute)
		wantCode(t, call(grpcfence.WithToken(t.Context(), 6)), codes.OK)
		if took := time.Since(began); took != time.Minute+time.Hour {
			t.Errorf("the successor got in after %v, want an hour after it arrived", took)
		}
	})
}

func TestNilFenceFunctionIsRejectedAtOnce(t *testing.T) {
	defer func() {
		if err, _ := recover().(error); !errors.Is(err, etcdlock.ErrInvalid) {
			t.Errorf("recovered %v, want ErrInvalid", err)
		}
	}()
	grpcfence.UnaryServerInterceptor(nil)
}
