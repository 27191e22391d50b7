// Package resource is what the campaign's locks protect: an HTTP service, outside etcd, with one value for each name.
//
// A value is a set of updates, and stands here as the ID of its newest one. A write gives the value that it read as its
// parent. The service does not compare the two, so only the locks and the fence keep an update from being lost.
package resource

import (
	"encoding/json"
	"errors"
	"net/http"
	"net/http/httptest"
	"sync"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

// A Server serves on loopback until Close.
type Server struct {
	*httptest.Server
	log     *history.Log
	fenced  bool
	handoff chan history.Grant

	mu     sync.Mutex
	values map[string]*value
	wrote  map[string]history.Time // by worker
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

type request struct {
	Worker     string
	Grant      history.Grant
	ID, Parent string // of a write
}

type reply struct {
	Stale bool
	Value string
	Grant history.Grant
}

// Start starts a Server. Unless it is fenced, it ignores tokens.
func Start(log *history.Log, fenced bool) *Server {
	s := &Server{
		log: log, fenced: fenced, handoff: make(chan history.Grant, 1),
		values: map[string]*value{}, wrote: map[string]history.Time{},
	}
	mux := http.NewServeMux()
	for path, serve := range map[string]func(request) (reply, error){
		"/read": s.read, "/write": s.write, "/offer": s.offer, "/take": s.take,
	} {
		mux.HandleFunc("POST "+path, func(w http.ResponseWriter, r *http.Request) {
			var (
				req request
				rep reply
			)
			err := json.NewDecoder(r.Body).Decode(&req)
			if err == nil {
				s.mu.Lock()
				rep, err = serve(req)
				s.mu.Unlock()
			}
			if err != nil {
				http.Error(w, err.Error(), http.StatusBadRequest)
				return
			}
			_ = json.NewEncoder(w).Encode(rep) // the worker may have been killed
		})
	}
	s.Server = httptest.NewServer(mux)
	return s
}

func (s *Server) read(req request) (reply, error) {
	return s.access(req, history.StaleRead, func(v *value) {
		v.reader = Reader{req.Worker, req.Grant}
	})
}

func (s *Server) write(req request) (reply, error) {
	return s.access(req, history.StaleWrite, func(v *value) {
		s.log.Add(history.Event{Kind: history.Write, ID: req.ID, Parent: req.Parent, Grant: req.Grant})
		v.newest, v.written, v.reader = req.ID, history.Now(), Reader{}
		s.wrote[req.Worker] = v.written
	})
}

func (s *Server) access(req request, refusal history.Kind, do func(*value)) (reply, error) {
	v := s.values[req.Grant.Name]
	if v == nil {
		v = &value{}
		s.values[req.Grant.Name] = v
	}
	token := req.Grant.Token
	if !s.fenced {
		token = 1 // equal tokens pass
	}
	err := v.fence.Do(token, func() error {
		do(v)
		return nil
	})
	if errors.Is(err, etcdlock.ErrStale) {
		s.log.Add(history.Event{Kind: refusal, ID: req.ID, Grant: req.Grant})
		return reply{Stale: true}, nil
	}
	return reply{Value: v.newest}, err
}

func (s *Server) offer(req request) (reply, error) {
	select {
	case s.handoff <- req.Grant:
		return reply{}, nil
	default:
		return reply{Grant: req.Grant}, nil
	}
}

func (s *Server) take(request) (reply, error) {
	select {
	case g := <-s.handoff:
		return reply{Grant: g}, nil
	default:
		return reply{}, nil
	}
}

// Readers returns who is between a read and a write of the given names, in their order.
func (s *Server) Readers(of []string) []Reader {
	s.mu.Lock()
	defer s.mu.Unlock()
	var readers []Reader
	for _, name := range of {
		if v := s.values[name]; v != nil && v.reader.Worker != "" {
			readers = append(readers, v.reader)
		}
	}
	return readers
}

// WrittenSince returns how many of the given names have been written since t, and how many workers have written.
func (s *Server) WrittenSince(t history.Time, of []string) (names, workers int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, name := range of {
		if v := s.values[name]; v != nil && v.written > t {
			names++
		}
	}
	for _, wrote := range s.wrote {
		if wrote > t {
			workers++
		}
	}
	return names, workers
}
