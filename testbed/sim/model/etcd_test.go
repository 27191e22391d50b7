package model_test

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdlock/etcdlock/testbed/cluster"
	"github.com/etcdlock/etcdlock/testbed/sim/model"
)

func TestModelAnswersAsEtcdDoes(t *testing.T) {
	for seed, version := range cluster.Versions() {
		t.Run(string(version), func(t *testing.T) {
			t.Parallel()
			var got []string
			synctest.Test(t, func(t *testing.T) {
				c := start(t, model.Config{Seed: uint64(seed)})
				got = converse(t, uint64(seed), connect(t, c.NewLink(), 1).ActiveConnection(), func(full bool) {
					if c.FreeQuota(); full {
						c.FillQuota(0)
					}
				})
			})

			c, err := cluster.Start(t.Context(), cluster.Config{
				Version: version, Members: 1, Flags: []string{"--unsafe-no-fsync"},
			})
			must(t, err)
			defer func() { must(t, c.Close()) }()
			client, err := clientv3.New(c.ClientConfig())
			must(t, err)
			defer client.Close()
			conn := client.ActiveConnection()
			want := converse(t, uint64(seed), conn, func(full bool) {
				alarm := &pb.AlarmRequest{Action: pb.AlarmRequest_DEACTIVATE, MemberID: 1, Alarm: pb.AlarmType_NOSPACE}
				if full {
					alarm.Action = pb.AlarmRequest_ACTIVATE
				}
				_, err := pb.NewMaintenanceClient(conn).Alarm(t.Context(), alarm)
				must(t, err)
			})

			for i := range min(len(got), len(want)) {
				if got[i] != want[i] {
					t.Fatalf("answer %d differs\nmodel: %s\netcd:  %s", i, got[i], want[i])
				}
			}
			if len(got) != len(want) {
				t.Fatalf("the model gave %d answers, and etcd %d", len(got), len(want))
			}
			all := strings.Join(want, "\n")
			for _, answer := range []string{
				"succeeded:true", "response_txn", "more:true", "TTL:-1", "type:DELETE", "compact_revision", "duplicate key",
				"too many operations", "lease not found", "lease already exists", "space exceeded", "has been compacted",
				"future revision", "key is not provided", "key not found",
			} {
				if !strings.Contains(all, answer) {
					t.Errorf("no request drew the answer %q", answer)
				}
			}
		})
	}
}

// A conversation is random requests, with the answers written down. The requests depend on the seed, and on no part of
// an answer that is not compared.
type conversation struct {
	t        *testing.T
	ctx      context.Context
	rng      *rand.Rand
	kv       pb.KVClient
	leases   pb.LeaseClient
	watches  pb.WatchClient
	revision int64
	answers  []string
}

const longTTL = 1000 // seconds, which no test lasts

func converse(t *testing.T, seed uint64, conn *grpc.ClientConn, setFull func(bool)) []string {
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	c := &conversation{
		t: t, ctx: ctx, rng: rand.New(rand.NewPCG(seed, 1)), revision: 1,
		kv: pb.NewKVClient(conn), leases: pb.NewLeaseClient(conn), watches: pb.NewWatchClient(conn),
	}
	for round := range 20 {
		finish := c.watch(round)
		setFull(round%5 == 4)
		for range 100 {
			c.request()
		}
		setFull(false)
		finish()
		if round%3 == 1 {
			ask(c, c.kv.Compact, &pb.CompactionRequest{Revision: c.revision - 5})
			ask(c, c.kv.Compact, &pb.CompactionRequest{Revision: c.revision - 5 + 10*int64(round%2)})
		}
	}
	c.expire()
	return c.answers
}

type answer interface{ GetHeader() *pb.ResponseHeader }

func ask[Req any, Resp answer](c *conversation,
	call func(context.Context, Req, ...grpc.CallOption) (Resp, error), req Req,
) {
	resp, err := call(c.ctx, req)
	if err != nil {
		c.answers = append(c.answers, fmt.Sprintf("%T{%v}: %v", req, req, err))
		return
	}
	header := resp.GetHeader()
	*header = pb.ResponseHeader{Revision: header.Revision}
	c.revision = header.Revision
	switch resp := any(resp).(type) {
	case *pb.LeaseTimeToLiveResponse:
		resp.TTL = min(resp.TTL, 1)
		slices.SortFunc(resp.Keys, bytes.Compare)
	case *pb.LeaseLeasesResponse:
		slices.SortFunc(resp.Leases, func(a, b *pb.LeaseStatus) int { return cmp.Compare(a.ID, b.ID) })
	}
	c.answers = append(c.answers, fmt.Sprintf("%T{%v}: %v", req, req, resp))
}

func (c *conversation) request() {
	switch n := c.rng.IntN(40); {
	case n < 16:
		ask(c, c.kv.Txn, c.txn(2))
	case n < 17:
		ask(c, c.kv.Txn, c.largeTxn())
	case n < 22:
		ask(c, c.kv.Put, c.put())
	case n < 27:
		ask(c, c.kv.Range, c.get())
	case n < 29:
		ask(c, c.kv.DeleteRange, c.delete())
	case n < 33:
		ask(c, c.leases.LeaseGrant, &pb.LeaseGrantRequest{ID: c.lease(), TTL: longTTL + c.rng.Int64N(9)})
	case n < 34:
		ask(c, c.leases.LeaseRevoke, &pb.LeaseRevokeRequest{ID: c.lease()})
	case n < 36:
		ask(c, c.leases.LeaseTimeToLive, &pb.LeaseTimeToLiveRequest{ID: c.lease(), Keys: c.oneIn(2)})
	case n < 37:
		ask(c, c.leases.LeaseLeases, &pb.LeaseLeasesRequest{})
	default:
		ask(c, c.keepAlive, &pb.LeaseKeepAliveRequest{ID: c.lease()})
	}
}

func (c *conversation) keepAlive(ctx context.Context, req *pb.LeaseKeepAliveRequest, _ ...grpc.CallOption,
) (*pb.LeaseKeepAliveResponse, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := c.leases.LeaseKeepAlive(ctx)
	must(c.t, err)
	must(c.t, stream.Send(req))
	return stream.Recv()
}

func (c *conversation) oneIn(n int) bool { return c.rng.IntN(n) == 0 }
func (c *conversation) lease() int64     { return 1 + c.rng.Int64N(4) }
func (c *conversation) value() []byte    { return []byte{byte('0' + c.rng.IntN(3))} }

func (c *conversation) key() []byte {
	if c.oneIn(150) {
		return nil
	}
	return []byte{byte('a' + c.rng.IntN(10))}
}

func (c *conversation) end() []byte {
	switch c.rng.IntN(12) {
	case 0:
		return []byte{0}
	case 1, 2:
		return []byte("k")
	}
	return nil
}

func (c *conversation) put() *pb.PutRequest {
	r := &pb.PutRequest{Key: c.key(), PrevKv: c.oneIn(3), IgnoreValue: c.oneIn(15), IgnoreLease: c.oneIn(30)}
	if !r.IgnoreValue || c.oneIn(5) {
		r.Value = c.value()
	}
	if c.oneIn(2) {
		r.Lease = c.lease()
	}
	return r
}

func (c *conversation) get() *pb.RangeRequest {
	r := &pb.RangeRequest{
		Key: c.key(), RangeEnd: c.end(), Limit: c.rng.Int64N(4), Serializable: c.oneIn(5), CountOnly: c.oneIn(8),
	}
	if c.oneIn(8) {
		r.Revision = max(0, c.revision+5-c.rng.Int64N(60))
	}
	return r
}

func (c *conversation) delete() *pb.DeleteRangeRequest {
	return &pb.DeleteRangeRequest{Key: c.key(), RangeEnd: c.end(), PrevKv: c.oneIn(2)}
}

func (c *conversation) compare() *pb.Compare {
	key, result := string(c.key()), []string{"=", "!=", "<", ">"}[c.rng.IntN(4)]
	revision := c.rng.Int64N(2) * (c.revision - c.rng.Int64N(10))
	compare := []clientv3.Cmp{
		clientv3.Compare(clientv3.Value(key), result, string(c.value())),
		clientv3.Compare(clientv3.Version(key), result, c.rng.IntN(3)),
		clientv3.Compare(clientv3.ModRevision(key), result, revision),
		clientv3.Compare(clientv3.CreateRevision(key), result, revision),
		clientv3.Compare(clientv3.LeaseValue(key), result, c.lease()),
	}[c.rng.IntN(5)]
	compare.RangeEnd = c.end()
	return (*pb.Compare)(&compare)
}

func (c *conversation) txn(depth int) *pb.TxnRequest {
	r := &pb.TxnRequest{Success: c.ops(depth), Failure: c.ops(depth)}
	for range c.rng.IntN(3) {
		r.Compare = append(r.Compare, c.compare())
	}
	return r
}

func (c *conversation) ops(depth int) (ops []*pb.RequestOp) {
	for range c.rng.IntN(4) {
		op := &pb.RequestOp{}
		switch n := c.rng.IntN(7 + depth); {
		case n < 3:
			op.Request = &pb.RequestOp_RequestPut{RequestPut: c.put()}
		case n < 6:
			op.Request = &pb.RequestOp_RequestRange{RequestRange: c.get()}
		case n < 7:
			op.Request = &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: c.delete()}
		default:
			op.Request = &pb.RequestOp_RequestTxn{RequestTxn: c.txn(depth - 1)}
		}
		ops = append(ops, op)
	}
	return ops
}

// largeTxn is a batch of about as many nested transactions as fit.
func (c *conversation) largeTxn() *pb.TxnRequest {
	nested := &pb.TxnRequest{Compare: slices.Repeat([]*pb.Compare{c.compare()}, 1+c.rng.IntN(2))}
	op := &pb.RequestOp{Request: &pb.RequestOp_RequestTxn{RequestTxn: nested}}
	return &pb.TxnRequest{Success: slices.Repeat([]*pb.RequestOp{op}, 126+c.rng.IntN(3))}
}

const lastKey = "z" // whose events tell a watch that it has seen the rest

// watch starts a watch: from now, from a little before, or from a revision that has been compacted. finish writes
// down its events, but not how they were grouped.
func (c *conversation) watch(round int) (finish func()) {
	ctx, cancel := context.WithCancel(c.ctx)
	req := &pb.WatchCreateRequest{
		Key: []byte("c"), RangeEnd: []byte{0}, PrevKv: c.oneIn(2),
		StartRevision: []int64{0, max(1, c.revision-3), 0, 2}[round%4],
	}
	if c.oneIn(3) {
		req.Filters = append(req.Filters, pb.WatchCreateRequest_FilterType(c.rng.IntN(2)))
	}
	stream, err := c.watches.Watch(ctx)
	must(c.t, err)
	must(c.t, stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: req}}))
	created, err := stream.Recv()
	must(c.t, err)
	c.answers = append(c.answers, fmt.Sprint("watch ", req, created.Created, created.Header.Revision))
	return func() {
		defer cancel()
		from := c.revision
		ask(c, c.kv.Put, &pb.PutRequest{Key: []byte(lastKey)})
		ask(c, c.kv.DeleteRange, &pb.DeleteRangeRequest{Key: []byte(lastKey)})
		for {
			resp, err := stream.Recv()
			must(c.t, err)
			if resp.Canceled {
				c.answers = append(c.answers, fmt.Sprint("compact_revision ", resp.CompactRevision))
				return
			}
			for _, event := range resp.Events {
				if string(event.Kv.Key) == lastKey && event.Kv.ModRevision > from {
					return
				}
				c.answers = append(c.answers, event.String())
			}
		}
	}
}

// expire lets the shortest of leases run out.
func (c *conversation) expire() {
	const id = 99
	defer c.watch(0)()
	ask(c, c.leases.LeaseGrant, &pb.LeaseGrantRequest{ID: id, TTL: 1})
	granted := c.revision
	ask(c, c.kv.Txn, &pb.TxnRequest{Success: []*pb.RequestOp{
		{Request: &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{Key: []byte("y"), Lease: id}}},
		{Request: &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{Key: []byte("x"), Lease: id}}},
	}})
	for {
		resp, err := c.kv.Range(c.ctx, &pb.RangeRequest{Key: []byte("x")})
		if must(c.t, err); resp.Header.Revision > granted+1 {
			break
		}
		time.Sleep(50 * time.Millisecond)
	}
	ask(c, c.keepAlive, &pb.LeaseKeepAliveRequest{ID: id})
}
