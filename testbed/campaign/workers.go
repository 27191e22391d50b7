package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/etcdlock/etcdlock/testbed/campaign/check"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

// A slot is one place in the crew. Its link to etcd outlives the workers that fill it.
type slot struct {
	id   string
	link *cluster.Link
	deaf atomic.Bool // its link is under a fault

	mu      sync.Mutex // held for as long as the worker is frozen or dead
	started int
	name    string
	process *cluster.Process
	input   io.WriteCloser
	idle    bell
}

// runs reports whether a worker's name is one of the slot's.
func (s *slot) runs(worker string) bool { return strings.HasPrefix(worker, s.id) }

// A bell rings when it is written to.
type bell chan struct{}

func (b bell) Write(p []byte) (int, error) {
	select {
	case b <- struct{}{}:
	default:
	}
	return len(p), nil
}

func (r *run) startWorkers() error {
	for i := range workerCount {
		link, err := r.cluster.Link()
		if err != nil {
			return err
		}
		s := &slot{id: fmt.Sprintf("w%d.", i), link: link}
		if err := r.startWorker(s); err != nil {
			return err
		}
		r.slots = append(r.slots, s)
	}
	return nil
}

func (r *run) startWorker(s *slot) error {
	s.started++
	s.name, s.idle = fmt.Sprint(s.id, s.started), make(bell, 1)
	stderr, err := os.Create(filepath.Join(r.dir, s.name+".log"))
	if err != nil {
		return err
	}
	defer stderr.Close()
	cmd := exec.Command(r.program, "-name", s.name, "-dir", r.dir, "-seed", fmt.Sprint(r.seed),
		"-ttl", r.profile.ttl.String(),
		"-resource", r.server.URL, "-endpoints", strings.Join(s.link.Endpoints(), ","))
	if r.passwords {
		cmd.Args = append(cmd.Args, "-user", user, "-password", password)
	}
	cmd.Env = append(os.Environ(), "GORACE=halt_on_error=1") // else a later kill would hide the race
	cmd.Stdout, cmd.Stderr = s.idle, stderr
	if s.input, err = cmd.StdinPipe(); err != nil {
		return err
	}
	process, err := cluster.StartProcess(cmd)
	if err == nil {
		s.process = process
	}
	return err
}

// crashed returns an error if the worker has ended, which it never does by itself.
func (s *slot) crashed() error {
	select {
	case <-s.process.Done():
		return errors.Join(fmt.Errorf("worker %s ended unasked; see its log", s.name), s.process.Err())
	default:
		return nil
	}
}

// drainWorkers has the workers finish what they are doing, and start nothing more.
func (r *run) drainWorkers(ctx context.Context, patience time.Duration) error {
	for _, s := range r.slots {
		if _, err := fmt.Fprintln(s.input); err != nil {
			return errors.Join(s.crashed(), err)
		}
	}
	for _, s := range r.slots {
		if err := s.await(ctx, s.idle, patience); err != nil {
			return err
		}
	}
	return nil
}

func (r *run) stopWorkers(ctx context.Context, patience time.Duration) error {
	for _, s := range r.slots {
		if err := errors.Join(s.crashed(), s.input.Close()); err != nil {
			return err
		}
	}
	for _, s := range r.slots {
		if err := s.await(ctx, s.process.Done(), patience); err != nil {
			return err
		}
		if err := s.process.Err(); err != nil {
			r.findings.Failf(check.API, "worker %s: %v; see its log", s.name, err)
		}
	}
	return nil
}

func (s *slot) await(ctx context.Context, signal <-chan struct{}, patience time.Duration) error {
	select {
	case <-signal:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(patience):
		return errors.Join(fmt.Errorf("worker %s did not finish within %v", s.name, patience), s.crashed())
	}
}

func (r *run) killWorkers() error {
	var err error
	for _, s := range r.slots {
		err = errors.Join(err, s.process.Kill())
	}
	return err
}
