package test

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"mime/multipart"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/internal/faketime"
)

var httpProtocols = []string{"HTTP1", "HTTP1 with TLS", "HTTP2"}

// newProtocolServer starts a server that has no timeouts.
func newProtocolServer(t *testing.T, protocol string, h http.Handler) *httptest.Server {
	server := httptest.NewUnstartedServer(h)
	server.Config.ConnContext = func(ctx context.Context, conn net.Conn) context.Context {
		if secure, ok := conn.(interface{ NetConn() net.Conn }); ok {
			conn = secure.NetConn()
		}
		_ = conn.(*net.TCPConn).SetWriteBuffer(64 << 10) // so that a download soon fills the socket
		return ctx
	}
	if server.EnableHTTP2 = protocol == "HTTP2"; protocol == "HTTP1" {
		server.Start()
	} else {
		server.StartTLS()
	}
	t.Cleanup(server.Close)
	return server
}

func TestLargerTokenInterruptsAndStillWaitsButAnEqualTokenDoesNot(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		start := time.Now()
		h := behindOneFence(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path != "/slow" {
				return
			}
			w.Header().Set("Content-Encoding", "gzip")
			<-r.Context().Done()
			stale, _ := errors.AsType[*etcdlock.StaleError](context.Cause(r.Context()))
			if at := time.Since(start); at != time.Minute || stale == nil || *stale != (etcdlock.StaleError{Token: 5, Largest: 6}) {
				t.Errorf("interrupted after %v by %v; want a minute, and token 6", at, context.Cause(r.Context()))
			}
			time.Sleep(time.Hour)
		})
		answers := make(chan *httptest.ResponseRecorder)
		for _, path := range []string{"/slow", "/equal"} {
			go func() { answers <- serveWithTokens(h, path, "5") }()
			synctest.Wait()
		}
		equal(t, "a smaller token's status", serveWithTokens(h, "/", "4").Code, http.StatusPreconditionFailed)
		time.Sleep(time.Minute)
		equal(t, "the successor's status", serveWithTokens(h, "/", "6").Code, http.StatusOK)
		equal(t, "the successor's wait", time.Since(start), time.Minute+time.Hour)
		for range 2 {
			refusal := (<-answers).Header()
			equal(t, "the largest token in the refusal", refusal.Get("Fencing-Token-Largest"), "6")
			equal(t, "the handler's encoding in the refusal", refusal.Get("Content-Encoding"), "")
		}
	})
}

func TestRequestWhoseContextHasEndedIsStillInterrupted(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		h := behindOneFence(func(_ http.ResponseWriter, r *http.Request) { _, _ = io.ReadAll(r.Body) })
		body, stalled := io.Pipe()
		req := httptest.NewRequestWithContext(within(t, time.Second), http.MethodPut, "/", body)
		req.Header.Set(etcdlock.TokenHeader, "5")
		old := later(func() error { h.ServeHTTP(httptest.NewRecorder(), req); return nil })
		time.Sleep(time.Minute)
		equal(t, "the successor's status", serveWithTokens(h, "/", "6").Code, http.StatusOK)
		noError(t, stalled.Close())
		noError(t, old())
	})
}

func TestWhatAnInterruptedCallerIsTold(t *testing.T) {
	t.Parallel()
	say := func(status int, body string) func(http.ResponseWriter) {
		return func(w http.ResponseWriter) { w.WriteHeader(status); _, _ = io.WriteString(w, body) }
	}
	nothing := func(http.ResponseWriter) {}
	flush := func(w http.ResponseWriter) { _, _ = io.WriteString(w, "part"); w.(http.Flusher).Flush() }
	for what, c := range map[string]struct {
		method        string
		before, after func(http.ResponseWriter)
		want          string
	}{
		"no answer":        {"PUT", nothing, nothing, "stale"},
		"a failure":        {"PUT", nothing, say(500, "cancelled"), "stale"},
		"a finished write": {"PUT", nothing, say(201, "done"), "201 done"},
		"a late read":      {"GET", nothing, say(200, "part"), "stale"},
		"a late stream":    {"PUT", nothing, flush, "stale"},
		"a long answer":    {"PUT", nothing, say(200, string(make([]byte, 65<<10))), "stale"},
		"early hints":      {"GET", func(w http.ResponseWriter) { w.WriteHeader(103) }, nothing, "stale"},
		"a buffered part":  {"GET", say(200, "part"), nothing, "cut off"},
		"a flushed part":   {"GET", flush, nothing, "cut off"},
	} {
		for _, protocol := range httpProtocols {
			t.Run(what+","+protocol, func(t *testing.T) {
				entered := make(chan struct{})
				h := behindOneFence(func(w http.ResponseWriter, r *http.Request) {
					if r.Header.Get(etcdlock.TokenHeader) == "5" {
						c.before(w)
						close(entered)
						<-r.Context().Done()
						c.after(w)
					}
				})
				if what == "a buffered part" {
					// With the deadlines hidden, only the abort keeps a part from passing for the whole.
					h = hideDeadlines(h)
				}
				server := newProtocolServer(t, protocol, h)
				send := func(token etcdlock.Token) string {
					req := newFencedRequest(t, server.URL, nil).WithContext(within(t, soon))
					req.Method = c.method
					return outcomeOf(server.Client(), req, token)
				}
				old := make(chan string, 1)
				go func() { old <- send(5) }()
				await(t, "the old holder's request", entered)
				equal(t, "the successor's answer", send(6), "200 ")
				equal(t, "the old holder's answer", <-old, c.want)
				equal(t, "the answer on whichever connection is reused", send(6), "200 ")
			})
		}
	}
}

func outcomeOf(client *http.Client, req *http.Request, token etcdlock.Token) string {
	var body []byte
	resp, err := etcdlock.SendFenced(client, req, token)
	if err == nil {
		defer resp.Body.Close()
		body, err = io.ReadAll(resp.Body)
	}
	switch {
	case errors.Is(err, etcdlock.ErrStale):
		return "stale"
	case errors.Is(err, context.DeadlineExceeded):
		return "timed out"
	case err != nil:
		return "cut off"
	}
	return fmt.Sprintf("%d %.40s", resp.StatusCode, body)
}

// hidingWriter is the usual middleware's wrapper, without Unwrap.
type hidingWriter struct{ http.ResponseWriter }

func hideDeadlines(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { next.ServeHTTP(hidingWriter{w}, r) })
}

func TestInterruptionClosesAHijackedConnection(t *testing.T) {
	t.Parallel()
	entered := make(chan struct{})
	server := newProtocolServer(t, "HTTP1", behindOneFence(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get(etcdlock.TokenHeader) == "6" {
			return
		}
		conn, _, err := w.(http.Hijacker).Hijack()
		close(entered)
		if err != nil {
			t.Error(err)
			return
		}
		_, _ = io.Copy(io.Discard, conn)
	}))
	req := newFencedRequest(t, server.URL, nil).WithContext(within(t, soon))
	old := make(chan string, 1)
	go func() { old <- outcomeOf(server.Client(), req, 5) }()
	await(t, "the hijack", entered)
	equal(t, "the successor's answer", outcomeOf(server.Client(), req, 6), "200 ")
	equal(t, "the old holder's answer", <-old, "cut off")
}

func TestHandlerThatWaitsOnCloseNotifyIsInterrupted(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		h := behindOneFence(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/stream" {
				<-w.(interface{ CloseNotify() <-chan bool }).CloseNotify()
			}
		})
		old := make(chan int)
		go func() { old <- serveWithTokens(h, "/stream", "5").Code }()
		synctest.Wait()
		equal(t, "the successor's status", serveWithTokens(h, "/", "6").Code, http.StatusOK)
		equal(t, "the old holder's status", <-old, http.StatusPreconditionFailed)
	})
}

// lateBody is a client that resumes after an hour.
type lateBody struct{}

func (lateBody) Read(p []byte) (int, error) {
	time.Sleep(time.Hour)
	return copy(p, "late"), nil
}

// Only the race detector sees this fail.
func TestDrainingAnInterruptedBodyDoesNotRaceWithTheAbandonedRead(t *testing.T) {
	faketime.Test(t, func(t *testing.T) {
		h := behindOneFence(func(_ http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/upload" {
				_, _ = r.Body.Read(make([]byte, 512))
				_, err := io.Copy(io.Discard, r.Body)
				equal(t, "whether the drain is told", errors.Is(err, etcdlock.ErrStale), true)
			}
		})
		req, old := httptest.NewRequest(http.MethodPut, "/upload", lateBody{}), httptest.NewRecorder()
		req.Header.Set(etcdlock.TokenHeader, "5")
		time.AfterFunc(time.Minute, func() { serveWithTokens(h, "/", "6") })
		h.ServeHTTP(old, req)
		equal(t, "the old holder's status", old.Code, http.StatusPreconditionFailed)
	})
}

func TestExchangeThatIsNotInterruptedPassesUnchanged(t *testing.T) {
	t.Parallel()
	sent := make([]byte, 300_001)
	_, _ = rand.Read(sent)
	for _, protocol := range httpProtocols {
		server := newProtocolServer(t, protocol, behindOneFence(func(w http.ResponseWriter, r *http.Request) {
			body, err := io.ReadAll(r.Body)
			w.Header().Set("Trailer", "Declared")
			w.Header().Set("Early", "yes")
			w.WriteHeader(http.StatusAccepted)
			n, writeErr := w.Write(body)
			control := http.NewResponseController(w)
			if err := errors.Join(err, writeErr, control.SetWriteDeadline(time.Time{}), control.Flush()); err != nil || n != len(body) {
				t.Errorf("%s: wrote %d bytes of %d: %v", protocol, n, len(body), err)
			}
			w.Header().Set("Declared", "a")
			w.Header().Set(http.TrailerPrefix+"Undeclared", "b")
		}))
		resp, err := etcdlock.SendFenced(server.Client(), newFencedRequest(t, server.URL, bytes.NewReader(sent)), 5)
		noError(t, err)
		got, err := io.ReadAll(resp.Body)
		noError(t, errors.Join(err, resp.Body.Close()))
		equal(t, protocol+": whether the body is whole", bytes.Equal(got, sent), true)
		equal(t, protocol+": the rest", fmt.Sprint(resp.StatusCode, resp.Header["Early"], resp.Header["Vary"], resp.Trailer),
			"202 [yes] [Fencing-Token] map[Declared:[a] Undeclared:[b]]")
	}
	rec := serveWithTokens(behindOneFence(func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Only", "a") }), "/", "5")
	equal(t, "the header of a handler that wrote nothing", rec.Header().Get("Only"), "a")
}

func TestPanicInAWriteReachesTheHandlersGoroutine(t *testing.T) {
	t.Parallel()
	defer func() { equal(t, "the panic", fmt.Sprint(recover()), "invalid WriteHeader code 1") }()
	serveWithTokens(behindOneFence(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(1) }), "/", "5")
}

func TestServerRemovesTheTemporaryFilesOfAFencedForm(t *testing.T) {
	t.Parallel()
	names := make(chan string, 1)
	server := newProtocolServer(t, "HTTP1", behindOneFence(func(_ http.ResponseWriter, r *http.Request) {
		defer close(names)
		_ = r.ParseMultipartForm(0) // FormFile reports the error.
		if file, _, err := r.FormFile("file"); err == nil {
			names <- file.(*os.File).Name()
			_ = file.Close()
		}
	}))
	var body bytes.Buffer
	form := multipart.NewWriter(&body)
	part, err := form.CreateFormFile("file", "index")
	noError(t, err)
	_, err = io.WriteString(part, "contents")
	noError(t, errors.Join(err, form.Close()))
	req := newFencedRequest(t, server.URL, &body)
	req.Header.Set("Content-Type", form.FormDataContentType())
	equal(t, "the answer", outcomeOf(server.Client(), req, 5), "200 ")
	name, stored := <-names
	equal(t, "whether the form had a file", stored, true)
	eventually(t, "the file to go", func() bool { _, err := os.Stat(name); return errors.Is(err, os.ErrNotExist) })
}
