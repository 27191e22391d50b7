package scenarios

import (
	"context"
	"net"
	"sync"
	"sync/atomic"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
)

// A wire is the TCP connections of one etcd client. Unlike a cluster.Link's, its faults spare later connections.
type wire struct {
	dials atomic.Int64

	mu    sync.Mutex
	conns []*wireConn
}

func (w *wire) attach(cfg clientv3.Config) clientv3.Config {
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithContextDialer(w.dial))
	return cfg
}

func (w *wire) dial(ctx context.Context, address string) (net.Conn, error) {
	w.dials.Add(1)
	tcp, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	conn := &wireConn{Conn: tcp}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.conns = append(w.conns, conn)
	return conn, nil
}

// reset breaks the connections, and both ends know.
func (w *wire) reset() { w.each(func(c *wireConn) { c.Close() }) }

// silence drops all further traffic of the connections, as a NAT does that has forgotten them.
func (w *wire) silence() { w.each(func(c *wireConn) { c.silent.Store(true) }) }

func (w *wire) each(fault func(*wireConn)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, conn := range w.conns {
		fault(conn)
	}
}

type wireConn struct {
	net.Conn
	silent atomic.Bool
}

func (c *wireConn) Read(p []byte) (int, error) {
	for {
		if n, err := c.Conn.Read(p); err != nil || !c.silent.Load() {
			return n, err
		}
	}
}

func (c *wireConn) Write(p []byte) (int, error) {
	if c.silent.Load() {
		return len(p), nil
	}
	return c.Conn.Write(p)
}
