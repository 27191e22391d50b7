package store

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
)

// A cancelling server cancels its first keepalives, and answers the others.
type cancelling struct {
	pb.UnimplementedLeaseServer
	left atomic.Int32
}

func (c *cancelling) LeaseKeepAlive(stream pb.Lease_LeaseKeepAliveServer) error {
	if c.left.Add(-1) >= 0 {
		return context.Canceled
	}
	return stream.Send(&pb.LeaseKeepAliveResponse{TTL: 10})
}

func TestOnlyAnEndpointThatKeepsCancellingKeepalivesIsTakenForAProxy(t *testing.T) {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server, leases := grpc.NewServer(), new(cancelling)
	pb.RegisterLeaseServer(server, leases)
	go server.Serve(listener) //nolint:errcheck // A failure shows in the calls.
	defer server.Stop()
	etcd, err := clientv3.NewFromURL(listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer etcd.Close()

	for cancellations, want := range map[int32]error{1: nil, 1000: errProxy} {
		leases.left.Store(cancellations)
		if _, err := unaryKeepAlive(t.Context(), etcd.ActiveConnection(), &pb.LeaseKeepAliveRequest{ID: 1}); !errors.Is(err, want) {
			t.Errorf("%d cancellations gave %v", cancellations, err)
		}
	}
}
