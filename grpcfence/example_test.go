package grpcfence_test

import (
	"context"
	"errors"
	"fmt"

	"google.golang.org/grpc"
	pb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/grpcfence"
)

func Example() {
	var fence etcdlock.Fence
	fenceOf := func(context.Context, string, any) (*etcdlock.Fence, error) {
		return &fence, nil // or nil, for a method that is not fenced
	}
	client, stop := start(unaryService{handle: succeed},
		[]grpc.ServerOption{ // for grpc.NewServer
			grpc.ChainUnaryInterceptor(grpcfence.UnaryServerInterceptor(fenceOf)),
			grpc.ChainStreamInterceptor(grpcfence.StreamServerInterceptor(fenceOf)),
		},
		grpc.WithChainUnaryInterceptor(grpcfence.UnaryClientInterceptor()), // for grpc.NewClient
		grpc.WithChainStreamInterceptor(grpcfence.StreamClientInterceptor()))
	defer stop()

	for _, token := range []etcdlock.Token{33, 34, 33} {
		_, err := client.UnaryCall(grpcfence.WithToken(context.Background(), token), &pb.SimpleRequest{})
		fmt.Println(token, "is stale:", errors.Is(err, etcdlock.ErrStale))
	}
	// Output:
	// 33 is stale: false
	// 34 is stale: false
	// 33 is stale: true
}
