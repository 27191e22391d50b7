//go:build unix

package test

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/internal/pausetest"
)

func init() { pausetest.Main(oldHTTPHolder) }

// uploadHead is the part of an upload that is sent before the pause. It is more than FenceHandler reads ahead.
const uploadHead = 128 << 10

// An uploadTail is the last byte of an upload. With goOn it is sent once the holder has been resumed, and otherwise never.
type uploadTail struct{ goOn bool }

func (u uploadTail) Read(p []byte) (int, error) {
	pausetest.AwaitResume()
	if !u.goOn {
		select {}
	}
	return copy(p, "x"), io.EOF
}

// oldHTTPHolder makes one request with token 5, and says how it ended.
func oldHTTPHolder(args []string) string {
	url, transfer, tail := args[0], args[1], uploadTail{goOn: args[2] == "true"}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM([]byte(strings.Join(args[3:], "\n")))
	client := &http.Client{Timeout: soon, Transport: &http.Transport{
		TLSClientConfig: &tls.Config{RootCAs: roots}, ForceAttemptHTTP2: true,
		DialContext: func(_ context.Context, network, address string) (net.Conn, error) {
			conn, err := net.Dial(network, address)
			if err != nil {
				return nil, err
			}
			// The socket fills before HTTP/2's window does, as on a real network, and then not even a reset fits.
			return conn, conn.(*net.TCPConn).SetReadBuffer(64 << 10)
		},
	}}
	req, err := http.NewRequest(http.MethodGet, url, nil)
	if err != nil {
		log.Fatal(err)
	}
	if transfer != "download" {
		req.Method = http.MethodPut
		req.Body = io.NopCloser(io.MultiReader(bytes.NewReader(make([]byte, uploadHead)), tail))
	}
	if transfer == "large upload" {
		req.ContentLength = uploadHead + 1
	}
	return outcomeOf(client, req, 5)
}

func TestSuccessorGetsPastAHolderThatIsStoppedInsideARequest(t *testing.T) {
	for outside, wrap := range map[string]func(http.Handler) http.Handler{
		"alone":            func(h http.Handler) http.Handler { return h },
		"hidden deadlines": hideDeadlines,
		"TimeoutHandler":   func(h http.Handler) http.Handler { return http.TimeoutHandler(h, time.Hour, "") },
	} {
		for _, protocol := range httpProtocols {
			for transfer, want := range map[string]string{
				"large upload": "stale", "chunked upload": "stale", "download": "cut off",
			} {
				if outside == "TimeoutHandler" && transfer == "download" {
					continue // It keeps the response in memory, so no write waits for the client.
				}
				t.Run(outside+","+protocol+","+transfer, func(t *testing.T) {
					stopInsideRequest(t, wrap, protocol, transfer, want, outside == "alone")
				})
			}
		}
	}
}

func stopInsideRequest(
	t *testing.T, wrap func(http.Handler) http.Handler, protocol, transfer, want string, hasDeadlines bool,
) {
	var progress atomic.Pointer[time.Time]
	var moved atomic.Int64
	var oldReturned atomic.Bool
	fenced := wrap(behindOneFence(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get(etcdlock.TokenHeader) == "6" {
			if !oldReturned.Load() {
				t.Error("the successor ran beside the old holder")
			}
			return
		}
		defer oldReturned.Store(true)
		defer r.Body.Close()
		move := r.Body.Read
		if transfer == "download" {
			move = w.Write
		}
		var err error
		for buf := make([]byte, 32<<10); err == nil; {
			progress.Store(new(time.Now()))
			var n int
			n, err = move(buf)
			moved.Add(int64(n))
		}
		http.Error(w, err.Error(), http.StatusBadRequest)
	}))
	var serving atomic.Int64
	server := newProtocolServer(t, protocol, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		serving.Add(1)
		defer serving.Add(-1)
		fenced.ServeHTTP(w, r)
	}))
	// With deadlines the server answers at once and closes an HTTP/1 connection, so a further write could fail before
	// the client had read the answer. Without them the server answers when the upload goes on.
	goOn := !hasDeadlines || protocol == "HTTP2"
	holder := pausetest.Start(t, server.URL, transfer, strconv.FormatBool(goOn), certificateOf(server))
	eventually(t, "the old holder's transfer", func() bool { return moved.Load() >= uploadHead })
	holder.Stop()
	eventually(t, "the transfer to stall", func() bool { return time.Since(*progress.Load()) > 100*time.Millisecond })

	began := time.Now()
	status, err := fencedStatus(server.Client(), newFencedRequest(t, server.URL, nil).WithContext(within(t, time.Second)), 6)
	noError(t, err)
	equal(t, "the successor's status", status, http.StatusOK)
	t.Logf("the successor was served in %v", time.Since(began))
	// In a download, HTTP/2 waits to send its reset and TLS to send its closing alert. Neither holds the fence.
	if hasDeadlines && (protocol == "HTTP1" || transfer != "download") {
		eventually(t, "the server to let go of the stopped client", func() bool { return serving.Load() == 0 })
	}
	equal(t, "the old holder's result", holder.Resume(), want)
}

func certificateOf(server *httptest.Server) string {
	if server.TLS == nil {
		return ""
	}
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}))
}
