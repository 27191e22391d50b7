package main

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/connect"
	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/supervise"
)

// action is a command's use of the library. A shutdown signal ends its context, but not the connection, so that a lock
// can still be released.
type action func(context.Context, *etcdlock.Client) error

// briefly is withClient under --command-timeout.
func (s *settings) briefly(use action) error {
	s.brief = true
	return s.withClient(use)
}

// withClient connects, and calls use.
func (s *settings) withClient(use action) error {
	if err := s.load(); err != nil {
		return err
	}
	var timeout time.Duration
	if s.brief {
		timeout = s.etcd.CommandTimeout.Duration
	}
	shutdown := supervise.ShutdownContext()
	client, err := s.connect(shutdown, cmp.Or(s.etcd.DialTimeout.Duration, timeout))
	if err != nil {
		return cmp.Or(context.Cause(shutdown), err)
	}
	ctx, cancel := within(shutdown, timeout)
	defer cancel()
	err = use(ctx, client)
	// Close clears up after calls that were cut short. In an outage that would overrun a time limit, and the lease does
	// the same work.
	closing, closed := context.WithTimeout(context.Background(), answerTime)
	go func() {
		defer closed()
		client.Close()
	}()
	<-closing.Done()
	if errors.Is(err, context.Canceled) && shutdown.Err() != nil {
		return context.Cause(shutdown)
	}
	return s.conn.Explain(err)
}

// connect returns a Client. Under a timeout or -w, it tries until a quorum has answered or the shorter limit has passed.
func (s *settings) connect(ctx context.Context, timeout time.Duration) (client *etcdlock.Client, err error) {
	s.began = time.Now()
	// A --dial-timeout that comes from the environment was set for etcdctl, and must not cut a wait short.
	if limit := max(s.maxWait, answerTime); s.maxWait > 0 &&
		(timeout == 0 || timeout > limit || !s.command.Flags().Changed("dial-timeout")) {
		timeout = limit
	}
	ctx, cancel := within(ctx, timeout)
	defer cancel()
	var told sync.Once
	err = connect.Insist(ctx, func() error {
		client, err = s.open(ctx, timeout > 0)
		if errors.Is(err, etcdlock.ErrUnavailable) && s.maxWait > 0 && ctx.Err() == nil {
			told.Do(func() { say("still waiting, but %v", err) })
		}
		return err
	})
	return client, err
}

// open is one try of connect's. Any answer to the probe will do: the command will meet a refusal itself.
func (s *settings) open(ctx context.Context, probe bool) (*etcdlock.Client, error) {
	endpoints, err := s.etcd.Endpoints(ctx)
	if err != nil {
		return nil, err
	}
	if s.conn, err = s.etcd.Dial(ctx, endpoints, endpoints); err != nil {
		return nil, err
	}
	client, err := etcdlock.New(s.conn.Client, s.locks)
	if err != nil || !probe {
		return client, err
	}
	if _, err = client.Inspect(ctx, "etcdlock-probe"); !errors.Is(err, etcdlock.ErrUnavailable) && ctx.Err() == nil {
		return client, nil
	}
	client.Close()
	defer s.conn.Close()
	return nil, s.conn.Explain(errors.Join(ctx.Err(), err))
}

// within is context.WithTimeout, but takes 0 for no timeout.
func within(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	if timeout == 0 {
		return ctx, func() {}
	}
	return context.WithTimeout(ctx, timeout)
}
