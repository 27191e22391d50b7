package etcdlock

import (
	"errors"
	"net/http"
)

// TokenHeader is the request header that carries a fencing token, in decimal.
const TokenHeader = "Fencing-Token"

// largestHeader carries the fence's mark on a refusal. It is what tells that 412 from one for If-Match and the like.
const largestHeader = "Fencing-Token-Largest"

// FenceHandler runs next inside the [Fence] that fence returns for the request, with the token in [TokenHeader]. It
// answers these requests itself, and they never reach next:
//
//	428  no token
//	400  a malformed token, or more than one
//	404  fence returned nil: there is no such resource
//	412  a stale token; the header Fencing-Token-Largest has the largest accepted
//
// The fence function is called concurrently, and must return the same Fence for the same resource every time. Like
// [http.Handle], FenceHandler panics if an argument is nil.
//
// The Fence is held until next returns, so requests for one resource run one at a time, and a client that stalls while
// next reads or writes a body holds up the others: set the server's ReadTimeout and WriteTimeout.
//
// Work that outlives next is not fenced. That includes a call to another server which next gives up on, as a reverse
// proxy does when its client goes: fence in the process that has the data. For the same reason [http.TimeoutHandler]
// belongs outside this handler. So does authentication: a token is not a credential, and one that is too large shuts
// every holder out.
//
// FenceHandler adds [TokenHeader] to the response's Vary header, for caches. Let next add to Vary, and not set it.
func FenceHandler(fence func(*http.Request) *Fence, next http.Handler) http.Handler {
	if fence == nil || next == nil {
		panic(invalid("FenceHandler got nil; want a fence function and a handler"))
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// A cache that answered a new holder's read with an old holder's response would keep that read from the fence.
		w.Header().Add("Vary", TokenHeader)
		values := r.Header.Values(TokenHeader)
		if len(values) == 0 {
			http.Error(w, "etcdlock: send the lock's token in the "+TokenHeader+" header", http.StatusPreconditionRequired)
			return
		}
		if len(values) > 1 {
			http.Error(w, "etcdlock: send only one "+TokenHeader+" header", http.StatusBadRequest)
			return
		}
		token, err := ParseToken(values[0])
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		f := fence(r)
		if f == nil {
			http.Error(w, "etcdlock: no such fenced resource", http.StatusNotFound)
			return
		}
		err = f.Do(token, func() error {
			next.ServeHTTP(w, r)
			return nil
		})
		if stale, ok := errors.AsType[*StaleError](err); ok {
			w.Header().Set(largestHeader, stale.Largest.String())
			http.Error(w, stale.Error(), http.StatusPreconditionFailed)
		}
	})
}

// SendFenced sends a copy of req with token in [TokenHeader]. A nil client means [http.DefaultClient].
//
// If a [FenceHandler] refuses the token as stale, the error is a [*StaleError] and there is no response. Anything
// else is as from [http.Client.Do]: check the status, and close the body. That includes a 412 that is not the fence's.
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
