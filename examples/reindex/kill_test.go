package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/etcdlock/etcdlock"
)

// serveVariable makes the test binary serve the file that it names, in place of running tests.
const serveVariable = "REINDEX_TEST_SERVE"

// serveUntilKilled also ends when its input does, so that it cannot outlive the test.
func serveUntilKilled(path string) {
	_, addr, err := startService(path)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(addr)
	_, _ = io.Copy(io.Discard, os.Stdin)
}

func startProcess(t *testing.T, path string) (c indexClient, kill func()) {
	t.Helper()
	self, err := os.Executable()
	must(t, err)
	cmd := exec.CommandContext(t.Context(), self)
	cmd.Env, cmd.Stderr = append(os.Environ(), serveVariable+"="+path), os.Stderr
	_, err = cmd.StdinPipe()
	must(t, err)
	out, err := cmd.StdoutPipe()
	must(t, err)
	must(t, cmd.Start())
	kill = sync.OnceFunc(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	t.Cleanup(kill)
	addr, err := bufio.NewReader(out).ReadString('\n')
	must(t, err)
	return indexClient{strings.TrimSpace(addr)}, kill
}

// Holders follow one another as fast as the service lets them, until it is killed. A token has been used if its access
// was answered, or if its write is in the file, answered or not. The next process must refuse the token before that.
func TestNoStaleWriteIsAcceptedAfterAKillAtAnyMoment(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "index.json")
	random := rand.New(rand.NewPCG(1, 2))
	var issued, used etcdlock.Token = 1, 0
	for life := range 60 {
		c, kill := startProcess(t, path)
		if used > 0 {
			if err := c.write(t.Context(), used-1, []string{"stale"}); !errors.Is(err, etcdlock.ErrStale) {
				t.Fatalf("life %d: after an access with %d, a write with %d got %v", life, used, used-1, err)
			}
		}
		// Holders only read in some lives and only write in others, so that neither covers for the other.
		access := func() (err error) {
			issued++
			if life%2 == 0 {
				_, err = c.read(t.Context(), issued)
			} else {
				err = c.write(t.Context(), issued, []string{issued.String()})
			}
			if err == nil {
				used = issued
			}
			return err
		}
		began := time.Now()
		must(t, access())
		// The kill falls within the next few accesses, however fast the disk is.
		time.AfterFunc(time.Duration(random.Float64()*3*float64(time.Since(began))), kill)
		var err error
		for err == nil {
			err = access()
		}
		kill()
		if errors.Is(err, etcdlock.ErrStale) {
			t.Fatalf("life %d: the newest holder got %v", life, err)
		}

		saved, err := load(path)
		must(t, err)
		for _, text := range saved.Index {
			writer, err := etcdlock.ParseToken(text)
			must(t, err)
			used = max(used, writer)
		}
	}
}
