package compat

import (
	"context"
	_ "embed"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/etcdlock/etcdlock/testbed/cluster"
)

const repository = "../.."

//go:embed released
var releasedCommits string

// A version is the command and the service, built from one state of the repository.
type version struct{ name, dir string }

var (
	today    version
	released []version // oldest first
	endpoint string    // of the etcd that all tests share
)

func TestMain(m *testing.M) {
	// The tests mostly wait for leases. The command line still overrides this.
	if err := flag.Set("test.parallel", "12"); err != nil {
		log.Fatal(err)
	}
	code, err := runTests(m)
	if err := errors.Join(err, goleak.Find()); err != nil {
		log.Fatal(err)
	}
	os.Exit(code)
}

func runTests(m *testing.M) (code int, err error) {
	dir, err := os.MkdirTemp("", "etcdlock-compat-")
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(dir)
	today = version{"today", filepath.Join(dir, "today")}
	if err := today.build(repository); err != nil {
		return 0, err
	}
	for commit := range strings.FieldsSeq(releasedCommits) {
		v := version{commit[:7], filepath.Join(dir, commit)}
		source := v.dir + ".source"
		if err := checkOut(commit, source); err != nil {
			return 0, err
		}
		if err := v.build(source); err != nil {
			return 0, err
		}
		released = append(released, v)
	}

	c, err := cluster.Start(context.Background(), cluster.Config{Members: 1})
	if err != nil {
		return 0, err
	}
	endpoint = c.Endpoints()[0]
	code = m.Run()
	return code, c.Close()
}

func checkOut(commit, dir string) error {
	if err := os.Mkdir(dir, 0o700); err != nil {
		return err
	}
	if err := runIn(repository, "git", "archive", "--output", filepath.Join(dir, "source.tar"), commit); err != nil {
		return err
	}
	return runIn(dir, "tar", "-xf", "source.tar")
}

// build names the service by its file, so that Go takes its imports from the module in source.
func (v version) build(source string) error {
	service, err := filepath.Abs("service/main.go")
	if err != nil {
		return err
	}
	return errors.Join(
		runIn(source, "go", "build", "-buildvcs=false", "-o", filepath.Join(v.dir, "etcdlock"), "./examples/etcdlock"),
		runIn(source, "go", "build", "-buildvcs=false", "-o", filepath.Join(v.dir, "service"), service),
	)
}

func runIn(dir, program string, args ...string) error {
	cmd := exec.Command(program, args...)
	cmd.Dir = dir
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%v: %w\n%s", cmd, err, out)
	}
	return nil
}

// inBothDirections runs a test with today's version and each of the given ones, with each side as the owner once.
func inBothDirections(t *testing.T, versions []version, test func(owner, other user)) {
	t.Parallel()
	for _, old := range versions {
		for _, pair := range [][2]version{{old, today}, {today, old}} {
			t.Run(pair[0].name+" then "+pair[1].name, func(t *testing.T) {
				t.Parallel()
				test(user{t, pair[0]}, user{t, pair[1]})
			})
		}
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
