//go:build linux || darwin

package main

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/etcdtest"
)

func TestALockThatWasWaitedForLastsAWholeLease(t *testing.T) {
	t.Parallel()
	c, client := newConsole(t), newClient(t)
	first := rival(t, c.name)
	c.do("etcdlock acquire --holder me --ttl 10m $N\n", "waiting for")
	time.Sleep(3 * time.Second) // ages the lease of the first attempt
	freed := time.Now()
	check(t, first.Release(patiently(t)))
	c.do("", prompt)
	record, err := client.Inspect(patiently(t), c.name)
	check(t, err)
	// The time left is rounded down.
	if lasts := time.Since(freed) + record.ExpiresIn; lasts < 10*time.Minute-time.Second {
		t.Errorf("the lock lasts %v; want 10m", lasts)
	}
}

func brokenPipe(t *testing.T) *os.File {
	reader, writer, err := os.Pipe()
	check(t, err)
	t.Cleanup(func() { writer.Close() })
	check(t, reader.Close())
	// A process that another test is forking has the reader open until its exec.
	eventually(t, "the pipe to break", func() bool { _, err := writer.WriteString("."); return err != nil })
	return writer
}

// etcd has only a second to answer, so this test runs alone.
func TestABrokenPipeChangesNoExitCode(t *testing.T) {
	held, free, pipe := unique("pipe"), unique("pipe"), brokenPipe(t)
	rival(t, held)
	for _, test := range []struct {
		code int
		args []string
	}{
		{exitHeld, []string{"run", "-n", held, "true"}},
		{exitHeld, []string{"run", "--verbose", "-w", "0.5", held, "true"}},
		{exitLost, []string{"run", free, "-c", `etcdlock release --force "$ETCDLOCK_NAME" "$ETCDLOCK_TOKEN"`}},
		{exitUsage, []string{"run"}},
		{3, []string{"run", "--verbose", free, "-c", "exit 3"}},
		{141, []string{"run", free, "yes"}}, // The job still dies of it,
		{141, []string{"status", held}},     // and so does a command whose output is its whole purpose.
	} {
		cmd := exec.CommandContext(patiently(t), binary, test.args...)
		cmd.Env, cmd.Stdout, cmd.Stderr = environment(cluster.Endpoints()), pipe, pipe
		if err := cmd.Run(); cmd.ProcessState.ExitCode() != test.code {
			t.Errorf("%q: %v; want exit %d", test.args, err, test.code)
		}
	}
}

func TestATokenThatNobodyReadsLeavesNoLock(t *testing.T) {
	t.Parallel()
	name := unique("pipe")
	cmd := exec.CommandContext(patiently(t), binary, "acquire", "--holder", "me", "--ttl", "10m", name)
	cmd.Env, cmd.Stdout = environment(cluster.Endpoints()), brokenPipe(t)
	if err := cmd.Run(); cmd.ProcessState.ExitCode() != exitOther || isHeld(t, name) {
		t.Errorf("got %v; want exit %d and a free lock", err, exitOther)
	}
}

func TestARepeatedReleaseFailsOnASlowLinkToo(t *testing.T) {
	t.Parallel()
	name, link := unique("again"), cluster.Link()
	release := []string{"release", "--holder", "rival", name, rival(t, name).Token().String()}
	link.Delay(400 * time.Millisecond)
	start(t, link.Endpoints(), release...).wantExit(0, "")
	link.Heal()
	link.HoldRequests()
	again := start(t, link.Endpoints(), release...)
	link.WaitCaught(2)
	answerSlowly(link)
	again.wantExit(exitLost, "lost")
}

func TestRenewSaysWhyItLeavesALeaseThatCarriesAnotherLock(t *testing.T) {
	t.Parallel()
	client, err := etcdlock.New(cluster.Client(), etcdlock.Config{Holder: "busy", TTL: 10 * time.Minute})
	check(t, err)
	defer client.Close()
	var locks [2]*etcdlock.Lock
	for i := range locks {
		locks[i], err = client.Acquire(patiently(t), unique("shared"))
		check(t, err)
	}
	renew := func() *invocation {
		g := locks[0].Grant()
		return start(t, cluster.Endpoints(), "renew", "--holder", g.Holder, g.Name, g.Token.String())
	}
	renew().wantExit(exitOther, "was not renewed, because its lease carries another lock")
	_, err = locks[0].Detach()
	check(t, err)
	renew().wantExit(0, "")
}

func TestRenewAndTheNotesOfAListAreRightBesideAStrayCluster(t *testing.T) {
	t.Parallel()
	name, mixed := unique("stray"), append(etcdtest.New(t).Endpoints(), cluster.Endpoints()...)
	token := start(t, cluster.Endpoints(), "acquire", "--holder", "me", "--ttl", "10m", "--note", "why", name).line()
	id := fmt.Sprintf("--cluster-id=%x", clusterID(t, cluster))
	for range 3 { // gRPC chooses the first endpoint at random.
		start(t, mixed, "renew", id, "--holder", "me", name, token).wantExit(0, "")
		if line := start(t, mixed, "list", id, "--json", name).line(); !strings.Contains(line, `"note":"why"`) {
			t.Errorf("got %s; want the note", line)
		}
	}
}
