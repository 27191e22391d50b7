//go:build linux || darwin

package main

import (
	"context"
	"flag"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/etcdlock/etcdlock/etcdtest"
)

var (
	binary  string            // the real program, with the race detector if the tests have it
	cluster *etcdtest.Cluster // shared by the tests that need no server of their own
)

func TestMain(m *testing.M) {
	net.DefaultResolver = stubResolver
	if os.Getenv(asCommand) != "" {
		main()
		return
	}
	// These tests spend their time waiting for leases, so the number of cores is the wrong default.
	if err := flag.Set("test.parallel", "12"); err != nil {
		panic(err)
	}
	// Under nohup, or a script's "&", these are ignored, and every job would inherit that. It does not inherit a handler.
	for _, sig := range []os.Signal{syscall.SIGHUP, syscall.SIGINT} {
		if signal.Ignored(sig) {
			signal.Notify(make(chan os.Signal, 1), sig)
		}
	}
	code, err := runTests(m)
	if err == nil && code == 0 {
		err = goleak.Find()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		code = 1
	}
	os.Exit(code)
}

func runTests(m *testing.M) (int, error) {
	dir, err := os.MkdirTemp("", "etcdlock-cli")
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(dir)
	binary = filepath.Join(dir, "etcdlock")
	info, _ := debug.ReadBuildInfo()
	race := slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
	build := exec.Command("go", "build", fmt.Sprint("-race=", race), "-buildvcs=false", "-ldflags=-w", "-o", binary, ".")
	if output, err := build.CombinedOutput(); err != nil {
		return 0, fmt.Errorf("%w: %s", err, output)
	}
	if cluster, err = etcdtest.Start(); err != nil {
		return 0, err
	}
	defer cluster.Close()
	return m.Run(), nil
}

// environment has nothing of the developer's ETCDCTL_ variables, and always names endpoints, so that no test can
// reach an etcd on the default port.
func environment(endpoints []string) []string {
	return []string{
		"PATH=" + filepath.Dir(binary) + ":" + os.Getenv("PATH"),
		"ETCDCTL_ENDPOINTS=" + strings.Join(endpoints, ","),
		"GORACE=atexit_sleep_ms=0",
	}
}

// patient is an upper bound for what should take moments.
const patient = 30 * time.Second

// lapsingTTL is for a lease that has to run out. The guard has a tenth of it in which to kill the job, and the job has
// 2 s in which to answer TERM, so either can stand a pause of a second.
const lapsingTTL = "12"

func patiently(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patient)
	t.Cleanup(cancel)
	return ctx
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patient); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting for %s", what)
		}
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestTheProgramLinksNoServer(t *testing.T) {
	t.Parallel()
	modules, err := exec.Command("go", "version", "-m", binary).Output()
	check(t, err)
	if text := string(modules); !strings.Contains(text, "etcd/client/v3") || strings.Contains(text, "etcd/server") {
		t.Errorf("want etcd's client and not its server:\n%s", text)
	}
}

func TestTheProgramImportsNoInternalPackageOfTheLibrary(t *testing.T) {
	t.Parallel()
	imports, err := exec.Command("go", "list", "-f", `{{join .Imports "\n"}}`, "./...").Output()
	check(t, err)
	const library = "github.com/etcdlock/etcdlock"
	if text := string(imports); !strings.Contains(text, library+"\n") || strings.Contains(text, library+"/internal/") {
		t.Errorf("want the library and nothing under its internal/:\n%s", text)
	}
}

func TestEachCommandsHelpFitsOneScreen(t *testing.T) {
	t.Parallel()
	for _, command := range []string{"", "run", "acquire", "renew", "release", "status", "list", "watch", "check"} {
		help, err := exec.Command(binary, strings.Fields(command+" --help")...).Output()
		check(t, err)
		lines := strings.Split(string(help), "\n") // The last is for the prompt.
		tooWide := slices.ContainsFunc(lines, func(line string) bool { return len(line) > 80 })
		if len(lines) > 24 || tooWide || !strings.HasPrefix(lines[0], "Usage: etcdlock "+command) {
			t.Errorf("want a usage that fits 80 by 24:\n%s", help)
		}
	}
}
