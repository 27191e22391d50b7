package test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/etcdlock/etcdlock"
)

// behindOneFence returns next behind a new Fence.
func behindOneFence(next http.HandlerFunc) http.Handler {
	var fence etcdlock.Fence
	return etcdlock.FenceHandler(func(*http.Request) *etcdlock.Fence { return &fence }, next)
}

func serveWithTokens(h http.Handler, path string, tokens ...string) *httptest.ResponseRecorder {
	req := httptest.NewRequest(http.MethodGet, path, nil)
	for _, token := range tokens {
		req.Header.Add(etcdlock.TokenHeader, token)
	}
	rec := httptest.NewRecorder()
	h.ServeHTTP(rec, req)
	return rec
}

func newFencedRequest(t *testing.T, url string, body io.Reader) *http.Request {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), http.MethodPut, url, body)
	if err != nil {
		t.Fatal(err)
	}
	return req
}

// fencedStatus is SendFenced for tests that need only the status.
func fencedStatus(client *http.Client, req *http.Request, token etcdlock.Token) (int, error) {
	resp, err := etcdlock.SendFenced(client, req, token)
	if err != nil {
		return 0, err
	}
	return resp.StatusCode, resp.Body.Close()
}

func TestFenceHandlerLetsOnlyCurrentTokensReachNext(t *testing.T) {
	t.Parallel()
	var reached bool
	h := behindOneFence(func(http.ResponseWriter, *http.Request) { reached = true })
	for _, c := range []struct {
		tokens []string
		status int
	}{
		{[]string{"7"}, 200},
		{nil, 428},
		{[]string{""}, 400},
		{[]string{"0"}, 400},
		{[]string{"-9"}, 400},
		{[]string{"+9"}, 400},
		{[]string{"9.0"}, 400},
		{[]string{`"9"`}, 400},
		{[]string{"9223372036854775808"}, 400},
		{[]string{"9", "9"}, 400},
		{[]string{"9", ""}, 400},
		{[]string{"9, 9"}, 400}, // as a proxy joins repeated headers
		{[]string{"6"}, 412},
		{[]string{"7"}, 200}, // no refused request raised the mark
		{[]string{"10"}, 200},
		{[]string{"9"}, 412},
	} {
		reached = false
		rec := serveWithTokens(h, "/", c.tokens...)
		if rec.Code != c.status || reached != (c.status == 200) {
			t.Errorf("tokens %q: status %d, reached next: %t; want %d", c.tokens, rec.Code, reached, c.status)
		}
		if vary := rec.Header().Get("Vary"); vary != etcdlock.TokenHeader {
			t.Errorf("tokens %q: Vary is %q", c.tokens, vary)
		}
		if caching := rec.Header().Get("Cache-Control"); (caching == "no-store") == reached {
			t.Errorf("tokens %q: Cache-Control is %q; want no-store on refusals alone", c.tokens, caching)
		}
	}
	if got := serveWithTokens(h, "/", "3").Header().Get("Fencing-Token-Largest"); got != "10" {
		t.Errorf("Fencing-Token-Largest is %q, want 10", got)
	}
}

func TestFenceHandlerKeepsResourcesApartAndRefusesUnknownOnes(t *testing.T) {
	t.Parallel()
	fences := map[string]*etcdlock.Fence{"/a": {}, "/b": {}}
	var reached []string
	h := etcdlock.FenceHandler(
		func(r *http.Request) *etcdlock.Fence { return fences[r.URL.Path] },
		http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { reached = append(reached, r.URL.Path) }))
	got := []int{serveWithTokens(h, "/a", "9").Code, serveWithTokens(h, "/b", "5").Code, serveWithTokens(h, "/c", "9").Code}
	if !slices.Equal(got, []int{200, 200, 404}) || !slices.Equal(reached, []string{"/a", "/b"}) {
		t.Errorf("statuses %v, and next saw %v", got, reached)
	}
	equal(t, "the 404's Cache-Control", serveWithTokens(h, "/c", "9").Header().Get("Cache-Control"), "no-store")
}

func TestFenceHandlerCoversTheWholeOfNext(t *testing.T) {
	t.Parallel()
	var steps []etcdlock.Token // the fence is its only guard
	h := behindOneFence(func(w http.ResponseWriter, r *http.Request) {
		token, _ := etcdlock.ParseToken(r.Header.Get(etcdlock.TokenHeader))
		steps = append(steps, token)
		w.WriteHeader(http.StatusOK)
		runtime.Gosched()
		steps = append(steps, token)
	})
	var running sync.WaitGroup
	for token := range etcdlock.Token(200) {
		running.Go(func() { serveWithTokens(h, "/", (token + 1).String()) })
	}
	running.Wait()
	if !slices.IsSorted(steps) || !slices.Contains(steps, 200) {
		t.Errorf("steps ran as %v; want them in order, up to 200", steps)
	}
}

func TestFenceHandlerKeepsItsMarkAndGoesOnAfterAPanic(t *testing.T) {
	t.Parallel()
	h := behindOneFence(func(_ http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/panic" {
			panic("from next")
		}
	})
	func() {
		defer func() {
			if got := recover(); got != "from next" {
				t.Errorf("recovered %v, want next's own panic", got)
			}
		}()
		serveWithTokens(h, "/panic", "9")
	}()
	if old, current := serveWithTokens(h, "/", "8").Code, serveWithTokens(h, "/", "9").Code; old != 412 || current != 200 {
		t.Errorf("the old token got %d and the current one %d; want 412 and 200", old, current)
	}
}

func TestFenceHandlerRejectsNilAtOnce(t *testing.T) {
	t.Parallel()
	for what, build := range map[string]func(){
		"fence": func() { etcdlock.FenceHandler(nil, http.NotFoundHandler()) },
		"next":  func() { etcdlock.FenceHandler(func(*http.Request) *etcdlock.Fence { return nil }, nil) },
	} {
		t.Run(what, func(t *testing.T) {
			defer func() {
				if err, _ := recover().(error); !errors.Is(err, etcdlock.ErrInvalid) {
					t.Errorf("recovered %v, want ErrInvalid", err)
				}
			}()
			build()
		})
	}
}

// An equal token interrupts nothing, so only the server's timeout can let the same holder's next request in.
func TestReadTimeoutFreesTheFenceFromAStalledBody(t *testing.T) {
	t.Parallel()
	entered, stalledRead := make(chan struct{}), make(chan error, 1)
	server := httptest.NewUnstartedServer(behindOneFence(func(_ http.ResponseWriter, r *http.Request) {
		if r.ContentLength != 0 {
			close(entered)
			_, err := io.ReadAll(r.Body)
			stalledRead <- err
		}
	}))
	server.Config.ReadHeaderTimeout, server.Config.ReadTimeout = time.Minute, 200*time.Millisecond
	server.Start()
	defer server.Close()

	body, stalled := io.Pipe()
	old := newFencedRequest(t, server.URL, body)
	var running sync.WaitGroup
	running.Go(func() { _, _ = fencedStatus(server.Client(), old, 5) })
	defer running.Wait()
	defer stalled.Close()
	<-entered
	if status, err := fencedStatus(server.Client(), newFencedRequest(t, server.URL, nil), 5); status != 200 || err != nil {
		t.Errorf("the next request got %d, %v", status, err)
	}
	select {
	case err := <-stalledRead:
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("the stalled read ended with %v, want the server's timeout", err)
		}
	default:
		t.Error("the next request got in beside the stalled one")
	}
}

func TestSendFencedReportsAStaleTokenWithTheLargest(t *testing.T) {
	t.Parallel()
	mux := http.NewServeMux()
	mux.Handle("/", behindOneFence(func(http.ResponseWriter, *http.Request) {}))
	mux.Handle("/moved", http.RedirectHandler("/", http.StatusTemporaryRedirect))
	server := httptest.NewServer(mux)
	defer server.Close()

	req := newFencedRequest(t, server.URL, nil)
	req.Header.Set(etcdlock.TokenHeader, "100")
	if status, err := fencedStatus(nil, req, 9); status != 200 || err != nil {
		t.Fatalf("got %d, %v", status, err)
	}
	if got := req.Header.Get(etcdlock.TokenHeader); got != "100" {
		t.Errorf("the caller's request now has token %q", got)
	}
	for what, req := range map[string]*http.Request{
		"plain":      req,
		"HEAD":       {Method: http.MethodHead, URL: req.URL},
		"redirected": newFencedRequest(t, server.URL+"/moved", strings.NewReader("body")),
	} {
		_, err := fencedStatus(server.Client(), req, 5)
		if stale, ok := errors.AsType[*etcdlock.StaleError](err); !ok || *stale != (etcdlock.StaleError{Token: 5, Largest: 9}) {
			t.Errorf("%s: got %v, want a refusal of 5 for 9", what, err)
		}
	}
}

func TestSendFencedTakesNothingElseForStale(t *testing.T) {
	t.Parallel()
	reply := func(status int, largest string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Fencing-Token-Largest", largest)
			w.WriteHeader(status)
		}
	}
	for what, c := range map[string]struct {
		next   http.HandlerFunc
		status int
	}{
		"If-Match": {func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("ETag", `"new"`)
			http.ServeContent(w, r, "", time.Time{}, strings.NewReader("index"))
		}, 412},
		"no larger token": {reply(412, "5"), 412},
		"not a token":     {reply(412, "many"), 412},
		"another status":  {reply(500, "9"), 500},
	} {
		server := httptest.NewServer(behindOneFence(c.next))
		req := newFencedRequest(t, server.URL, nil)
		req.Header.Set("If-Match", `"old"`)
		if status, err := fencedStatus(server.Client(), req, 5); status != c.status || err != nil {
			t.Errorf("%s: got %d, %v; want the response, with status %d", what, status, err, c.status)
		}
		server.Close()
	}
}

func TestSendFencedSendsNothingWhenItCannotStart(t *testing.T) {
	t.Parallel()
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("a request was sent") }))
	defer server.Close()
	if _, err := fencedStatus(server.Client(), nil, 5); !errors.Is(err, etcdlock.ErrInvalid) {
		t.Errorf("nil request: %v", err)
	}
	body, writer := io.Pipe()
	if _, err := fencedStatus(server.Client(), newFencedRequest(t, server.URL, body), 0); !errors.Is(err, etcdlock.ErrInvalid) {
		t.Errorf("zero token: %v", err)
	}
	if _, err := writer.Write(nil); !errors.Is(err, io.ErrClosedPipe) {
		t.Errorf("writing to the unsent body: %v, want it closed", err)
	}
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := fencedStatus(server.Client(), newFencedRequest(t, server.URL, nil).WithContext(ended), 5); !errors.Is(err, context.Canceled) {
		t.Errorf("ended context: %v", err)
	}
}
