//go:build linux || darwin

package main

import (
	"os"
	"os/exec"
	"testing"
	"time"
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

func TestATokenThatNobodyReadsLeavesNoLock(t *testing.T) {
	t.Parallel()
	reader, writer, err := os.Pipe()
	check(t, err)
	defer writer.Close()
	check(t, reader.Close())
	// A process that another test is forking has the reader open until its exec.
	eventually(t, "the pipe to break", func() bool { _, err := writer.WriteString("."); return err != nil })
	name := unique("pipe")
	cmd := exec.CommandContext(patiently(t), binary, "acquire", "--holder", "me", "--ttl", "10m", name)
	cmd.Env, cmd.Stdout = environment(cluster.Endpoints()), writer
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
