package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

const (
	recordPrefix  = "/etcdlock/"
	witnessPrefix = "/witness/"
)

func recordKey(name string) string {
	return fmt.Sprintf("%s%02d/%s", recordPrefix, etcdlock.Shard(name), name)
}

// An observer copies etcd's own account of a run into the history, without the library. It has a direct connection to
// each member, and takes each revision from whichever tells of it first.
type observer struct {
	log     *history.Log
	members []*clientv3.Client
	stop    context.CancelFunc
	tasks   sync.WaitGroup

	mu        sync.Mutex
	revision  int64 // all up to this one are in the history
	witnessed map[int64]bool
	err       error
}

func startObserver(cfg clientv3.Config, log *history.Log) (*observer, error) {
	ctx, stop := context.WithCancel(context.Background())
	o := &observer{log: log, stop: stop, revision: 1, witnessed: map[int64]bool{}}
	redial := backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1, MaxDelay: 100 * time.Millisecond}
	cfg.DialOptions = append(cfg.DialOptions,
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: redial, MinConnectTimeout: time.Minute}))
	for _, endpoint := range cfg.Endpoints {
		one := cfg
		one.Endpoints = []string{endpoint}
		member, err := clientv3.New(one)
		if err != nil {
			return nil, errors.Join(err, o.close())
		}
		o.members = append(o.members, member)
	}
	for _, member := range o.members {
		o.tasks.Go(func() { o.watch(ctx, member) })
		o.tasks.Go(func() { o.probe(ctx, member) })
	}
	return o, nil
}

// close also reports a hole in the history.
func (o *observer) close() error {
	o.stop()
	o.tasks.Wait()
	for _, member := range o.members {
		_ = member.Close()
	}
	return o.err
}

func (o *observer) seen() int64 {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.revision
}

func (o *observer) watch(ctx context.Context, member *clientv3.Client) {
	for ok := true; ok; ok = sleep(ctx, 50*time.Millisecond) {
		// This ends when a member that has fallen behind finds its revision compacted.
		for resp := range member.Watch(ctx, "/", clientv3.WithPrefix(), clientv3.WithRev(o.seen()+1)) {
			o.record(ctx, resp.Events)
		}
	}
}

func (o *observer) record(ctx context.Context, events []*clientv3.Event) {
	o.mu.Lock()
	defer o.mu.Unlock()
	known := o.revision // a revision's events come in one response
	for _, event := range events {
		kv, put := event.Kv, event.Type == clientv3.EventTypePut
		if kv.ModRevision <= known {
			continue
		}
		if kv.ModRevision > o.revision+1 {
			o.err = fmt.Errorf("the observer missed revisions %d to %d", o.revision+1, kv.ModRevision-1)
		}
		o.revision = kv.ModRevision
		e := history.Event{Revision: kv.ModRevision, Lease: kv.Lease}
		_, err := fmt.Sscanf(string(kv.Key), witnessPrefix+"%d", &e.Lease) // a delete does not name its lease
		isWitness := err == nil
		_, name, _ := strings.Cut(strings.TrimPrefix(string(kv.Key), recordPrefix), "/")
		switch {
		case isWitness && put:
			e.Kind = history.Witnessed
		case isWitness:
			e.Kind = history.LeaseEnd
		case put:
			e.Kind = history.Put
			e.Grant = history.Grant{Name: name, Holder: string(kv.Value), Token: etcdlock.Token(kv.ModRevision)}
			if !o.witnessed[kv.Lease] {
				o.witnessed[kv.Lease] = true
				o.tasks.Go(func() { o.witness(ctx, kv.Lease) })
			}
		default:
			e.Kind, e.Grant = history.Delete, history.Grant{Name: name}
		}
		o.log.Add(e)
	}
}

// witness attaches a key to a lease, which makes the lease's end an event. It does not prolong the lease.
func (o *observer) witness(ctx context.Context, lease int64) {
	_ = o.ask(ctx, func(ctx context.Context, member *clientv3.Client) error {
		_, err := member.Put(ctx, fmt.Sprint(witnessPrefix, lease), "", clientv3.WithLease(clientv3.LeaseID(lease)))
		if errors.Is(err, rpctypes.ErrLeaseNotFound) {
			return nil
		}
		return err
	})
}

// probe gives revisions an earliest time, as a watch gives them only a latest.
func (o *observer) probe(ctx context.Context, member *clientv3.Client) {
	for sleep(ctx, 150*time.Millisecond) {
		attempt, cancel := context.WithTimeout(ctx, time.Second)
		sent := history.Now()
		if resp, err := member.Get(attempt, "/"); err == nil {
			o.log.Add(history.Event{Kind: history.Probe, Start: sent, Revision: resp.Header.Revision, Term: resp.Header.RaftTerm})
		}
		cancel()
	}
}

// ask tries the members in turn until one gives request no error, or ctx ends.
func (o *observer) ask(ctx context.Context, request func(context.Context, *clientv3.Client) error) error {
	for i := 0; ; i++ {
		attempt, cancel := context.WithTimeout(ctx, time.Second)
		err := request(attempt, o.members[i%len(o.members)])
		cancel()
		if err == nil || !sleep(ctx, 50*time.Millisecond) {
			return err
		}
	}
}
