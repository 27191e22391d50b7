package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/etcdlock/etcdlock/testbed/campaign/check"
	"github.com/etcdlock/etcdlock/testbed/sim/world"
)

const (
	// childEnv makes this program a child: it reads seeds, and writes their outcomes. So a panic or a hang costs one seed.
	childEnv = "ETCDLOCK_SIM_CHILD"
	// hangLimit is real time. Fake time stops for good if a goroutine spins, or waits for a mutex that is never freed.
	hangLimit = 2 * time.Minute
	// crashed is broken by a seed whose process panicked or hung.
	crashed check.Rule = "crashed"
)

// An outcome has the events only of a seed that failed.
type outcome struct {
	Seed uint64
	world.Result
	CPU time.Duration
}

// serveSeeds is the child's main, and does not return. synctest needs a *testing.T, and testing.Main makes one.
func serveSeeds() {
	serve := func(t *testing.T) {
		for seed := uint64(0); ; {
			if _, err := fmt.Scan(&seed); err != nil {
				return
			}
			if err := json.NewEncoder(os.Stdout).Encode(runSeed(t, seed)); err != nil {
				t.Fatal(err)
			}
		}
	}
	all := func(_, _ string) (bool, error) { return true, nil }
	testing.Main(all, []testing.InternalTest{{Name: "Seeds", F: serve}}, nil, nil)
}

func runSeed(t *testing.T, seed uint64) outcome {
	before := cpuTime()
	o := outcome{Seed: seed, Result: world.Run(t, seed)}
	if len(o.Failures) == 0 {
		o.Events = nil
	}
	o.CPU = cpuTime() - before
	return o
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // it fails only for bad arguments
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

type child struct {
	cmd      *exec.Cmd
	seeds    io.WriteCloser
	outcomes *bufio.Reader
	stderr   bytes.Buffer
}

func startChild(ctx context.Context, program string) (*child, error) {
	c := &child{cmd: exec.CommandContext(ctx, program)}
	// On one thread, goroutines hand over to each other without waking the kernel. The heap is small and short-lived.
	c.cmd.Env = append([]string{childEnv + "=1", "GOMAXPROCS=1", "GOGC=800"}, os.Environ()...)
	c.cmd.Stderr = &c.stderr
	seeds, err := c.cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	outcomes, err := c.cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	c.seeds, c.outcomes = seeds, bufio.NewReader(outcomes)
	if err := c.cmd.Start(); err != nil {
		return nil, err
	}
	return c, nil
}

// run ends the child if the seed fails, as that may leave goroutines behind.
func (c *child) run(seed uint64) outcome {
	defer time.AfterFunc(hangLimit, func() { _ = c.cmd.Process.Signal(syscall.SIGQUIT) }).Stop()
	_, _ = fmt.Fprintln(c.seeds, seed) // if the child has gone, the read says so
	o := outcome{Seed: seed}
	line, _ := c.outcomes.ReadBytes('\n')
	if err := json.Unmarshal(line, &o); err != nil {
		_ = c.seeds.Close()
		rest, _ := io.ReadAll(c.outcomes)
		err := c.cmd.Wait()
		o.Failf(crashed, "%v\n%s%s%s", err, line, rest, &c.stderr)
	} else if len(o.Failures) > 0 {
		c.end()
	}
	return o
}

func (c *child) end() {
	_ = c.cmd.Process.Kill()
	_ = c.cmd.Wait()
}
