package link

import (
	"bytes"
	"context"
	"io"
	"net"
	"sync"
	"time"
)

// AnyLoopbackPort is the address at which a listener gets a free port.
const AnyLoopbackPort = "127.0.0.1:0"

// maxChunks is how many reads can be in flight in one direction of a slow connection.
const maxChunks = 1 << 14

// Proxy holds a loopback port, and forwards its TCP connections to a target that can change.
type Proxy struct {
	listener net.Listener
	faults   *faults // nil if it has none
	ctx      context.Context
	cancel   context.CancelFunc
	wg       sync.WaitGroup

	mu         sync.Mutex
	target     string
	targetCtx  context.Context // ends the connections to target
	dropTarget context.CancelFunc
}

// NewProxy returns a proxy without faults, and as yet without a target.
func NewProxy() (*Proxy, error) {
	listener, err := net.Listen("tcp", AnyLoopbackPort)
	if err != nil {
		return nil, err
	}
	return newProxy(listener, nil), nil
}

func newProxy(listener net.Listener, f *faults) *Proxy {
	p := &Proxy{listener: listener, faults: f}
	p.ctx, p.cancel = context.WithCancel(context.Background())
	p.targetCtx, p.dropTarget = context.WithCancel(p.ctx)
	p.wg.Go(func() {
		for p.ctx.Err() == nil {
			conn, err := listener.Accept()
			if err != nil {
				time.Sleep(time.Millisecond) // closed, or out of descriptors for now
				continue
			}
			p.wg.Go(func() { p.serve(conn) })
		}
	})
	return p
}

// Addr returns the address for clients.
func (p *Proxy) Addr() string { return p.listener.Addr().String() }

// Retarget breaks the connections to the old target. While the target is "", the proxy hangs up on new ones.
func (p *Proxy) Retarget(target string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.dropTarget()
	p.target = target
	p.targetCtx, p.dropTarget = context.WithCancel(p.ctx)
}

// Close ends the proxy and waits for its goroutines.
func (p *Proxy) Close() {
	p.cancel()
	_ = p.listener.Close()
	p.wg.Wait()
}

func (p *Proxy) serve(client net.Conn) {
	defer client.Close()
	defer context.AfterFunc(p.ctx, func() { _ = client.Close() })()
	if p.faults != nil && !p.faults.awaitPassage(p.ctx, time.Time{}) {
		return
	}
	p.mu.Lock()
	target, ctx := p.target, p.targetCtx
	p.mu.Unlock()
	if target == "" {
		return
	}
	server, err := new(net.Dialer).DialContext(ctx, "tcp", target)
	if err != nil {
		return
	}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()

	p.wg.Go(func() { p.pipe(server, client, false) })
	p.pipe(client, server, true)
}

// pipe copies until either side ends, then closes dst, which ends the pipe of the other direction.
func (p *Proxy) pipe(dst, src net.Conn, delayed bool) {
	defer dst.Close()
	if p.faults == nil {
		_, _ = io.Copy(dst, src)
		return
	}

	// Reading runs ahead of writing, so that delays overlap instead of adding up.
	type chunk struct {
		data []byte
		sent time.Time // zero if the delay does not apply
	}
	chunks := make(chan *chunk, maxChunks)
	p.wg.Go(func() {
		defer close(chunks)
		buf := make([]byte, 32<<10)
		for {
			n, err := src.Read(buf)
			// The end of the stream is queued too, as an empty chunk: a cut must hide that as well.
			c := &chunk{data: bytes.Clone(buf[:n])}
			if delayed {
				c.sent = time.Now()
			}
			chunks <- c
			if err != nil {
				return
			}
		}
	})
	for c := range chunks {
		if p.faults.awaitPassage(p.ctx, c.sent) {
			_, _ = dst.Write(c.data) // if dst is broken, the other pipe finds out and closes src
		}
	}
}
