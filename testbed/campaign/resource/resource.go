// Package resource is what the campaign's locks protect: a service, outside etcd, with one value for each name.
//
// A value is a set of updates and a bank balance. A write gives back the value that it read, changed. The service does
// not compare the two, so only the locks and the fence keep an update from being lost, and the balances' total at zero.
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

// A Value is what a name has.
type Value struct {
	Newest  string // the ID of an update, which stands for the set of it and its ancestors
	Balance int64
}

type value struct {
	Value
	fence   etcdlock.Fence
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
	Verb    Verb
	Worker  string
	Grants  []history.Grant // of a read or a write
	Values  []Value         // of a write, one for each grant
	ID      string          // of a write
	Offered history.Grant
}

// A Reply answers a Request.
type Reply struct {
	Stale   bool
	Values  []Value
	Offered history.Grant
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
		r.offered = cmp.Or(waiting, req.Offered)
		return Reply{Offered: waiting}, nil
	case Take:
		waiting := r.offered
		r.offered = history.Grant{}
		return Reply{Offered: waiting}, nil
	}
	return Reply{}, fmt.Errorf("no such verb: %q", req.Verb)
}

func (r *Resource) read(req Request) (Reply, error) {
	var values []Value
	rep, err := r.access(req, history.StaleRead, func() {
		for _, g := range req.Grants {
			v := r.values[g.Name]
			v.reader, values = Reader{req.Worker, g}, append(values, v.Value)
		}
	})
	rep.Values = values
	return rep, err
}

func (r *Resource) write(req Request) (Reply, error) {
	return r.access(req, history.StaleWrite, func() {
		r.wrote[req.Worker] = r.log.Now()
		for i, g := range req.Grants {
			r.log.Add(history.Event{Kind: history.Write, ID: req.ID, Parent: req.Values[i].Newest, Grant: g})
			v := r.values[g.Name]
			v.Value, v.written, v.reader = Value{req.ID, req.Values[i].Balance}, r.wrote[req.Worker], Reader{}
		}
		if len(req.Grants) > 1 {
			var total int64
			for _, v := range r.values {
				total += v.Balance
			}
			r.log.Add(history.Event{Kind: history.Transfer, ID: req.ID, Total: total})
		}
	})
}

// access calls do inside the fences of all the request's names.
func (r *Resource) access(req Request, refusal history.Kind, do func()) (Reply, error) {
	fenced := func() error {
		do()
		return nil
	}
	for _, g := range req.Grants {
		if r.values[g.Name] == nil {
			r.values[g.Name] = &value{}
		}
		if inner := fenced; r.fenced {
			fenced = func() error { return r.values[g.Name].fence.Do(g.Token, inner) }
		}
	}
	err := fenced()
	if errors.Is(err, etcdlock.ErrStale) {
		r.log.Add(history.Event{Kind: refusal, ID: req.ID, Grant: req.Grants[0]})
		return Reply{Stale: true}, nil
	}
	return Reply{}, err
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
