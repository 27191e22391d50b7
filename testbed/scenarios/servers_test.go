package scenarios

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/etcdlock/etcdlock/testbed/cluster"
)

var allVersions = slices.Concat(cluster.OlderVersions(), cluster.Versions())

// chosen is the servers that the flag -etcd asks for.
var chosen = cluster.Versions()

func chooseVersions(list string) error {
	groups := map[string][]cluster.Version{"current": cluster.Versions(), "older": cluster.OlderVersions(), "all": allVersions}
	chosen = nil
	for name := range strings.SplitSeq(list, ",") {
		switch version := cluster.Version(name); {
		case groups[name] != nil:
			chosen = append(chosen, groups[name]...)
		case slices.Contains(allVersions, version):
			chosen = append(chosen, version)
		default:
			return fmt.Errorf("want current, older, all, or some of %v", allVersions)
		}
	}
	return nil
}

// A reach says on which of the chosen servers a scenario runs.
type reach int

const (
	// everyServer is for a promise that rests on how the server behaves. It includes the older releases.
	everyServer reach = iota
	// currentServers leaves out the older releases, and with -short all but the newest.
	currentServers
	// newestServer is for a scenario that is costly, or that the server has no part in. With -figures it is
	// currentServers.
	newestServer
)

func (r reach) versions() []cluster.Version {
	versions := cluster.Versions()
	switch {
	case r == everyServer:
		versions = allVersions
	case r == currentServers && testing.Short(), r == newestServer && !*printFigures:
		versions = versions[len(versions)-1:]
	}
	return slices.DeleteFunc(slices.Clone(versions), func(v cluster.Version) bool { return !slices.Contains(chosen, v) })
}

// on runs a scenario on a new cluster of each version in its reach, beside other scenarios.
func on(t *testing.T, r reach, cfg cluster.Config, scenario func(*bed)) {
	t.Parallel()
	onEach(t, r, func(t *testing.T, version cluster.Version) {
		t.Parallel()
		scenario(newBed(t, version, cfg))
	})
}

// inTurnOn is on, with one version after another. Unless the test has called t.Parallel, it has the machine to itself.
func inTurnOn(t *testing.T, r reach, cfg cluster.Config, scenario func(*bed)) {
	onEach(t, r, func(t *testing.T, version cluster.Version) { scenario(newBed(t, version, cfg)) })
}

func onEach(t *testing.T, r reach, test func(*testing.T, cluster.Version)) {
	if len(r.versions()) == 0 {
		t.Skip("the scenario is for none of the servers that -etcd chose")
	}
	for _, version := range r.versions() {
		t.Run(string(version), func(t *testing.T) { test(t, version) })
	}
}
