package gate

import (
	"context"
	"sync"
)

// A Handler is the server's side of one request or stream, as far as a Gate can interrupt it.
type Handler struct {
	cancel context.CancelCauseFunc // of the handler's context
	// interrupted is apart from the handler's context. That can end first, as at a deadline, and the handler must then
	// still be able to answer, and still be interrupted if its client has stopped.
	interrupted context.Context
	interrupt   context.CancelCauseFunc

	mu    sync.Mutex // orders the start of a call before an interruption, and so before any wait for the calls
	calls sync.WaitGroup
}

// NewHandler returns a Handler, and the context to run it with. Call Close when the handler has returned.
func NewHandler(ctx context.Context) (*Handler, context.Context) {
	h := new(Handler)
	h.interrupted, h.interrupt = context.WithCancelCause(context.Background())
	ctx, h.cancel = context.WithCancelCause(ctx)
	return h, ctx
}

// Close ends the handler's context.
func (h *Handler) Close() { h.cancel(nil) }

// Interrupt ends the handler's context and its calls of IO with cause. It never blocks, and the first cause stays.
func (h *Handler) Interrupt(cause error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.interrupt(cause)
	h.cancel(cause)
}

// Err returns the cause of the interruption, or nil if there has been none.
func (h *Handler) Err() error { return context.Cause(h.interrupted) }

// IO runs a call that a stopped client can block for ever. An interruption makes IO return at once and leave the call
// running, so the call must use no memory of the handler's. After an interruption IO starts nothing.
//
// Deadlines cannot do this job. A gRPC stream has none, middleware often hides them, and HTTP/2 ends a write only once
// it has sent a reset, for which a full socket has no room.
func (h *Handler) IO(call func() (int, error)) (int, error) {
	type result struct {
		n        int
		err      error
		panicked any
	}
	done := make(chan result, 1)
	h.mu.Lock()
	if h.Err() == nil {
		h.calls.Go(func() {
			var r result
			defer func() {
				r.panicked = recover() // A server recovers from a panic only on the handler's goroutine.
				done <- r
			}()
			r.n, r.err = call()
		})
	}
	h.mu.Unlock()
	select {
	case r := <-done:
		if r.panicked != nil {
			panic(r.panicked)
		}
		return r.n, r.err
	case <-h.interrupted.Done():
		return 0, h.Err()
	}
}
