//go:build linux || darwin

package main

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/etcdlock/etcdlock"
)

// stubborn is a job of two processes, which print their pids and do not die of TERM.
const stubborn = `trap '' TERM; sleep 60 & trap 'echo TERM' TERM; echo $$; echo $!; wait; wait; wait`

func TestTheJobIsWarnedAndDeadBeforeARivalHasTheLock(t *testing.T) {
	t.Parallel()
	type scene struct {
		*invocation
		job int
		cut func(...int)
	}
	for fault, test := range map[string]struct {
		inject func(scene)
		lost   bool // the wrapper lives to say so
	}{
		"etcd is cut off":       {func(s scene) { s.cut() }, true},
		"the job is stopped":    {func(s scene) { kill(-s.job, syscall.SIGSTOP); s.cut() }, true},
		"the wrapper is frozen": {func(s scene) { s.signal(syscall.SIGSTOP) }, true},
		"the wrapper is killed": {func(s scene) { s.signal(syscall.SIGKILL) }, false},
		"its group is killed":   {func(s scene) { kill(-s.cmd.Process.Pid, syscall.SIGKILL) }, false},
	} {
		t.Run(fault, func(t *testing.T) {
			t.Parallel()
			name, link := unique("fault"), cluster.Link()
			p := start(t, link.Endpoints(), "run", "--ttl", lapsingTTL, name, "sh", "-c", stubborn)
			job, child := p.pid(), p.pid()
			test.inject(scene{p, job, link.Cut})
			rival(t, name, job, child)
			p.wantLine("TERM")
			if test.lost {
				_ = p.cmd.Process.Signal(syscall.SIGCONT)
				p.wantExit(exitLost, name+".*lost")
			}
			eventually(t, "the guard to exit", p.allGone)
		})
	}
}

func TestKillingTheWrapperAtAnyInstantLeavesNoJob(t *testing.T) {
	t.Parallel()
	launch := func() *invocation {
		return start(t, cluster.Endpoints(), "run", "--kill-after", "0", unique("instant"), "sh", "-c", "echo; exec sleep 60")
	}
	began := time.Now()
	launch().wantLine("")
	startup := time.Since(began)
	const steps = 16
	for i := range time.Duration(steps + 2) {
		p := launch()
		time.Sleep(startup * i / steps)
		kill(-p.cmd.Process.Pid, syscall.SIGKILL)
		eventually(t, "the job and the guard to end", p.allGone)
	}
}

func TestKillingTheGuardKillsTheJob(t *testing.T) {
	t.Parallel()
	name := unique("guard")
	// The trap answers only after the guard has told the wrapper which group the job is.
	p := start(t, cluster.Endpoints(), "run", "--ttl", lapsingTTL, name, "sh", "-c", "trap 'echo $PPID' WINCH;"+stubborn)
	job, child := p.pid(), p.pid()
	p.signal(syscall.SIGWINCH)
	kill(p.pid(), syscall.SIGKILL)
	rival(t, name, job, child)
	p.wantExit(exitOther, "guard died")
}

func TestAStoppedGuardStillStopsTheJob(t *testing.T) {
	t.Parallel()
	name, link := unique("guard"), cluster.Link()
	p := start(t, link.Endpoints(), "run", "--ttl", lapsingTTL, name, "sh", "-c", "echo $PPID;"+stubborn)
	guard, job, child := p.pid(), p.pid(), p.pid()
	link.Cut()
	kill(guard, syscall.SIGSTOP)
	rival(t, name, job, child)
	p.wantExit(exitLost, "lost")
}

func takeAway(t *testing.T, name string) {
	cluster.ExpireLease(fmt.Sprintf("/etcdlock/%02d/%s", etcdlock.Shard(name), name))
	if isHeld(t, name) {
		t.Fatal("the lock is still held")
	}
}

func TestALockThatIsTakenAwayStopsTheJobAtOnce(t *testing.T) {
	t.Parallel()
	name := unique("taken")
	// With this lease, neither a renewal nor the deadline comes during the test.
	p := start(t, cluster.Endpoints(), "run", "--ttl", "10m", "--kill-after", "3", name, "sh", "-c", stubborn)
	p.pid()
	p.pid()
	began := time.Now()
	takeAway(t, name)
	p.wantLine("TERM")
	p.wantExit(exitLost, name)
	if took := time.Since(began); took < 3*time.Second {
		t.Errorf("KILL came after %v; want 3s", took)
	}
	if !p.allGone() {
		t.Error("the job outlived the wrapper")
	}
}

func TestAJobThatEndsBeforeTheNewsStillExitsLost(t *testing.T) {
	t.Parallel()
	for _, atLeast := range []string{"0", "1h"} {
		t.Run("a fast link "+atLeast, func(t *testing.T) {
			t.Parallel()
			start(t, cluster.Endpoints(), "run", "--at-least", atLeast, unique("news"), "sh", "-c",
				`exec etcdlock release --force "$ETCDLOCK_NAME" "$ETCDLOCK_TOKEN"`).wantExit(exitLost, "lost")
		})
		t.Run("a slow link "+atLeast, func(t *testing.T) {
			t.Parallel()
			name, link := unique("news"), cluster.Link()
			p := start(t, link.Endpoints(), "run", "--ttl", "10m", "--at-least", atLeast, name,
				"sh", "-c", "echo $$; kill -STOP $$")
			job := p.pid()
			eventually(t, "the job to stop", func() bool { return stopped(job) })
			link.Cut()
			takeAway(t, name)
			kill(job, syscall.SIGCONT)
			eventually(t, "the job to end", func() bool { return !running(job) })
			answerSlowly(link)
			p.wantExit(exitLost, "lost")
		})
	}
}

// This lease has only a second to spare, so the test runs alone.
func TestAHealthyJobOutlivesTheShortestLease(t *testing.T) {
	start(t, cluster.Endpoints(), "run", "--ttl", "2", unique("healthy"), "sleep", "3").wantExit(0, "")
}

func TestAJobSurvivesAShortOutage(t *testing.T) {
	t.Parallel()
	link := cluster.Link()
	p := start(t, link.Endpoints(), "run", unique("outage"), "sh", "-c", "echo; sleep 8")
	p.wantLine("")
	link.Cut()
	time.Sleep(4 * time.Second)
	link.Heal()
	p.wantExit(0, "")
}

func TestAFailedReleaseKeepsTheJobsCode(t *testing.T) {
	t.Parallel()
	link := cluster.Link()
	p := start(t, link.Endpoints(), "run", "--ttl", "1m", unique("release"), "sh", "-c", "echo $$; exec sleep 60")
	job := p.pid()
	link.Cut()
	kill(job, syscall.SIGTERM)
	p.wantExit(143, "after the job had ended")
}

func TestNothingOfTheJobRunsAfterTheRelease(t *testing.T) {
	t.Parallel()
	for leftover, script := range map[string]string{
		"a child":                  `trap '' TERM; sleep 60 & echo $!`,
		"a busy child":             `while :; do :; done & echo $!`,
		"a stopped child":          `trap '' HUP; sleep 60 & kill -STOP $!; echo $!`,
		"a child in another group": `set -m; trap '' TERM; sleep 60 & echo $!`,
	} {
		t.Run(leftover, func(t *testing.T) {
			t.Parallel()
			if strings.Contains(script, "set -m") && runtime.GOOS != "linux" {
				t.Skip("only Linux finds those")
			}
			name := unique("leftover")
			p := start(t, cluster.Endpoints(), "run", "--ttl", "10m", "--kill-after", "0.5", name,
				"bash", "-c", "exec 2>/dev/null;"+script+"; exit 3")
			rival(t, name, p.pid())
			p.wantExit(3, "left processes behind")
		})
	}
}

func TestAChildThatIsStoppedAfterACleanExitIsMentioned(t *testing.T) {
	t.Parallel()
	p := start(t, cluster.Endpoints(), "run", unique("leftover"), "sh", "-c", "sleep 60 & echo done")
	p.wantLine("done")
	p.wantExit(0, `"sh" exited and left processes behind, which were stopped`)
}

func TestWorkInAnotherSessionIsDeadBeforeTheReleaseHoweverTheJobIsStopped(t *testing.T) {
	t.Parallel()
	// The worker prints the guard's pid too, and its own stderr is not what is tested.
	const worker = `exec 2>&-; trap '' HUP INT TERM; echo $GUARD; echo $$; exec sleep 60`
	send := func(sig syscall.Signal) func(*invocation, int) { return func(p *invocation, _ int) { p.signal(sig) } }
	for how, test := range map[string]struct {
		script string
		stop   func(p *invocation, guard int)
		code   int
	}{
		"TERM to setsid":          {`exec setsid -w sh -c "$0"`, send(syscall.SIGTERM), 143},
		"TERM to su":              {`exec su -c "sh -c \"\$0\" & wait" -- root "$0"`, send(syscall.SIGTERM), 143},
		"TERM, and then exit 0":   {`trap 'exit 0' TERM; setsid sh -c "$0" & wait`, send(syscall.SIGTERM), 0},
		"USR1, and then exit 0":   {`trap 'exit 0' USR1; setsid sh -c "$0" & wait`, send(syscall.SIGUSR1), 0},
		"a time limit in the job": {`exec timeout 3 setsid -fw sh -c "$0"`, func(*invocation, int) {}, 124},
		"KILL to the guard": {`exec setsid -w sh -c "$0"`,
			func(_ *invocation, guard int) { kill(guard, syscall.SIGKILL) }, exitOther},
	} {
		t.Run(how, func(t *testing.T) {
			t.Parallel()
			if _, err := exec.LookPath("setsid"); err != nil || runtime.GOOS != "linux" {
				t.Skip("needs Linux and setsid(1)")
			}
			if _, err := exec.LookPath("su"); strings.HasPrefix(test.script, "exec su") && (err != nil || os.Getuid() != 0) {
				t.Skip("needs su(1), and root")
			}
			name := unique("session")
			p := start(t, cluster.Endpoints(), "run", "--ttl", "6", "--kill-after", "0.5", name,
				"sh", "-c", "export GUARD=$PPID;"+test.script, worker)
			guard, pid := p.pid(), p.pid()
			test.stop(p, guard)
			rival(t, name, pid)
			if code := p.wait(); code != test.code || !p.allGone() {
				t.Errorf("exit %d with %q; want %d, and no process left", code, p.stderr(), test.code)
			}
		})
	}
}

// su -c, script(1) and Python's start_new_session all do the work in a session of its own.
func TestWorkInAnotherSessionIsStoppedWhenTheLockIsLost(t *testing.T) {
	t.Parallel()
	if _, err := exec.LookPath("setsid"); err != nil || runtime.GOOS != "linux" {
		t.Skip("needs Linux and setsid(1)")
	}
	for _, sig := range []syscall.Signal{syscall.SIGKILL, syscall.SIGSTOP} {
		t.Run(sig.String(), func(t *testing.T) {
			t.Parallel()
			name := unique("session")
			p := start(t, cluster.Endpoints(), "run", "--ttl", lapsingTTL, name, "setsid", "-w", "sh", "-c", stubborn)
			job, child := p.pid(), p.pid()
			p.signal(sig)
			rival(t, name, job, child)
			p.wantLine("TERM")
		})
	}
}

func TestADaemonAndItsZombieDoNotKeepTheLock(t *testing.T) {
	t.Parallel()
	if _, err := exec.LookPath("setsid"); err != nil || runtime.GOOS != "linux" {
		t.Skip("needs Linux and setsid(1)")
	}
	// The inner shell forks a child in the job's group, leaves the session, and never reaps.
	p := start(t, cluster.Endpoints(), "run", "--kill-after", "0.1", unique("zombie"), "sh", "-c",
		`echo $(sh -c 'sleep 60 >&- & exec setsid sh -c "echo \$\$; exec sleep 60 >&- 2>&-"' &)`)
	daemon := p.pid()
	defer kill(daemon, syscall.SIGKILL)
	p.wantExit(0, "left processes behind")
	if !running(daemon) {
		t.Error("the daemon was killed")
	}
}

func TestADaemonThatDetachesAfterTheCommandHasExitedLives(t *testing.T) {
	t.Parallel()
	if _, err := exec.LookPath("setsid"); err != nil || runtime.GOOS != "linux" {
		t.Skip("needs Linux and setsid(1)")
	}
	// As in daemon(3), but the child always loses the race: it spins until after its parent is gone.
	const child = `while kill -0 $0 2>&-; do :; done; i=0; while [ $i -lt 3000 ]; do i=$((i+1)); done
		exec setsid sh -c 'echo $$; exec sleep 60'`
	p := start(t, cluster.Endpoints(), "run", unique("daemon"), "sh", "-c", `sh -c "$0" $$ &`, child)
	daemon := p.pid()
	defer kill(daemon, syscall.SIGKILL)
	p.wantExit(0, "")
	if !running(daemon) {
		t.Error("the daemon was killed")
	}
}

func TestSignalsAreForwardedAndTheLockIsKeptUntilTheJobEnds(t *testing.T) {
	t.Parallel()
	name := unique("signals")
	forwardedSignals := []syscall.Signal{syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGALRM, syscall.SIGWINCH,
		syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM}
	script := `trap '' HUP INT QUIT TERM USR1 USR2 ALRM; sleep 60 & echo $!; `
	for _, sig := range forwardedSignals {
		script += fmt.Sprintf("trap 'echo %d' %[1]d; ", sig)
	}
	script += `echo ready; while kill -0 $! 2>/dev/null; do wait 2>/dev/null; done; exit 5`
	p := start(t, cluster.Endpoints(), "run", "--ttl", "10m", "--at-least", "1h", name, "sh", "-c", script)
	child := p.pid()
	p.wantLine("ready")
	for _, sig := range forwardedSignals {
		p.signal(sig)
		p.wantLine(fmt.Sprintf("%d", sig))
	}
	if !isHeld(t, name) {
		t.Error("the lock was released under the job")
	}
	kill(child, syscall.SIGKILL)
	p.wantExit(5, "")
	if isHeld(t, name) {
		t.Error("the lock was not released")
	}
}

func TestAStoppedJobGetsTheTERM(t *testing.T) {
	t.Parallel()
	p := start(t, cluster.Endpoints(), "run", unique("stopped"), "sh", "-c", "echo $$; kill -STOP $$")
	job := p.pid()
	eventually(t, "the job to stop", func() bool { return stopped(job) })
	p.signal(syscall.SIGTERM)
	p.wantExit(143, "")
}

func TestANestedRunOfTheSameNameSaysThatItWaitsForItself(t *testing.T) {
	t.Parallel()
	name := unique("nested")
	p := start(t, cluster.Endpoints(), "run", name, binary, "run", "-w", "3", "-E", "0", name, "echo", "ran")
	p.wantExit(0, "the run that started this command holds")
	start(t, cluster.Endpoints(), "run", name, binary, "run", unique("inner"), "true").wantExit(0, "")
}

func TestASignalEndsTheWaitAndNoJobStarts(t *testing.T) {
	t.Parallel()
	name, link := unique("late"), cluster.Link()
	link.HoldRequests()
	p := start(t, link.Endpoints(), "run", "--ttl", "10m", name, "echo", "ran")
	link.WaitCaught(1)
	p.signal(syscall.SIGTERM)
	p.wantExit(143, "")
	link.Heal()
	if output, _ := io.ReadAll(p.lines); len(output) > 0 || isHeld(t, name) {
		t.Errorf("the job printed %q, or the lock is held", output)
	}
}

func TestAQuickCronJobRunsOnceWithAtLeast(t *testing.T) {
	t.Parallel()
	name, log := unique("cron"), t.TempDir()+"/log"
	fire := func(host int) *invocation {
		return start(t, cluster.Endpoints(), "run", "-n", "-E", "0", "--at-least", "1h", name,
			"sh", "-c", `echo $1 >>"$0"; echo $$`, log, strconv.Itoa(host))
	}
	first := fire(1)
	job := first.pid()
	eventually(t, "the job to end", func() bool { return !running(job) })
	fire(2).wantExit(0, "")
	fire(3).wantExit(0, "")
	if ran, _ := os.ReadFile(log); string(ran) != "1\n" {
		t.Errorf("the job ran on hosts %q; want only 1", ran)
	}

	first.signal(syscall.SIGTERM)
	first.wantExit(0, "")
	if isHeld(t, name) {
		t.Error("the signal did not release the lock")
	}
}

func TestAtLeastEndsByItself(t *testing.T) {
	t.Parallel()
	name, began := unique("least"), time.Now()
	start(t, cluster.Endpoints(), "run", "--at-least", "1", name, "false").wantExit(1, "")
	if took := time.Since(began); took < time.Second || isHeld(t, name) {
		t.Errorf("exited after %v; want 1s, and a free lock", took)
	}
}

func TestALossDuringAtLeastKeepsTheJobsCode(t *testing.T) {
	t.Parallel()
	name := unique("least")
	p := start(t, cluster.Endpoints(), "run", "--ttl", "10m", "--at-least", "1h", name, "sh", "-c", "echo $$; exec sleep 60")
	job, began, client := p.pid(), time.Now(), newClient(t)
	time.Sleep(1500 * time.Millisecond) // so that the renewal after the job shows in whole seconds
	kill(job, syscall.SIGTERM)
	eventually(t, "that renewal", func() bool {
		elapsed := time.Since(began)
		record, err := client.Inspect(t.Context(), name)
		return err == nil && elapsed+record.ExpiresIn > 10*time.Minute
	})
	takeAway(t, name)
	p.wantExit(143, "lost.*after the job had ended")
}
