//go:build linux || darwin

package main

import (
	"context"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/embed"
	"google.golang.org/grpc"

	"github.com/etcdlock/etcdlock/etcdtest"
)

// This test times each command, so it runs alone.
func TestAWaitOfASecondEndsInAboutASecondWhileEtcdIsSilent(t *testing.T) {
	silent := cluster.Link()
	silent.Cut()
	// This one answers reads, so the outage begins after the command has connected.
	stalled := etcdtest.New(t, etcdtest.WithConfig(func(c *embed.Config) {
		c.GRPCAdditionalServerOptions = append(c.GRPCAdditionalServerOptions, grpc.ChainUnaryInterceptor(
			func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
				if _, ok := request.(*pb.LeaseGrantRequest); ok {
					<-ctx.Done()
				}
				return handle(ctx, request)
			}))
	}))
	began := time.Now()
	for _, p := range []*invocation{
		start(t, silent.Endpoints(), "run", "-w", "1", "x", "true"),
		start(t, silent.Endpoints(), "run", "-w", "1", "--dial-timeout", "1m", "--user", "alice:"+password, "x", "true"),
		start(t, silent.Endpoints(), "acquire", "-w", "1", "--holder", "me", "x"),
		start(t, stalled.Endpoints(), "run", "-w", "1", "x", "true"),
	} {
		p.wantExit(exitUnavailable, "no answer")
		if took := time.Since(began); took < time.Second || took > 3*time.Second { // A request's own limit is 5 s.
			t.Errorf("%q took %v; want about 1s", p.cmd.Args[1:], took)
		}
	}
}

// This test times the command, so it runs alone.
func TestATimeLimitOutsideHoldsWhileEtcdIsSilent(t *testing.T) {
	link := cluster.Link()
	p := start(t, link.Endpoints(), "run", "--ttl", "1m", unique("outside"), "sh", "-c", "echo; exec sleep 60")
	p.wantLine("")
	link.Cut()
	began := time.Now()
	p.signal(syscall.SIGTERM)
	p.wantExit(143, "no answer.*after the job had ended")
	if took := time.Since(began); took >= 5*time.Second { // That is a request's own limit.
		t.Errorf("it took %v; want about 3s", took)
	}
}

// This test times the command, so it runs alone.
func TestASignalCutsShortAReleaseThatHasBegun(t *testing.T) {
	var once sync.Once
	var armed atomic.Bool
	releasing := make(chan struct{})
	stalled := etcdtest.New(t, etcdtest.WithConfig(func(c *embed.Config) {
		c.GRPCAdditionalServerOptions = append(c.GRPCAdditionalServerOptions, grpc.ChainUnaryInterceptor(
			func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
				if txn, ok := request.(*pb.TxnRequest); ok && armed.Load() && strings.Contains(txn.String(), "request_delete_range") {
					once.Do(func() { close(releasing) })
					<-ctx.Done()
					return nil, ctx.Err()
				}
				return handle(ctx, request)
			}))
	}))
	p := start(t, stalled.Endpoints(), "run", "--ttl", "1m", "x", "sh", "-c", "echo $$; exec sleep 60")
	job := p.pid()
	armed.Store(true)
	kill(job, syscall.SIGKILL)
	select {
	case <-releasing:
	case <-time.After(patient):
		t.Fatal("no release came")
	}
	began := time.Now()
	p.signal(syscall.SIGTERM)
	p.wantExit(137, "no answer.*after the job had ended")
	if took := time.Since(began); took > 4500*time.Millisecond { // A request's own limit is 5 s.
		t.Errorf("it took %v; want about 3s", took)
	}
}

func TestAWaitThatBeginsInAnOutageLastsItsTime(t *testing.T) {
	t.Parallel()
	open, secured := cluster.Link(), withPasswords(t).Link()
	open.Cut()
	secured.Cut()
	waits := []*invocation{
		start(t, open.Endpoints(), "run", "-w", "60", unique("outage"), "echo", "ran"),
		start(t, secured.Endpoints(), "run", "-w", "60", "--user", "alice:"+password, "x", "echo", "ran"),
		startCommand(t, append(environment(open.Endpoints()), "ETCDCTL_DIAL_TIMEOUT=3s"), binary,
			"run", "-w", "60", unique("outage"), "echo", "ran"),
	}
	began := time.Now()
	short := start(t, open.Endpoints(), "run", "-w", "7", "-E", "0", "x", "true")
	if code, took := short.wait(), time.Since(began); code != exitUnavailable || took < 7*time.Second {
		t.Errorf("exit %d after %v; want %d after 7s", code, took, exitUnavailable)
	}
	open.Heal()
	secured.Heal()
	for _, p := range waits {
		p.wantLine("ran")
		p.wantExit(0, "still waiting, but etcd is unreachable")
	}
}

// etcd has only two seconds more than the link takes to answer, so this test runs alone.
func TestAShortWaitTakesAFreeLockOnASlowLink(t *testing.T) {
	link := cluster.Link()
	link.Delay(time.Second) // Connecting takes two round trips, and a first grant three more.
	start(t, link.Endpoints(), "run", "-w", "4", "--ttl", "1m", unique("slow"), "true").wantExit(0, "")
}

func TestTheManualsCronLineBoundsAJobThatHangs(t *testing.T) {
	t.Parallel()
	if _, err := exec.LookPath("timeout"); err != nil {
		t.Skip("needs timeout(1)")
	}
	manual, err := os.ReadFile("../../docs/cli.md")
	check(t, err)
	line := regexp.MustCompile(`(?m)^\*/10 \* \* \* \* /usr/local/bin/(.*)$`).FindSubmatch(manual)
	if line == nil {
		t.Fatal("the manual has no cron line")
	}
	// Minutes become tenths of a second, so the next tick would come after a second.
	script := regexp.MustCompile(`\b(\d)m\b`).ReplaceAllString(string(line[1]), "0.$1")
	script = strings.NewReplacer("/usr/local/bin/send-reports", "sleep 60", "send-reports", unique("cron")).Replace(script)
	for range 2 { // A tick that was skipped would exit 0.
		startCommand(t, environment(cluster.Endpoints()), "/bin/sh", "-c", script).wantExit(124, "")
	}
}
