// Package observer writes etcd's own account of a run into the history, without the library.
package observer

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

// The keys of a run. With passwords, etcd lets a user renew a lease only if it may write all the keys on it.
const (
	LibraryPrefix = "/etcdlock/"
	WitnessPrefix = "/witness/"
)

// RecordKey returns the key of a name's record.
func RecordKey(name string) string {
	return fmt.Sprintf("%s%02d/%s", LibraryPrefix, etcdlock.Shard(name), name)
}

// RecordName returns the name whose record has this key, if any has.
func RecordName(key []byte) (name string, ok bool) {
	_, name, _ = strings.Cut(strings.TrimPrefix(string(key), LibraryPrefix), "/")
	return name, RecordKey(name) == string(key)
}

// HintName returns the name whose hint has this key, if any has.
func HintName(key []byte) (name string, ok bool) {
	return strings.CutPrefix(string(key), LibraryPrefix+"next/")
}

// An Observer has a direct connection to each member, and takes each revision from whichever tells of it first.
type Observer struct {
	log     *history.Log
	members []*clientv3.Client
	stop    context.CancelFunc
	tasks   sync.WaitGroup

	mu        sync.Mutex
	revision  int64 // all up to this one are in the history
	witnessed map[int64]bool
	err       error
}

// Start observes a new cluster, through a client for each member. The caller closes those, after the Observer.
func Start(members []*clientv3.Client, log *history.Log) *Observer {
	ctx, stop := context.WithCancel(context.Background())
	o := &Observer{log: log, members: members, stop: stop, revision: 1, witnessed: map[int64]bool{}}
	for _, member := range o.members {
		o.tasks.Go(func() { o.watch(ctx, member) })
		o.tasks.Go(func() { o.probe(ctx, member) })
	}
	return o
}

// Close also reports a hole in the history.
func (o *Observer) Close() error {
	o.stop()
	o.tasks.Wait()
	return o.err
}

// Seen returns the revision up to which the history is whole.
func (o *Observer) Seen() int64 {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.revision
}

func (o *Observer) watch(ctx context.Context, member *clientv3.Client) {
	for ok := true; ok; ok = sleep(ctx, 50*time.Millisecond) {
		// This ends when a member that has fallen behind finds its revision compacted.
		// A stream keeps its first auth token, so each watch gets a new one.
		watcher := clientv3.NewWatcher(member)
		for resp := range watcher.Watch(ctx, "/", clientv3.WithPrefix(), clientv3.WithRev(o.Seen()+1)) {
			o.record(ctx, resp.Events)
		}
		_ = watcher.Close()
	}
}

func (o *Observer) record(ctx context.Context, events []*clientv3.Event) {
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
		_, err := fmt.Sscanf(string(kv.Key), WitnessPrefix+"%d", &e.Lease) // a delete does not name its lease
		isWitness := err == nil
		name, isRecord := RecordName(kv.Key)
		switch {
		case isWitness && put:
			e.Kind = history.Witnessed
		case isWitness:
			e.Kind = history.LeaseEnd
			delete(o.witnessed, e.Lease) // a late copy of its grant can bring it back
		case !isRecord: // a note or a hint
			continue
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
func (o *Observer) witness(ctx context.Context, lease int64) {
	_ = o.Ask(ctx, func(ctx context.Context, member *clientv3.Client) error {
		_, err := member.Put(ctx, fmt.Sprint(WitnessPrefix, lease), "", clientv3.WithLease(clientv3.LeaseID(lease)))
		if errors.Is(err, rpctypes.ErrLeaseNotFound) {
			return nil
		}
		return err
	})
}

// probe gives revisions an earliest time, as a watch gives them only a latest.
func (o *Observer) probe(ctx context.Context, member *clientv3.Client) {
	for sleep(ctx, 150*time.Millisecond) {
		attempt, cancel := context.WithTimeout(ctx, time.Second)
		sent := o.log.Now()
		if resp, err := member.Get(attempt, "/"); err == nil {
			o.log.Add(history.Event{Kind: history.Probe, Start: sent, Revision: resp.Header.Revision, Term: resp.Header.RaftTerm})
		}
		cancel()
	}
}

// Ask tries the members in turn until one gives request no error, or ctx ends.
func (o *Observer) Ask(ctx context.Context, request func(context.Context, *clientv3.Client) error) error {
	for i := 0; ; i++ {
		attempt, cancel := context.WithTimeout(ctx, time.Second)
		err := request(attempt, o.members[i%len(o.members)])
		cancel()
		if err == nil || !sleep(ctx, 50*time.Millisecond) {
			return err
		}
	}
}

// Records returns nil once etcd has none, and no notes or hints. Open Clients may keep their leases.
func Records(ctx context.Context, member *clientv3.Client) error {
	keys, err := member.Get(ctx, LibraryPrefix, clientv3.WithPrefix())
	if err != nil {
		return err
	}
	if len(keys.Kvs) > 0 {
		return fmt.Errorf("with the workers idle, etcd still has %v", keys.Kvs)
	}
	return nil
}

// Empty fails unless etcd has no key and no lease, and returns its revision.
func Empty(ctx context.Context, member *clientv3.Client) (revision int64, err error) {
	leases, err := member.Leases(ctx)
	if err != nil {
		return 0, err
	}
	keys, err := member.Get(ctx, "/", clientv3.WithPrefix())
	if err != nil {
		return 0, err
	}
	if len(leases.Leases) > 0 || len(keys.Kvs) > 0 {
		return 0, fmt.Errorf("etcd still has the leases %x and the keys %v", leases.Leases, keys.Kvs)
	}
	return keys.Header.Revision, nil
}

// Leftovers returns nil once etcd is empty, and the history has seen it get there.
func (o *Observer) Leftovers(ctx context.Context, member *clientv3.Client) error {
	revision, err := Empty(ctx, member)
	if seen := o.Seen(); err == nil && seen < revision {
		return fmt.Errorf("the observer has seen revision %d of %d", seen, revision)
	}
	return err
}

// sleep reports whether ctx lasted.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err() == nil
}
