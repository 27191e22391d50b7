package scenarios

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"testing"

	"go.uber.org/goleak"

	"github.com/etcdlock/etcdlock/testbed/cluster"
)

var (
	withPeer     = flag.Bool("peer", false, "also measure concurrency.Mutex in the TestMustHold scenarios")
	printFigures = flag.Bool("figures", false, "run everything on every version, and print the tables of README.md")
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
	// A compiler running beside a scenario would spoil its timing.
	for _, version := range cluster.Versions() {
		for _, program := range []cluster.Program{cluster.Etcd, cluster.Etcdutl} {
			if _, err := cluster.Build(context.Background(), program, version); err != nil {
				log.Fatal(err)
			}
		}
	}

	code := m.Run()
	if *printFigures {
		fmt.Print(comparedFigures.table(), otherFigures.table())
	}
	if err := goleak.Find(); err != nil && code == 0 {
		log.Fatal(err)
	}
	os.Exit(code)
}
