package main

import (
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/etcdlock/etcdlock"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// withService runs one life of the service.
func withService(t *testing.T, path string, use func(indexClient)) {
	t.Helper()
	s, addr, err := startService(path)
	must(t, err)
	defer func() { must(t, s.stop()) }()
	use(indexClient{addr})
}

func wantIndex(t *testing.T, c indexClient, token etcdlock.Token, want ...string) {
	t.Helper()
	if got, err := c.read(t.Context(), token); err != nil || !slices.Equal(got, want) {
		t.Errorf("read %q, %v; want %q", got, err, want)
	}
}

func TestTokensOfReadsAndWritesOutlastARestart(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "index.json")
	withService(t, path, func(c indexClient) { must(t, c.write(t.Context(), 5, []string{"a"})) })
	withService(t, path, func(c indexClient) {
		if _, err := c.read(t.Context(), 4); !errors.Is(err, etcdlock.ErrStale) {
			t.Errorf("after a write with 5, a read with 4 got %v", err)
		}
		wantIndex(t, c, 6, "a")
	})
	withService(t, path, func(c indexClient) {
		if err := c.write(t.Context(), 5, []string{"b"}); !errors.Is(err, etcdlock.ErrStale) {
			t.Errorf("after a read with 6, a write with 5 got %v", err)
		}
		wantIndex(t, c, 6, "a")
	})
}

func TestBadBodiesLeaveTheIndexAlone(t *testing.T) {
	t.Parallel()
	withService(t, filepath.Join(t.TempDir(), "index.json"), func(c indexClient) {
		must(t, c.write(t.Context(), 5, []string{"a"}))
		for _, body := range []string{"", `["b"`, `[1]`, `["b"] x`, `null`} {
			if _, err := c.call(t.Context(), 5, http.MethodPut, []byte(body)); err == nil || !strings.Contains(err.Error(), "400") {
				t.Errorf("body %q: got %v, want status 400", body, err)
			}
		}
		wantIndex(t, c, 5, "a")
	})
}

func TestNothingIsAnsweredUntilItsTokenIsSaved(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "index.json")
	withService(t, path, func(c indexClient) {
		must(t, c.write(t.Context(), 5, []string{"a"}))
		must(t, os.Mkdir(path+".new", 0o700)) // in the way of the next save
		if index, err := c.read(t.Context(), 6); err == nil {
			t.Errorf("read %q, though the token could not be saved", index)
		}
		if err := c.write(t.Context(), 6, []string{"b"}); err == nil {
			t.Error("a write that was not saved was acknowledged")
		}
		must(t, os.Remove(path+".new"))
		wantIndex(t, c, 6, "a")
	})
}

func TestServiceDoesNotStartOnADamagedFile(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "index.json")
	for _, contents := range []string{"", `{"largest":5,"ind`, `{"index":["a"]}`} {
		must(t, os.WriteFile(path, []byte(contents), 0o600))
		if s, _, err := startService(path); err == nil {
			t.Errorf("started on %q", contents)
			must(t, s.stop())
		}
	}
}
