package etcdtest_test

import (
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"

	"github.com/etcdlock/etcdlock/etcdtest"
)

// recorder is a test that keeps the failures it is told to expect, and passes on the rest.
type recorder struct {
	testing.TB
	failures *[]string
}

func (r *recorder) Error(args ...any) {
	if r.failures == nil {
		r.TB.Error(args...)
		return
	}
	*r.failures = append(*r.failures, fmt.Sprint(args...))
}

func (r *recorder) Fatal(args ...any) {
	if r.failures == nil {
		r.TB.Fatal(args...)
	}
	r.Error(args...)
	runtime.Goexit()
}

func (r *recorder) want(t *testing.T, want string, misuse func()) {
	t.Helper()
	var got []string
	r.failures = &got
	var wg sync.WaitGroup
	wg.Go(misuse)
	wg.Wait()
	r.failures = nil
	if len(got) != 1 || !strings.Contains(got[0], want) {
		t.Errorf("the test failed with %q; want one failure with %q", got, want)
	}
}

func TestMisuseFailsTheTestAndSaysWhy(t *testing.T) {
	t.Parallel()
	r := &recorder{TB: t}
	cluster := etcdtest.New(r, etcdtest.WithConfig(cheapPasswords))
	link := cluster.Link()
	r.want(t, "StopMember: no member 1; want 0 to 0", func() { cluster.StopMember(1) })
	r.want(t, "RestartMember: no member -1", func() { cluster.RestartMember(-1) })
	r.want(t, "Cut: no member 3", func() { link.Cut(0, 3) })
	r.want(t, "Delay: delay is -1s", func() { link.Delay(-time.Second) })
	put(t, link.Client(), "plain", "v") // the bad Cut did not cut member 0
	r.want(t, `key "plain" has no lease`, func() { cluster.ExpireLease("plain") })
	r.want(t, `key "absent" does not exist`, func() { cluster.ExpireLease("absent") })
	r.want(t, `holder "nobody" has no lock`, func() { cluster.ExpireHolder("nobody") })

	enableAuth(t, cluster.Client())
	r.want(t, "authentication failed", func() {
		cluster.NewClient(func(cfg *clientv3.Config) { cfg.Username, cfg.Password = "root", "wrong" })
	})
	cluster.StopMember(0)
	r.want(t, "Leader: no quorum: 0 of 1 members run", func() { cluster.Leader() })

	check(t, cluster.Close())
	cluster.RestartMember(0) // does nothing, or the leak check would find a server
	r.want(t, "Link: the cluster is closed", func() { cluster.Link() })
	r.want(t, "NewClient: the cluster is closed", func() { cluster.NewClient(nil) })
}

func TestMisuseWithoutATestPanics(t *testing.T) {
	t.Parallel()
	cluster := must(etcdtest.Start())
	defer func() {
		if got := fmt.Sprint(recover()); !strings.Contains(got, "no member 1") {
			t.Errorf("recovered %q; want the reason", got)
		}
		check(t, cluster.Close())
	}()
	cluster.StopMember(1)
}

func TestFailedStartSaysWhy(t *testing.T) {
	t.Parallel()
	for want, opt := range map[string]etcdtest.Option{
		"0 members; want 1 to 7": etcdtest.WithMembers(0),
		"8 members; want 1 to 7": etcdtest.WithMembers(8),
		"heartbeat-interval":     etcdtest.WithConfig(func(cfg *embed.Config) { cfg.TickMs = 0 }),
		"absent.pem": etcdtest.WithConfig(func(cfg *embed.Config) {
			cfg.ClientTLSInfo.CertFile, cfg.ClientTLSInfo.KeyFile = "absent.pem", "absent.pem"
		}),
	} {
		if _, err := etcdtest.Start(opt); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Start returned %v; want an error with %q", err, want)
		}
	}
}

func TestClusterPrintsNothingAndLeavesNoFiles(t *testing.T) {
	t.Parallel()
	tmp := t.TempDir()
	child := exec.CommandContext(t.Context(), must(os.Executable()),
		"-test.run=^(TestRestartKeepsDataEndpointsAndClients|TestMutualTLS.*|TestFailedStartSaysWhy)$")
	child.Env = append(os.Environ(), "TMPDIR="+tmp, "TMP="+tmp)
	out, err := child.CombinedOutput()
	if err != nil || !strings.HasPrefix(string(out), "PASS\n") {
		t.Errorf("error %v and output:\n%s\nwant only PASS", err, out)
	}
	if left := must(os.ReadDir(tmp)); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}
