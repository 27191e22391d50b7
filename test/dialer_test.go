package test

import (
	"context"
	"net"
	"slices"
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
)

// A dialer makes an etcd client's connections, and can silence those that are open while new ones work, as a firewall does
// that has forgotten them.
type dialer struct {
	mu    sync.Mutex
	conns []*wire
}

func (d *dialer) configure(c *clientv3.Config) {
	c.DialOptions = append(c.DialOptions, grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
		if err != nil {
			return nil, err
		}
		w := &wire{Conn: conn, closed: make(chan struct{})}
		w.markClosed = sync.OnceFunc(func() { close(w.closed) })
		d.mu.Lock()
		defer d.mu.Unlock()
		d.conns = append(d.conns, w)
		return w, nil
	}))
}

func (d *dialer) dialled() []*wire {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.conns)
}

func (d *dialer) open() int {
	return len(slices.DeleteFunc(d.dialled(), func(w *wire) bool { return closed(w.closed) }))
}

// silence stops all traffic on the connections made so far, until resume is called.
func (d *dialer) silence() (resume func()) {
	resumed := make(chan struct{})
	for _, w := range d.dialled() {
		w.mu.Lock()
		w.resumed = resumed
		w.mu.Unlock()
	}
	return func() { close(resumed) }
}

type wire struct {
	net.Conn
	closed     chan struct{}
	markClosed func()

	mu      sync.Mutex
	resumed chan struct{} // nil if it was never silenced
}

func (w *wire) awaitPassage() {
	w.mu.Lock()
	resumed := w.resumed
	w.mu.Unlock()
	if resumed != nil {
		select {
		case <-resumed:
		case <-w.closed:
		}
	}
}

func (w *wire) Read(p []byte) (int, error) {
	defer w.awaitPassage()
	return w.Conn.Read(p)
}

func (w *wire) Write(p []byte) (int, error) {
	w.awaitPassage()
	return w.Conn.Write(p)
}

func (w *wire) Close() error {
	w.markClosed()
	return w.Conn.Close()
}
