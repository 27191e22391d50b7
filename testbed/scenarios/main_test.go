package scenarios

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"slices"
	"testing"

	"go.uber.org/goleak"

	"github.com/etcdlock/etcdlock/testbed/cluster"
)

var (
	withPeer     = flag.Bool("peer", false, "also measure concurrency.Mutex in the TestMustHold scenarios")
	printFigures = flag.Bool("figures", false, "run everything on every current version, and print the tables of README.md")
)

func TestMain(m *testing.M) {
	if os.Getenv(holderEnv) != "" {
		if err := runHolder(); err != nil {
			log.Fatal(err)
		}
		return
	}

	// The scenarios mostly wait, so one for each core is too few. The command line still overrides this.
	if err := flag.Set("test.parallel", "6"); err != nil {
		log.Fatal(err)
	}
	flag.Func("etcd", "the servers: current (the default), older, all, or a `list` of versions", chooseVersions)
	flag.Parse()
	code, err := runTests(m)
	if code == 0 {
		err = errors.Join(err, goleak.Find())
	}
	if err != nil {
		log.Fatal(err)
	}
	os.Exit(code)
}

// runTests builds every program first, since a compiler running beside a scenario would spoil its timing.
func runTests(m *testing.M) (int, error) {
	if err := buildServers(); err != nil {
		return 0, err
	}
	dir, err := os.MkdirTemp("", "etcdlock-scenarios-")
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(dir)
	if err := buildCommand(dir); err != nil {
		return 0, err
	}
	code := m.Run()
	if *printFigures {
		fmt.Print(comparedFigures.table(), otherFigures.table())
	}
	return code, nil
}

func buildServers() (err error) {
	build := func(program cluster.Program, version cluster.Version) {
		_, failure := cluster.Build(context.Background(), program, version)
		err = errors.Join(err, failure)
	}
	for _, version := range chosen {
		build(cluster.Etcd, version)
		if from, ok := upgradedFrom[version]; ok {
			build(cluster.Etcd, from)
		}
		if slices.Contains(currentServers.versions(), version) { // The restores have that reach.
			build(cluster.Etcdutl, version)
		}
	}
	return err
}
