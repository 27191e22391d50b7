//go:build linux || darwin

package main

import (
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/creack/pty"
)

// console is an interactive bash on a pseudo-terminal. $N is a lock's name.
type console struct {
	t    *testing.T
	name string
	pty  *os.File

	mu     sync.Mutex
	screen []byte
	read   int // how much of the screen has been matched
}

const (
	ctrlC  = "\x03"
	ctrlZ  = "\x1a"
	prompt = `prompt>`
)

func newConsole(t *testing.T) *console {
	c := &console{t: t, name: unique("terminal")}
	shell := exec.Command("bash", "--norc", "--noediting", "+o", "history", "-i")
	shell.Env = append(environment(cluster.Endpoints()), "PS1="+prompt, "TERM=dumb", "N="+c.name)
	var err error
	c.pty, err = pty.Start(shell)
	check(t, err)
	var hungUp atomic.Bool
	go func() {
		defer hungUp.Store(true)
		for buffer := make([]byte, 4096); ; {
			n, err := c.pty.Read(buffer)
			if err != nil {
				return
			}
			c.mu.Lock()
			c.screen = append(c.screen, buffer[:n]...)
			c.mu.Unlock()
		}
	}()
	t.Cleanup(func() {
		_ = shell.Process.Kill()
		_ = shell.Wait()
		c.pty.Close()
		if c.mu.Lock(); t.Failed() {
			t.Logf("the screen:\n%s", c.screen)
		}
		c.mu.Unlock()
		// Close does not end a Read of a terminal, so the leak check would race with the last process on it.
		eventually(t, "the terminal's processes to end", hungUp.Load)
	})
	c.do("", prompt)
	return c
}

// do types the keys, waits for new output that matches the pattern, and returns the last group of the match.
func (c *console) do(keys, pattern string) (group string) {
	c.t.Helper()
	_, err := c.pty.WriteString(keys)
	check(c.t, err)
	re := regexp.MustCompile("(?s)" + pattern)
	eventually(c.t, pattern, func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		rest := c.screen[c.read:]
		match := re.FindSubmatchIndex(rest)
		if match != nil {
			group = string(rest[match[len(match)-2]:match[len(match)-1]])
			c.read += match[1]
		}
		return match != nil
	})
	return group
}

// launch types a command line whose job prints "pid=$$", and returns that pid.
func (c *console) launch(line string) int {
	c.t.Helper()
	pid, err := strconv.Atoi(c.do(line+"\n", `pid=(\d+)\r`))
	check(c.t, err)
	return pid
}

func (c *console) wantCode(want string) {
	c.t.Helper()
	if got := c.do("echo code=$?\n", `code=(\d+)\r`); got != want {
		c.t.Errorf("exit %s; want %s", got, want)
	}
}

// echoer answers each line of stdin in a form that the terminal's own echo does not have.
const echoer = `sh -c 'echo pid=$$; while read line; do echo "got:$line"; done'`

func TestAnInteractiveJobReadsIsSuspendedAndTakesCtrlC(t *testing.T) {
	t.Parallel()
	for where, line := range map[string]string{
		"alone":         `etcdlock run --ttl 1m $N ` + echoer,
		"in a pipeline": `set -o pipefail; etcdlock run --ttl 1m $N ` + echoer + ` | cat`,
		"nested":        `etcdlock run --ttl 1m $N etcdlock run --ttl 1m $N/inner ` + echoer,
		"in a script":   `bash -c '"$@"; echo went-"on"' - etcdlock run --ttl 1m --at-least 1h $N ` + echoer,
	} {
		t.Run(where, func(t *testing.T) {
			t.Parallel()
			c := newConsole(t)
			c.launch(line)
			c.do("one\n", "got:one")
			c.do(ctrlZ, "Stopped.*"+prompt)
			// A script stops before the wrapper does, and a test types faster than a person.
			record, err := newClient(t).Inspect(patiently(t), c.name)
			check(t, err)
			wrapper, err := strconv.Atoi(record.Grant.Holder[strings.LastIndex(record.Grant.Holder, ":")+1:])
			check(t, err)
			eventually(t, "the wrapper to stop", func() bool { return stopped(wrapper) })
			c.do("fg\ntwo\n", "got:two")
			if rest := c.do(ctrlC, ".*"+prompt); strings.Contains(rest, "went-on") {
				t.Error("the script went on after Ctrl-C")
			}
			c.wantCode("130")
			if isHeld(t, c.name) {
				t.Error("the lock was not released")
			}
		})
	}
}

func TestCtrlZDoesNotHangAJobThatNoShellCouldContinue(t *testing.T) {
	t.Parallel()
	c := newConsole(t)
	c.launch(`exec etcdlock run --ttl 1m $N sh -c 'trap "echo woken=$$" CONT; echo pid=$$; read line'`)
	c.do(ctrlZ+"\n", `woken=\d`)
}

func TestOnlyCtrlCEndsTheCallersLoop(t *testing.T) {
	t.Parallel()
	c := newConsole(t)
	c.do(`for i in 1 2; do etcdlock run $N sh -c 'exit 130'; echo "turn$i=$?"; done`+"\n", "turn2=130.*"+prompt)
	c.launch(`for i in 1 2; do etcdlock run $N ` + echoer + `; echo "turn$i=$?"; done`)
	if rest := c.do(ctrlC, ".*"+prompt); strings.Contains(rest, "turn1") {
		t.Error("the loop went on after Ctrl-C")
	}
}

func TestTheCallerGetsTheTerminalBack(t *testing.T) {
	t.Parallel()
	c := newConsole(t)
	c.do(`sh -c 'etcdlock run $N true; etcdlock run $N /no/such; read line; echo "got:$line"'`+"\n", "cannot run")
	c.do("one\n", "got:one")
	c.do(`etcdlock run $N sh -c 'stty -echo; kill -9 $$'; stty -a`+"\n", ` echo `)
}

func TestAPagerKeepsTheTerminal(t *testing.T) {
	t.Parallel()
	c := newConsole(t)
	// Without its exec, Ctrl-Z could catch the pager in vfork, where the child stops and the parent never does.
	job := c.launch(`etcdlock run --ttl 1m $N sh -c 'echo pid=$$; exec sleep 60' | ` +
		`sh -c 'head -1; read line </dev/tty; echo "got:$line"; exec cat'`)
	c.do("one\n", "got:one")
	c.do(ctrlZ, "Stopped.*"+prompt)
	eventually(t, "the job to stop", func() bool { return stopped(job) })
	c.do("fg\n", "")
	eventually(t, "the job to go on", func() bool { return !stopped(job) })
	c.do(ctrlC, prompt)
	rival(t, c.name, job)
}

func TestABackgroundJobLeavesTheTerminalAloneUntilFg(t *testing.T) {
	t.Parallel()
	c := newConsole(t)
	c.launch(`set -b; etcdlock run --ttl 1m $N ` + echoer + ` &`)
	c.do("", "Stopped")
	c.do("fg\none\n", "got:one")
	c.do("\x04", prompt)
	c.wantCode("0")
}

func TestASuspendedJobIsDeadBeforeARivalHasTheLock(t *testing.T) {
	t.Parallel()
	c := newConsole(t)
	job := c.launch(`etcdlock run --ttl ` + lapsingTTL + ` $N sh -c 'trap "" TERM; echo pid=$$; exec sleep 60'`)
	c.do(ctrlZ, "Stopped.*"+prompt)
	rival(t, c.name, job)
	c.do("fg\n", "etcdlock: [^\n]*lost.*"+prompt)
	c.wantCode("76")
}

func TestATerminalIsToldWhomItWaitsFor(t *testing.T) {
	t.Parallel()
	c := newConsole(t)
	rival(t, c.name)
	c.do("etcdlock run $N true\n", `waiting for "`+c.name+`", held by "rival"`)
	c.do(ctrlC, prompt)
	c.wantCode("130")
}
