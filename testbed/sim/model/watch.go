package model

import (
	"context"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
)

func (s service) Watch(stream pb.Watch_WatchServer) error {
	return relay(stream, route.passesWatches, s.watch)
}

// watch leaves out fragments and the progress notifications that come by themselves every ten minutes.
func (s service) watch(ctx context.Context, m *member, requests <-chan *pb.WatchRequest,
	send func(*pb.WatchResponse),
) error {
	w := watchStream{m, m.store.NewWatchStream(), map[mvcc.WatchID]bool{}}
	defer w.Close()
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case news := <-w.Chan():
			if news.CompactRevision != 0 {
				s.c.count(WatchCompacted)
			}
			send(w.response(ctx, news))
		case r := <-requests:
			switch create, cancel := r.GetCreateRequest(), r.GetCancelRequest(); {
			case create != nil:
				send(w.create(create))
			case cancel == nil:
				w.RequestProgressAll()
			case w.Cancel(mvcc.WatchID(cancel.WatchId)) == nil:
				send(&pb.WatchResponse{Header: m.header(), WatchId: cancel.WatchId, Canceled: true})
			}
		}
	}
}

type watchStream struct {
	member *member
	mvcc.WatchStream
	wantsPrevious map[mvcc.WatchID]bool
}

func (w watchStream) create(r *pb.WatchCreateRequest) *pb.WatchResponse {
	var filters []mvcc.FilterFunc
	for _, filter := range r.Filters {
		filters = append(filters, func(e mvccpb.Event) bool {
			return (e.Type == mvccpb.PUT) == (filter == pb.WatchCreateRequest_NOPUT)
		})
	}
	end := r.RangeEnd
	if string(end) == "\x00" {
		end = []byte{} // which the store, unlike nil, takes for no end
	}
	id, err := w.Watch(mvcc.WatchID(r.WatchId), r.Key, end, r.StartRevision, filters...)
	resp := &pb.WatchResponse{Header: w.member.header(), WatchId: int64(id), Created: true}
	if err != nil {
		resp.Canceled, resp.CancelReason = true, err.Error()
	}
	w.wantsPrevious[id] = r.PrevKv
	return resp
}

func (w watchStream) response(ctx context.Context, news mvcc.WatchResponse) *pb.WatchResponse {
	resp := &pb.WatchResponse{
		Header: w.member.header(), WatchId: int64(news.WatchID),
		CompactRevision: news.CompactRevision, Canceled: news.CompactRevision != 0,
	}
	resp.Header.Revision = news.Revision
	for _, e := range news.Events {
		if w.wantsPrevious[news.WatchID] {
			before, err := w.member.store.Range(ctx, e.Kv.Key, nil, mvcc.RangeOptions{Rev: e.Kv.ModRevision - 1})
			if err == nil && len(before.KVs) > 0 {
				e.PrevKv = &before.KVs[0]
			}
		}
		resp.Events = append(resp.Events, &e)
	}
	return resp
}
