package workload

import (
	"context"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

type tap struct{ log *history.Log }

// Tap returns the options for a worker's etcd client. They write down, from beneath the library, what it asked of etcd
// and what etcd promised. A request is in the history before it is sent, and a reply before the library sees it.
func Tap(log *history.Log) []grpc.DialOption {
	t := tap{log}
	return []grpc.DialOption{grpc.WithChainUnaryInterceptor(t.unary), grpc.WithChainStreamInterceptor(t.stream)}
}

func (t tap) unary(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn,
	invoke grpc.UnaryInvoker, opts ...grpc.CallOption,
) error {
	if revoke, ok := req.(*pb.LeaseRevokeRequest); ok {
		t.log.Add(history.Event{Kind: history.Revoke, Lease: revoke.ID})
	}
	sent := t.log.Now()
	err := invoke(ctx, method, req, reply, cc, opts...)
	switch reply := reply.(type) {
	case *pb.LeaseGrantResponse:
		if err == nil {
			t.log.Add(history.Event{Kind: history.Promise, Start: sent, Lease: reply.ID, TTL: seconds(reply.TTL)})
		}
	case *pb.TxnResponse:
		if err != nil {
			t.log.Add(history.Event{Kind: history.FailedTxn, Start: sent, Detail: err.Error()})
		} else if len(reply.Responses) > 1 && reply.Responses[1].GetResponseTxn() != nil {
			t.log.Add(history.Event{Kind: history.Combined, Revision: reply.Header.Revision})
		}
	}
	return err
}

func (t tap) stream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string,
	open grpc.Streamer, opts ...grpc.CallOption,
) (grpc.ClientStream, error) {
	stream, err := open(ctx, desc, cc, method, opts...)
	if err != nil {
		return nil, err
	}
	return &tappedStream{ClientStream: stream, log: t.log}, nil
}

type tappedStream struct {
	grpc.ClientStream
	log *history.Log

	mu   sync.Mutex
	sent []history.Time // of the keepalives that await a reply, which etcd gives in order
}

func (s *tappedStream) SendMsg(m any) error {
	if req, ok := m.(*pb.LeaseKeepAliveRequest); ok {
		s.log.Add(history.Event{Kind: history.KeepAlive, Lease: req.ID})
		s.mu.Lock()
		s.sent = append(s.sent, s.log.Now())
		s.mu.Unlock()
	}
	return s.ClientStream.SendMsg(m)
}

func (s *tappedStream) RecvMsg(m any) error {
	err := s.ClientStream.RecvMsg(m)
	if reply, ok := m.(*pb.LeaseKeepAliveResponse); ok && err == nil {
		s.mu.Lock()
		sent := s.sent[0]
		s.sent = s.sent[1:]
		s.mu.Unlock()
		if reply.TTL > 0 {
			s.log.Add(history.Event{
				Kind: history.Promise, Start: sent, Lease: reply.ID, TTL: seconds(reply.TTL), Term: reply.Header.RaftTerm,
			})
		}
	}
	return err
}

func seconds(n int64) time.Duration { return time.Duration(n) * time.Second }
