// Package resource is what the campaign's locks protect: a service, outside etcd, with one value for each name.
//
// A value is a set of updates, and stands here as the ID of its newest one. A write gives the value that it read as its
// parent. The service does not compare the two, so only the locks and the fence keep an update from being lost.
package resource

import (
	"cmp"
	"errors"
	"fmt"
	"sync"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

// A Resource is safe for concurrent use.
type Resource struct {
	log    *history.Log
	fenced bool

	mu      sync.Mutex
	offered history.Grant
	values  map[string]*value
	wrote   map[string]history.Time // by worker
}

type value struct {
	fence   etcdlock.Fence
	newest  string
	written history.Time
	reader  Reader // until it writes
}

// A Reader is a worker that has read a value, and has yet to write it back.
type Reader struct {
	Worker string
	Grant  history.Grant
}

// A Verb says what a Request asks for. Each is a method of [Client].
type Verb string

// The verbs.
const (
	Read  Verb = "read"
	Write Verb = "write"
	Offer Verb = "offer"
	Take  Verb = "take"
)

// A Request is what a Client sends.
type Request struct {
	Verb       Verb
	Worker     string
	Grant      history.Grant
	ID, Parent string // of a write
}

// A Reply answers a Request.
type Reply struct {
	Stale bool
	Value string
	Grant history.Grant
}

// New returns an empty Resource. Unless it is fenced, it ignores tokens.
func New(log *history.Log, fenced bool) *Resource {
	return &Resource{log: log, fenced: fenced, values: map[string]*value{}, wrote: map[string]history.Time{}}
}

// Serve carries out a request.
func (r *Resource) Serve(req Request) (Reply, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch req.Verb {
	case Read:
		return r.read(req)
	case Write:
		return r.write(req)
	case Offer:
		waiting := r.offered
		r.offered = cmp.Or(waiting, req.Grant)
		return Reply{Grant: waiting}, nil
	case Take:
		waiting := r.offered
		r.offered = history.Grant{}
		return Reply{Grant: waiting}, nil
	}
	return Reply{}, fmt.Errorf("no such verb: %q", req.Verb)
}

func (r *Resource) read(req Request) (Reply, error) {
	return r.access(req, history.StaleRead, func(v *value) {
		v.reader = Reader{req.Worker, req.Grant}
	})
}

func (r *Resource) write(req Request) (Reply, error) {
	return r.access(req, history.StaleWrite, func(v *value) {
		r.log.Add(history.Event{Kind: history.Write, ID: req.ID, Parent: req.Parent, Grant: req.Grant})
		v.newest, v.written, v.reader = req.ID, r.log.Now(), Reader{}
		r.wrote[req.Worker] = v.written
	})
}

func (r *Resource) access(req Request, refusal history.Kind, do func(*value)) (Reply, error) {
	v := r.values[req.Grant.Name]
	if v == nil {
		v = &value{}
		r.values[req.Grant.Name] = v
	}
	token := req.Grant.Token
	if !r.fenced {
		token = 1 // equal tokens pass
	}
	err := v.fence.Do(token, func() error {
		do(v)
		return nil
	})
	if errors.Is(err, etcdlock.ErrStale) {
		r.log.Add(history.Event{Kind: refusal, ID: req.ID, Grant: req.Grant})
		return Reply{Stale: true}, nil
	}
	return Reply{Value: v.newest}, err
}

// Readers returns who is between a read and a write of the given names, in their order.
func (r *Resource) Readers(of []string) []Reader {
	r.mu.Lock()
	defer r.mu.Unlock()
	var readers []Reader
	for _, name := range of {
		if v := r.values[name]; v != nil && v.reader.Worker != "" {
			readers = append(readers, v.reader)
		}
	}
	return readers
}

// WrittenSince returns how many of the given names have been written since t, and how many workers have written.
func (r *Resource) WrittenSince(t history.Time, of []string) (names, workers int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, name := range of {
		if v := r.values[name]; v != nil && v.written > t {
			names++
		}
	}
	for _, wrote := range r.wrote {
		if wrote > t {
			workers++
		}
	}
	return names, workers
}
