package world

import (
	"context"
	"errors"
	"fmt"
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/etcdlock/etcdlock/testbed/campaign/history"
	"github.com/etcdlock/etcdlock/testbed/campaign/resource"
	"github.com/etcdlock/etcdlock/testbed/campaign/workload"
	"github.com/etcdlock/etcdlock/testbed/sim/model"
)

var errDead = errors.New("the worker was killed")

// A worker stands for a process.
type worker struct {
	*workload.Worker
	name string
	log  *history.Log
	link *model.Link
	etcd *clientv3.Client
	stop context.CancelFunc
	idle chan struct{} // closed when it has finished its turns

	mu      sync.Mutex
	resumed chan struct{} // nil unless it is paused
	dead    bool
}

func (w *world) startWorker() *worker {
	w.started++
	k := &worker{name: fmt.Sprint("w", w.started), link: w.cluster.NewLink(), idle: make(chan struct{})}
	k.log = w.memory.Log(k.name)
	cfg := k.link.ClientConfig()
	cfg.DialOptions = append(cfg.DialOptions,
		grpc.WithChainUnaryInterceptor(k.unary), grpc.WithChainStreamInterceptor(k.stream))
	cfg.DialOptions = append(cfg.DialOptions, workload.Tap(k.log, model.ClusterID)...)
	k.etcd = must(clientv3.New(cfg))
	k.Worker = must(workload.New(workload.Config{
		Name: k.name, Seed: w.seed, TTL: w.ttl, Log: k.log, Etcd: k.etcd,
		RenewEvery: w.renewEvery, ClusterID: w.clusterID, RightCluster: model.ClusterID,
		Actors: w.actors, Tick: w.tick, Semaphore: w.semaphore, Queues: w.queues, MayLackSpace: true, Simulated: true,
		Resource: func(req resource.Request) (resource.Reply, error) {
			k.awaitResume()
			k.mu.Lock()
			defer k.mu.Unlock()
			if k.dead {
				return resource.Reply{}, errDead
			}
			return w.resource.Serve(req)
		},
	}))
	var ctx context.Context
	ctx, k.stop = context.WithCancel(w.working)
	go func() {
		defer close(k.idle)
		k.Run(ctx)
	}()
	return k
}

// kill cuts the worker off from etcd, the resource and the history. Its goroutines then end unseen, in bury.
func (k *worker) kill() {
	k.mu.Lock()
	k.link.Set(model.Trouble{Refused: true})
	_ = k.log.Close()
	k.dead = true
	k.mu.Unlock()
	_ = k.etcd.Close()
	k.stop()
}

func (k *worker) bury() {
	<-k.idle
	k.Close()
}

// pause stops each goroutine of the worker where it next sends or receives, to etcd or the resource, whatever its
// context says. Fake time cannot stop a goroutine anywhere else, so timers still fire.
func (k *worker) pause() (resume func()) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.resumed = make(chan struct{})
	return func() {
		k.mu.Lock()
		defer k.mu.Unlock()
		close(k.resumed)
		k.resumed = nil
	}
}

func (k *worker) awaitResume() {
	k.mu.Lock()
	resumed := k.resumed
	k.mu.Unlock()
	if resumed != nil {
		<-resumed
	}
}

func (k *worker) unary(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn,
	invoke grpc.UnaryInvoker, opts ...grpc.CallOption,
) error {
	k.awaitResume()
	defer k.awaitResume()
	return invoke(ctx, method, req, reply, cc, opts...)
}

func (k *worker) stream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string,
	open grpc.Streamer, opts ...grpc.CallOption,
) (grpc.ClientStream, error) {
	k.awaitResume()
	stream, err := open(ctx, desc, cc, method, opts...)
	if err != nil {
		return nil, err
	}
	return pausingStream{stream, k}, nil
}

type pausingStream struct {
	grpc.ClientStream
	worker *worker
}

func (s pausingStream) SendMsg(m any) error {
	s.worker.awaitResume()
	return s.ClientStream.SendMsg(m)
}

func (s pausingStream) RecvMsg(m any) error {
	defer s.worker.awaitResume()
	return s.ClientStream.RecvMsg(m)
}
