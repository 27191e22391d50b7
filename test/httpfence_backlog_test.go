package test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/iotest"

	"github.com/etcdlock/etcdlock"
)

func TestRequestsWhoseClientsHaveGoneLeaveTheBacklog(t *testing.T) {
	t.Parallel()
	for what, c := range map[string]struct {
		requests int64
		body     string
		http2    bool
	}{
		"no body":      {400, "", false},
		"a small body": {400, "body", false},
		"64 KiB":       {8, strings.Repeat("x", 64<<10), false},
		"HTTP/2":       {8, strings.Repeat("x", 65<<10), true},
	} {
		t.Run(what, func(t *testing.T) {
			var fence etcdlock.Fence
			var arrived, left, ran atomic.Int64
			fenced := etcdlock.FenceHandler(
				func(*http.Request) *etcdlock.Fence { arrived.Add(1); return &fence },
				http.HandlerFunc(func(http.ResponseWriter, *http.Request) { ran.Add(1) }))
			server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				defer left.Add(1)
				fenced.ServeHTTP(w, r)
			}))
			if server.EnableHTTP2 = c.http2; c.http2 {
				server.StartTLS()
			} else {
				server.Start()
			}
			defer server.Close()

			noError(t, fence.Do(5, func() error { // the slow handler
				var clients sync.WaitGroup
				defer clients.Wait()
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				for range c.requests {
					req := newFencedRequest(t, server.URL, strings.NewReader(c.body)).WithContext(ctx)
					clients.Go(func() { _, _ = fencedStatus(server.Client(), req, 5) })
				}
				eventually(t, "the requests to arrive", func() bool { return arrived.Load() == c.requests })
				cancel()
				eventually(t, "the requests to stop waiting", func() bool { return left.Load() == c.requests })
				return nil
			}))
			status, err := fencedStatus(server.Client(), newFencedRequest(t, server.URL, nil), 6)
			noError(t, err)
			equal(t, "the new holder's status", status, http.StatusOK)
			equal(t, "the requests that ran", ran.Load(), 1)
		})
	}
}

func TestRequestThatDidNotRunIsNeverASuccess(t *testing.T) {
	t.Parallel()
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	failing := etcdlock.NewFence(0, func(etcdlock.Token) error { return errors.New("the disk is full") })
	for reason, c := range map[string]struct {
		ctx   context.Context
		fence *etcdlock.Fence
	}{
		"context canceled": {ended, new(etcdlock.Fence)},
		"the disk is full": {t.Context(), failing},
	} {
		req := httptest.NewRequestWithContext(c.ctx, http.MethodGet, "/", nil)
		req.Header.Set(etcdlock.TokenHeader, "5")
		rec := httptest.NewRecorder()
		etcdlock.FenceHandler(func(*http.Request) *etcdlock.Fence { return c.fence },
			http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("next ran") })).ServeHTTP(rec, req)
		equal(t, "the status", rec.Code, http.StatusServiceUnavailable)
		equal(t, "Cache-Control", rec.Header().Get("Cache-Control"), "no-store")
		if !strings.Contains(rec.Body.String(), reason) {
			t.Errorf("the answer %q does not say %q", rec.Body, reason)
		}
	}
}

func TestNextReadsTheBodyAsItCame(t *testing.T) {
	t.Parallel()
	long := strings.Repeat("0123456789", 20_000)
	for what, c := range map[string]struct {
		body io.Reader
		want string
		err  error
	}{
		"whole":                   {strings.NewReader("0123456789"), "0123456789", nil},
		"longer than it declared": {strings.NewReader(long), long, nil},
		// As with net/http's truncated body, the error comes once and EOF follows.
		"broken": {iotest.TimeoutReader(strings.NewReader("01234")), "01234", iotest.ErrTimeout},
	} {
		req := httptest.NewRequest(http.MethodPut, "/", c.body)
		req.ContentLength = 10
		req.Header.Set(etcdlock.TokenHeader, "5")
		var got []byte
		var err error
		behindOneFence(func(_ http.ResponseWriter, r *http.Request) { got, err = io.ReadAll(r.Body) }).
			ServeHTTP(httptest.NewRecorder(), req)
		if string(got) != c.want || !errors.Is(err, c.err) {
			t.Errorf("%s: read %d bytes, %v; want %d, %v", what, len(got), err, len(c.want), c.err)
		}
	}
}

func TestOnlySmallBodiesThatAreOnTheirWayAreReadAhead(t *testing.T) {
	t.Parallel()
	for what, change := range map[string]func(*http.Request){
		"large":        func(r *http.Request) { r.ContentLength = 64<<10 + 1 },
		"chunked":      func(r *http.Request) { r.ContentLength = -1 },
		"100-continue": func(r *http.Request) { r.Header.Set("Expect", "100-continue") },
		"HTTP/2":       func(r *http.Request) { r.ProtoMajor = 2 },
	} {
		body := strings.NewReader("body")
		req := httptest.NewRequest(http.MethodPut, "/", body)
		req.Header.Set(etcdlock.TokenHeader, "5")
		change(req)
		behindOneFence(func(http.ResponseWriter, *http.Request) {}).ServeHTTP(httptest.NewRecorder(), req)
		equal(t, "the unread bytes of the body that is "+what, body.Len(), len("body"))
	}
}
