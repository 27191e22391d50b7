package grpcfence_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"

	"google.golang.org/grpc"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/grpcfence"
)

// A journal appends the lines that it is sent on a stream, and acknowledges each.
type journal struct {
	pb.UnimplementedTestServiceServer
	guard grpc.UnaryServerInterceptor
	lines []string
}

// FullDuplexCall takes the fence for each message, and never while it waits for the client. A holder that pauses with
// its stream open therefore keeps nobody waiting, and its next message ends the stream with a refusal.
func (j *journal) FullDuplexCall(stream pb.TestService_FullDuplexCallServer) error {
	info := &grpc.UnaryServerInfo{FullMethod: pb.TestService_FullDuplexCall_FullMethodName}
	for {
		msg, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		_, err = j.guard(stream.Context(), msg, info, func(context.Context, any) (any, error) {
			j.lines = append(j.lines, string(msg.GetPayload().GetBody()))
			return nil, nil
		})
		if err != nil {
			return err
		}
		if err := stream.Send(&pb.StreamingOutputCallResponse{}); err != nil {
			return err
		}
	}
}

// streamError makes a refusal that ended the stream match etcdlock.ErrStale.
func streamError(stream grpc.ClientStream, err error) error {
	return grpcfence.UnaryClientInterceptor()(stream.Context(), "", nil, nil, nil,
		func(context.Context, string, any, any, *grpc.ClientConn, ...grpc.CallOption) error { return err })
}

func appendLine(stream pb.TestService_FullDuplexCallClient, line string) error {
	err := stream.Send(&pb.StreamingOutputCallRequest{Payload: &pb.Payload{Body: []byte(line)}})
	if err == nil || errors.Is(err, io.EOF) { // EOF means that the stream has ended, and Recv says why.
		_, err = stream.Recv()
	}
	return streamError(stream, err)
}

// A stream carries one token, in its metadata, and the server passes each message through the unary interceptor.
func Example_stream() {
	var fence etcdlock.Fence
	j := &journal{guard: grpcfence.UnaryServerInterceptor(func(context.Context, string, any) (*etcdlock.Fence, error) {
		return &fence, nil
	})}
	client, stop := start(j, nil)
	open := func(token etcdlock.Token) pb.TestService_FullDuplexCallClient {
		stream, err := client.FullDuplexCall(grpcfence.WithToken(context.Background(), token))
		if err != nil {
			log.Fatal(err)
		}
		return stream
	}

	old, next := open(33), open(34)
	fmt.Println(appendLine(old, "old"))
	fmt.Println(appendLine(next, "next")) // while the old holder pauses
	err := appendLine(old, "late")
	fmt.Println(errors.Is(err, etcdlock.ErrStale), err)
	stop()
	fmt.Println(j.lines)
	// Output:
	// <nil>
	// <nil>
	// true etcdlock: stale fencing token 33: the resource has accepted 34, so the lock has a newer holder
	// [old next]
}
