package workload

import (
	"context"
	"errors"
	"fmt"
	"path"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/etcdlock/etcdlock/testbed/campaign/history"
	"github.com/etcdlock/etcdlock/testbed/campaign/observer"
)

// slow is above the time that a healthy etcd takes over a request, and below that after which the library hedges.
const slow = 250 * time.Millisecond

type tap struct {
	log       *history.Log
	firstSent *sync.Map // of each lease's grant, by ID
}

// Tap returns the options for a worker's etcd client. They write down, from beneath the library, what it asked of etcd
// and what etcd promised. A request is in the history before it is sent, and a reply before the library sees it.
func Tap(log *history.Log) []grpc.DialOption {
	t := tap{log, &sync.Map{}}
	return []grpc.DialOption{grpc.WithChainUnaryInterceptor(t.unary), grpc.WithChainStreamInterceptor(t.stream)}
}

func (t tap) unary(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn,
	invoke grpc.UnaryInvoker, opts ...grpc.CallOption,
) error {
	if revoke, ok := req.(*pb.LeaseRevokeRequest); ok {
		t.log.Add(history.Event{Kind: history.Revoke, Lease: revoke.ID})
	}
	sent := t.log.Now()
	if grant, ok := req.(*pb.LeaseGrantRequest); ok {
		t.firstSent.LoadOrStore(grant.ID, sent)
	}
	waiting := time.AfterFunc(slow, func() {
		e := history.Event{Kind: history.Waiting, Start: sent}
		t.log.Add(e)
		if txn, ok := req.(*pb.TxnRequest); ok { // The worker may be killed before it returns.
			t.attempts(e, txn, nil)
		}
	})
	err := invoke(ctx, method, req, reply, cc, opts...)
	if !waiting.Stop() || t.log.Now().Sub(sent) > slow || err != nil && ctx.Err() == nil {
		t.log.Add(history.Event{Kind: history.Trouble, Start: sent, Detail: fmt.Sprint(path.Base(method), ": ", err)})
	}
	switch req := req.(type) {
	case *pb.LeaseGrantRequest:
		t.leaseGrant(sent, req, reply.(*pb.LeaseGrantResponse), err)
	case *pb.TxnRequest:
		t.txn(sent, req, reply.(*pb.TxnResponse), err)
		if code := status.Code(err); ctx.Err() == nil && (code == codes.Canceled || code == codes.DeadlineExceeded) {
			t.log.Add(history.Event{Kind: history.Resent, Start: sent})
		}
	}
	return err
}

func (t tap) leaseGrant(sent history.Time, req *pb.LeaseGrantRequest, reply *pb.LeaseGrantResponse, err error) {
	switch {
	case err == nil:
		t.log.Add(history.Event{Kind: history.Promise, Start: sent, Lease: reply.ID, TTL: seconds(reply.TTL)})
	case errors.Is(rpctypes.Error(err), rpctypes.ErrLeaseExist): // an earlier attempt made it
		first, _ := t.firstSent.Load(req.ID)
		t.log.Add(history.Event{Kind: history.Promise, Start: first.(history.Time), Lease: req.ID, TTL: seconds(req.TTL)})
	}
}

func (t tap) txn(sent history.Time, req *pb.TxnRequest, reply *pb.TxnResponse, err error) {
	if err != nil {
		t.log.Add(history.Event{Kind: history.FailedTxn, Start: sent, Detail: err.Error()})
		t.attempts(history.Event{Kind: history.Attempt, Start: sent, Outcome: history.Unknown}, req, nil)
		return
	}
	if len(reply.Responses) > 1 && reply.Responses[1].GetResponseTxn() != nil {
		t.log.Add(history.Event{Kind: history.Batch, Revision: reply.Header.Revision})
	}
	t.attempts(history.Event{Kind: history.Attempt, Start: sent, Revision: reply.Header.Revision}, req, reply)
}

// attempts writes down e for each record that a transaction would put.
func (t tap) attempts(e history.Event, req *pb.TxnRequest, reply *pb.TxnResponse) {
	if !reply.GetSucceeded() {
		e.Revision, reply = 0, nil
	}
	for i, op := range req.GetSuccess() {
		if nested := op.GetRequestTxn(); nested != nil && reply != nil {
			t.attempts(e, nested, reply.Responses[i].GetResponseTxn())
		} else if nested != nil {
			t.attempts(e, nested, nil)
		}
		put := op.GetRequestPut()
		if name, ok := observer.RecordName(put.GetKey()); ok {
			e.Lease, e.Grant = put.Lease, history.Grant{Name: name, Holder: string(put.Value)}
			t.log.Add(e)
		}
	}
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
