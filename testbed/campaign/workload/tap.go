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
	cluster   uint64
	firstSent *sync.Map // of each lease's grant, by ID
}

// renewKey marks the context of a Client.Renew with the ID of that call.
type renewKey struct{}

var errStray = errors.New("a stray cluster answered")

// isStray reports whether another cluster than the right one answered. If that is 0, there is no other.
func isStray(header *pb.ResponseHeader, right uint64) bool {
	return right != 0 && header.GetClusterId() != right
}

// Tap returns the options for a worker's etcd client. They write down, from beneath the library, what it asked of etcd
// and what etcd promised. A request is in the history before it is sent, and a reply before the library sees it. If
// cluster is set, the answers of any other promise nothing.
func Tap(log *history.Log, cluster uint64) []grpc.DialOption {
	t := tap{log, cluster, &sync.Map{}}
	return []grpc.DialOption{grpc.WithChainUnaryInterceptor(t.unary), grpc.WithChainStreamInterceptor(t.stream)}
}

func (t tap) unary(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn,
	invoke grpc.UnaryInvoker, opts ...grpc.CallOption,
) error {
	sent := t.sending(ctx, req)
	waiting := time.AfterFunc(slow, func() {
		e := history.Event{Kind: history.Waiting, Start: sent}
		t.log.Add(e)
		if txn, ok := req.(*pb.TxnRequest); ok { // The worker may be killed before it returns.
			t.attempts(e, txn, nil)
		}
	})
	err := invoke(ctx, method, req, reply, cc, opts...)
	failure := err
	if r, ok := reply.(interface{ GetHeader() *pb.ResponseHeader }); ok && err == nil && isStray(r.GetHeader(), t.cluster) {
		failure = errStray
	}
	if !waiting.Stop() || t.log.Now().Sub(sent) > slow || failure != nil && ctx.Err() == nil {
		t.log.Add(history.Event{Kind: history.Trouble, Start: sent, Detail: fmt.Sprint(path.Base(method), ": ", failure)})
	}
	switch req := req.(type) {
	case *pb.LeaseGrantRequest:
		t.leaseGrant(sent, req, reply.(*pb.LeaseGrantResponse), failure)
	case *pb.LeaseKeepAliveRequest: // as it is sent with a password
		if failure == nil {
			t.keptAlive(sent, reply.(*pb.LeaseKeepAliveResponse))
		}
	case *pb.LeaseTimeToLiveRequest:
		if left := reply.(*pb.LeaseTimeToLiveResponse); failure == nil && left.TTL > 0 && ctx.Value(renewKey{}) != nil {
			t.log.Add(history.Event{Kind: history.Left, Start: sent, Lease: req.ID, TTL: seconds(left.TTL), Term: left.Header.RaftTerm})
		}
	case *pb.TxnRequest:
		t.txn(sent, req, reply.(*pb.TxnResponse), failure)
		if code := status.Code(err); ctx.Err() == nil && (code == codes.Canceled || code == codes.DeadlineExceeded) {
			t.log.Add(history.Event{Kind: history.Resent, Start: sent})
		}
	}
	return err
}

// sending writes down a request that is about to be sent, and returns the time.
func (t tap) sending(ctx context.Context, req any) history.Time {
	switch req := req.(type) {
	case *pb.LeaseRevokeRequest:
		t.log.Add(history.Event{Kind: history.Revoke, Lease: req.ID})
	case *pb.LeaseKeepAliveRequest:
		call, _ := ctx.Value(renewKey{}).(string)
		t.log.Add(history.Event{Kind: history.KeepAlive, Lease: req.ID, ID: call})
	case *pb.LeaseGrantRequest:
		t.firstSent.LoadOrStore(req.ID, t.log.Now())
	}
	return t.log.Now()
}

func (t tap) keptAlive(sent history.Time, reply *pb.LeaseKeepAliveResponse) {
	if reply.TTL > 0 {
		t.log.Add(history.Event{
			Kind: history.Promise, Start: sent, Lease: reply.ID, TTL: seconds(reply.TTL), Term: reply.Header.RaftTerm,
		})
	}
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

// attempts writes down e for each record that a transaction would put, and a Claim for each hint.
func (t tap) attempts(e history.Event, req *pb.TxnRequest, reply *pb.TxnResponse) {
	for _, op := range req.GetFailure() { // A hint is put if a compare fails.
		if name, ok := observer.HintName(op.GetRequestPut().GetKey()); ok && op.GetRequestPut().Lease != 0 {
			t.log.Add(history.Event{Kind: history.Claim, Start: e.Start, Lease: op.GetRequestPut().Lease, Grant: history.Grant{Name: name}})
		}
	}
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
	began := t.log.Now()
	stream, err := open(ctx, desc, cc, method, opts...)
	if path.Base(method) != "LeaseKeepAlive" {
		return stream, err
	}
	if t.log.Now().Sub(began) > slow || err != nil && ctx.Err() == nil {
		t.log.Add(history.Event{Kind: history.Trouble, Start: began, Detail: fmt.Sprint("LeaseKeepAlive: ", err)})
	}
	if err != nil {
		return nil, err
	}
	return &tappedStream{ClientStream: stream, tap: t, ctx: ctx}, nil
}

// A tappedStream carries keepalives.
type tappedStream struct {
	grpc.ClientStream
	tap tap
	ctx context.Context

	mu   sync.Mutex
	sent []history.Time // of the keepalives that await a reply, which etcd gives in order
}

func (s *tappedStream) SendMsg(m any) error {
	s.mu.Lock()
	s.sent = append(s.sent, s.tap.sending(s.ctx, m))
	s.mu.Unlock()
	return s.ClientStream.SendMsg(m)
}

func (s *tappedStream) RecvMsg(m any) error {
	if err := s.ClientStream.RecvMsg(m); err != nil {
		return err
	}
	s.mu.Lock()
	sent := s.sent[0]
	s.sent = s.sent[1:]
	s.mu.Unlock()
	if reply := m.(*pb.LeaseKeepAliveResponse); !isStray(reply.Header, s.tap.cluster) {
		s.tap.keptAlive(sent, reply)
	}
	return nil
}

func seconds(n int64) time.Duration { return time.Duration(n) * time.Second }
