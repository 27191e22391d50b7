package etcdlock

import (
	"bytes"
	"errors"
	"io"
	"net/http"

	"github.com/etcdlock/etcdlock/internal/gate"
)

// TokenHeader is the request header that carries a fencing token, in decimal.
const TokenHeader = "Fencing-Token"

// largestHeader carries the high-water mark on a refusal. It distinguishes the fence's 412 from a 412 for If-Match and the like.
const largestHeader = "Fencing-Token-Largest"

// maxReadAhead bounds the memory that a request takes while it waits for the fence.
const maxReadAhead = 64 << 10

// FenceHandler checks the token in each request's [TokenHeader] against the [Fence] that fence returns for the request,
// and runs next while holding that Fence. It answers the following requests itself, with Cache-Control: no-store, and
// they never reach next:
//
//	428  no token
//	400  a malformed token, or more than one
//	404  fence returned nil: there is no such resource
//	412  a stale token; the header Fencing-Token-Largest has the largest seen
//	503  the request's context ended before its turn, or the Fence could not save the token
//
// The fence function is called concurrently, and must return the same Fence for the same resource every time. Like
// [http.Handle], FenceHandler panics if an argument is nil.
//
// The Fence is held until next returns, so requests for one resource run one at a time. A larger token interrupts the
// running request: its context ends, and its reads and writes fail, with a [*StaleError] as the cause. The interrupted
// request is answered with 412, though next may have done some of its work. There are two exceptions to the 412. If the
// response had already begun, it is aborted with [http.ErrAbortHandler]. If next still reports success, with a status
// below 400 and up to 64 KiB of body, that response is sent, unless the method is GET.
//
// The ResponseWriter that next gets is an [http.Flusher], an [http.Hijacker] and an [http.CloseNotifier], and works with
// [http.ResponseController].
//
// A request stops waiting for the Fence when its client disconnects. Over HTTP/1 the server notices a disconnection only once
// the body has been read, so FenceHandler reads a body of up to 64 KiB before it waits. A request with a larger or chunked
// body, or an Expect header, can still run for a client that has gone, but not after a newer holder's request has arrived.
//
// Work that outlives next is not fenced. An example is a call to another server that next abandons, as a reverse proxy
// does when its client disconnects. So put the fence in the process that has the data. [http.TimeoutHandler] also
// leaves work running, so it must wrap FenceHandler, and not next. Authenticate before FenceHandler too: a token is not
// a credential, and a forged token that is too large shuts every holder out.
//
// FenceHandler adds [TokenHeader] to the response's Vary header, for caches. The next handler may add values to Vary,
// but must not replace it.
func FenceHandler(fence func(*http.Request) *Fence, next http.Handler) http.Handler {
	if fence == nil || next == nil {
		panic(invalid("FenceHandler got nil; want a fence function and a handler"))
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// A cache that answered a new holder's read with an old holder's response would hide that read from the fence, whose
		// mark would then not rise.
		w.Header().Add("Vary", TokenHeader)
		values := r.Header.Values(TokenHeader)
		if len(values) == 0 {
			refuseRequest(w, "etcdlock: send the lock's token in the "+TokenHeader+" header",
				http.StatusPreconditionRequired)
			return
		}
		if len(values) > 1 {
			refuseRequest(w, "etcdlock: send only one "+TokenHeader+" header", http.StatusBadRequest)
			return
		}
		token, err := ParseToken(values[0])
		if err != nil {
			refuseRequest(w, err.Error(), http.StatusBadRequest)
			return
		}
		f := fence(r)
		if f == nil {
			refuseRequest(w, "etcdlock: no such fenced resource", http.StatusNotFound)
			return
		}
		readAhead(r)
		err = gate.ServeHTTP((*gate.Gate)(f), gateCall(token), next, w, r)
		if stale, ok := errors.AsType[*StaleError](err); ok {
			w.Header().Set(largestHeader, stale.Largest.String())
			refuseRequest(w, stale.Error(), http.StatusPreconditionFailed)
		} else if err != nil {
			// A client may still be listening, as when a deadline ended the context. Silence would be a 200.
			refuseRequest(w, err.Error(), http.StatusServiceUnavailable)
		}
	})
}

func refuseRequest(w http.ResponseWriter, reason string, status int) {
	w.Header().Set("Cache-Control", "no-store")
	http.Error(w, reason, status)
}

// readAhead moves a small body into memory, so that an HTTP/1 server starts to watch the connection. It leaves alone
// the requests whose client may be waiting for the handler: a stream, or one that expects 100 Continue.
func readAhead(r *http.Request) {
	small := r.Body != nil && r.ContentLength > 0 && r.ContentLength <= maxReadAhead
	if !small || r.ProtoMajor != 1 || r.Header.Get("Expect") != "" {
		return
	}
	// Middleware may have made the body longer than ContentLength, by decompressing it.
	head, err := io.ReadAll(io.LimitReader(r.Body, maxReadAhead+1))
	r.Body = &bufferedBody{ReadCloser: r.Body, head: bytes.NewReader(head), err: err}
}

// A bufferedBody reads as the body would have. It keeps the error, because net/http reports a truncated body only once.
type bufferedBody struct {
	io.ReadCloser
	head *bytes.Reader
	err  error // what ended the reading of head
}

func (b *bufferedBody) Read(p []byte) (int, error) {
	switch {
	case b.head.Len() > 0:
		return b.head.Read(p)
	case b.err != nil:
		return 0, b.err
	}
	return b.ReadCloser.Read(p)
}

// SendFenced sends a copy of req with token in [TokenHeader]. A nil client means [http.DefaultClient].
//
// If a [FenceHandler] refuses the token as stale, the error is a [*StaleError] and there is no response. Every other result
// is that of [http.Client.Do], including a 412 that did not come from the fence: check the status, and close the body.
func SendFenced(client *http.Client, req *http.Request, token Token) (*http.Response, error) {
	if req == nil {
		return nil, invalid("req is nil; want a request")
	}
	if err := checkToken(token); err != nil {
		if req.Body != nil {
			_ = req.Body.Close() // as Client.Do would have
		}
		return nil, err
	}
	if client == nil {
		client = http.DefaultClient
	}
	req = req.Clone(req.Context())
	if req.Header == nil {
		req.Header = http.Header{}
	}
	req.Header.Set(TokenHeader, token.String())
	resp, err := client.Do(req)
	if err != nil || resp.StatusCode != http.StatusPreconditionFailed {
		return resp, err
	}
	if largest, err := ParseToken(resp.Header.Get(largestHeader)); err == nil && largest > token {
		_ = resp.Body.Close()
		return nil, &StaleError{Token: token, Largest: largest}
	}
	return resp, nil
}
