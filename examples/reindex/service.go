package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"sync"

	"github.com/etcdlock/etcdlock"
)

const maxIndexBytes = 1 << 20

// state is the service's one file. The token is in the same file as the index so that one cannot be lost, or
// restored from a backup, without the other.
type state struct {
	Largest etcdlock.Token `json:"largest"`
	Index   []string       `json:"index"`
}

// A service serves the index that is in the file at path. Only one may use a file at a time.
type service struct {
	path   string
	server *http.Server
	served sync.WaitGroup
	err    error // why Serve returned
}

// startService listens on a free loopback port, and returns the service and its address.
func startService(path string) (*service, string, error) {
	s := &service{path: path}
	saved, err := load(path)
	if err != nil {
		return nil, "", err
	}
	// The Fence saves a new holder's token before its first read. Otherwise a restart between that read and its write
	// would let the holder before it back in.
	f := etcdlock.NewFence(saved.Largest, func(token etcdlock.Token) error {
		return s.update(func(saved *state) { saved.Largest = token })
	})
	fence := func(*http.Request) *etcdlock.Fence { return f }
	mux := http.NewServeMux()
	mux.Handle("GET /index", etcdlock.FenceHandler(fence, http.HandlerFunc(s.get)))
	mux.Handle("PUT /index", etcdlock.FenceHandler(fence, http.HandlerFunc(s.put)))

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, "", err
	}
	s.server = &http.Server{Handler: mux}
	s.served.Go(func() { s.err = s.server.Serve(listener) })
	return s, listener.Addr().String(), nil
}

// stop waits for running handlers, so that none of them writes the file under the next service.
func (s *service) stop() error {
	err := s.server.Shutdown(context.Background())
	s.served.Wait()
	if !errors.Is(s.err, http.ErrServerClosed) {
		return s.err
	}
	return err
}

func (s *service) get(w http.ResponseWriter, _ *http.Request) {
	saved, err := load(s.path)
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(saved.Index) // fails only if the client has gone
}

func (s *service) put(w http.ResponseWriter, r *http.Request) {
	var index []string
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxIndexBytes))
	if err == nil {
		err = json.Unmarshal(body, &index)
	}
	if err == nil && index == nil {
		err = errors.New("got null")
	}
	if err != nil {
		http.Error(w, "want a JSON array of strings, of at most 1 MiB: "+err.Error(), http.StatusBadRequest)
		return
	}
	if err := s.update(func(saved *state) { saved.Index = index }); err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.WriteHeader(http.StatusNoContent)
}

// update changes the file. It runs only inside the fence, so one at a time.
func (s *service) update(change func(*state)) error {
	saved, err := load(s.path)
	if err != nil {
		return err
	}
	change(&saved)
	data, err := json.Marshal(saved)
	if err != nil {
		return err
	}
	return replaceFile(s.path, data)
}

// load fails on a damaged file: to start afresh would be to accept every old token.
func load(path string) (state, error) {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return state{Index: []string{}}, nil
	}
	if err != nil {
		return state{}, err
	}
	var saved state
	if err := json.Unmarshal(data, &saved); err != nil {
		return state{}, fmt.Errorf("%s is damaged: %w", path, err)
	}
	if saved.Largest < 1 {
		return state{}, fmt.Errorf("%s is damaged: it has no token", path)
	}
	return saved, nil
}

// replaceFile leaves the old contents or the new, whenever the machine stops, and the new once it has returned nil.
func replaceFile(path string, data []byte) error {
	file, err := os.Create(path + ".new")
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	if err := errors.Join(err, file.Sync(), file.Close()); err != nil {
		return err
	}
	if err := os.Rename(file.Name(), path); err != nil {
		return err
	}
	if runtime.GOOS == "windows" { // it cannot sync a folder
		return nil
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}
