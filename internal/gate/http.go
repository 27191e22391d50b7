package gate

import (
	"bufio"
	"context"
	"io"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"
	"time"
)

// maxCopy bounds each buffer between a handler and its connection.
const maxCopy = 64 << 10

// ServeHTTP runs next as an access of g. It returns an error if the request still needs an answer: next did not run, or
// it was interrupted and reported no success. If next is interrupted within its response, that response is aborted.
func ServeHTTP(g *Gate, call Call, next http.Handler, w http.ResponseWriter, r *http.Request) error {
	handler, ctx := NewHandler(r.Context())
	defer handler.Close()
	call.Handler = handler
	leave, err := g.Enter(ctx, call)
	if err != nil {
		return err
	}
	out := &response{w: w, ctx: ctx, handler: handler, header: w.Header().Clone()}
	in := r.WithContext(ctx)
	if r.Body != nil && r.Body != http.NoBody {
		in.Body = &requestBody{body: r.Body, handler: handler}
	}
	func() {
		defer out.endAbandonedIO(r)
		defer leave()
		// The server removes a form's temporary files through its own Request, and middleware reads the pattern there.
		defer func() { r.MultipartForm, r.Pattern = in.MultipartForm, in.Pattern }()
		next.ServeHTTP(out, in)
	}()
	return out.finish(r)
}

// A requestBody is a body whose reads an interruption ends.
type requestBody struct {
	body    io.ReadCloser
	handler *Handler
	buf     []byte
}

func (b *requestBody) Read(p []byte) (int, error) {
	if err := b.handler.Err(); err != nil { // An abandoned read keeps the buffer, and growing it would copy it.
		return 0, err
	}
	size := min(len(p), maxCopy)
	b.buf = slices.Grow(b.buf[:0], size)
	buf := b.buf[:size]
	n, err := b.handler.IO(func() (int, error) { return b.body.Read(buf) })
	return copy(p, buf[:n]), err
}

// Close can block too, because HTTP/1 reads the rest of the body.
func (b *requestBody) Close() error {
	_, err := b.handler.IO(func() (int, error) { return 0, b.body.Close() })
	return err
}

// A response is a ResponseWriter whose writes an interruption ends. It has a header of its own, because an abandoned
// write may still be reading the real one.
type response struct {
	w       http.ResponseWriter
	ctx     context.Context // the handler's
	handler *Handler
	header  http.Header
	buf     []byte
	begun   bool // w has been given a part of the response, so no refusal can take its place

	// A response that starts after the interruption is held back until the handler has left the Gate.
	heldStatus int
	heldBody   []byte
	incomplete bool // the handler was refused a part of the held response
}

func (r *response) Header() http.Header { return r.header }

// Unwrap lets an [http.ResponseController] reach the deadlines.
func (r *response) Unwrap() http.ResponseWriter { return r.w }

// holdBack reports whether the response is being held back. If it is not, the caller must pass status on to w.
func (r *response) holdBack(status int) bool {
	final := status >= http.StatusOK || status == http.StatusSwitchingProtocols
	switch {
	case r.begun:
		return false
	case r.handler.Err() == nil:
		r.begun = final
		r.copyHeader()
		return false
	case final && r.heldStatus == 0:
		r.heldStatus = status
	}
	return true
}

func (r *response) copyHeader() {
	clear(r.w.Header())
	maps.Copy(r.w.Header(), r.header.Clone())
}

func (r *response) WriteHeader(status int) {
	if !r.holdBack(status) {
		_, _ = r.handler.IO(func() (int, error) { r.w.WriteHeader(status); return 0, nil }) // A 1xx is sent at once.
	}
}

func (r *response) Write(p []byte) (written int, err error) {
	if r.holdBack(http.StatusOK) {
		if len(r.heldBody)+len(p) > maxCopy {
			r.incomplete = true
			return 0, r.handler.Err()
		}
		r.heldBody = append(r.heldBody, p...)
		return len(p), nil
	}
	// The check comes before each copy, because an abandoned write keeps the buffer.
	for err = r.handler.Err(); err == nil; {
		r.buf = append(r.buf[:0], p[written:min(len(p), written+maxCopy)]...)
		var n int
		n, err = r.handler.IO(func() (int, error) { return r.w.Write(r.buf) })
		if written += n; written == len(p) || n < len(r.buf) {
			break
		}
	}
	return written, err
}

func (r *response) Flush() { _ = r.FlushError() }

func (r *response) FlushError() error {
	r.incomplete = r.holdBack(http.StatusOK)
	_, err := r.handler.IO(func() (int, error) { return 0, http.NewResponseController(r.w).Flush() })
	return err
}

// CloseNotify is for routers that take it for granted, and panic without it, since every server's ResponseWriter has it.
func (r *response) CloseNotify() <-chan bool {
	gone := make(chan bool, 1)
	context.AfterFunc(r.ctx, func() { gone <- true })
	return gone
}

// Hijack returns a connection that an interruption closes.
func (r *response) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	if err := r.handler.Err(); err != nil {
		return nil, nil, err
	}
	conn, rw, err := http.NewResponseController(r.w).Hijack()
	if err == nil {
		r.begun = true
		context.AfterFunc(r.handler.interrupted, func() { _ = conn.Close() })
	}
	return conn, rw, err
}

// endAbandonedIO waits for the reads and writes that an interruption left running, since none may outlive ServeHTTP.
// Where the deadlines do not end them, they last until the client resumes or goes, but they no longer hold the Gate.
func (r *response) endAbandonedIO(req *http.Request) {
	if r.handler.Err() == nil {
		return
	}
	control, past := http.NewResponseController(r.w), time.Unix(1, 0)
	_ = control.SetReadDeadline(past)
	if r.begun {
		_ = control.SetWriteDeadline(past)
	}
	r.handler.calls.Wait()
	if req.ProtoMajor == 1 {
		// A read that times out cancels the context of every later request on the connection.
		r.w.Header().Set("Connection", "close")
		r.header.Set("Connection", "close")
	}
}

// finish completes the response after the handler has returned, or returns the error to answer with.
func (r *response) finish(req *http.Request) error {
	stale := r.handler.Err()
	switch {
	case stale == nil && !r.begun:
		r.copyHeader()
	case stale == nil:
		r.copyTrailers()
	case r.begun:
		// The handler may have stopped early, and the client must not take a part for the whole. Without a server, as
		// under a test's recorder, nothing would recover from the panic.
		if req.Context().Value(http.ServerContextKey) != nil {
			panic(http.ErrAbortHandler)
		}
	case r.heldStatus == 0 || r.heldStatus >= http.StatusBadRequest || r.incomplete || req.Method == http.MethodGet:
		// A GET changes nothing, and its handler may have cut the answer short when its context ended.
		return stale
	default:
		// The handler says that it made its change, and a refusal would tell the client the opposite.
		r.copyHeader()
		r.w.WriteHeader(r.heldStatus)
		_, _ = r.w.Write(r.heldBody)
	}
	return nil
}

func (r *response) copyTrailers() {
	for key, values := range r.header {
		if r.header["Trailer"] != nil || strings.HasPrefix(key, http.TrailerPrefix) {
			r.w.Header()[key] = values
		}
	}
}
