package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

// holderEnv, set to a holdOrder in JSON, makes this program the holder. A process of its own keeps the driver out of
// the figures, and can be killed.
const holderEnv = "ETCDLOCK_BENCH_HOLDER"

type holdOrder struct {
	Endpoints      []string
	Way            way
	Locks, Periods int
	TTL            time.Duration // zero, except in tests
	Profile        string
}

func (o holdOrder) config() etcdlock.Config { return etcdlock.Config{TTL: o.TTL} }

func (o holdOrder) period() time.Duration { return ttlOf(o.config()) / 10 * 3 }

type holdReport struct {
	Lost      int
	Cores     float64
	Live, RSS float64 // bytes more than before the first lock
}

// startHolder returns when the holder has its locks and has reported. It lives until it is killed, or ctx ends.
func startHolder(ctx context.Context, o holdOrder, log io.Writer) (_ *cluster.Process, report holdReport, _ error) {
	order, err := json.Marshal(o)
	if err != nil {
		return nil, report, err
	}
	reports, stdout, err := os.Pipe()
	if err != nil {
		return nil, report, err
	}
	defer reports.Close()
	cmd := exec.CommandContext(ctx, "/proc/self/exe")
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), holderEnv+"="+string(order)), stdout, log
	holder, err := cluster.StartProcess(cmd)
	stdout.Close()
	if err != nil {
		return nil, report, err
	}
	if err := json.NewDecoder(reports).Decode(&report); err != nil {
		return nil, report, errors.Join(fmt.Errorf("the holder gave no report: %w", cmp.Or(ctx.Err(), err)), holder.Kill())
	}
	return holder, report, nil
}

// holdIfChild does not return in the holder's process.
func holdIfChild() {
	order, ok := os.LookupEnv(holderEnv)
	if !ok {
		return
	}
	var o holdOrder
	err := json.Unmarshal([]byte(order), &o)
	if err == nil {
		err = o.hold(context.Background(), os.Stdout)
	}
	fmt.Fprintln(os.Stderr, "holder:", err)
	os.Exit(1)
}

// hold takes the locks, reports their cost, and goes on holding them.
func (o holdOrder) hold(ctx context.Context, out io.Writer) error {
	n, err := newNode(ctx, clientv3.Config{Endpoints: o.Endpoints, Logger: zap.NewNop()}, o.Way, o.config())
	if err != nil {
		return err
	}
	liveBefore, rssBefore := memory()
	locks, err := n.takeMany(ctx, setUpCallers, o.Locks)
	if err != nil {
		return err
	}
	time.Sleep(o.period()) // until every lock has its watch and its first renewal

	var report holdReport
	err = profiled(o.Profile, func() error {
		began := time.Now()
		before, beforeErr := cpuTime()
		time.Sleep(time.Duration(o.Periods) * o.period())
		after, afterErr := cpuTime()
		report.Cores = float64(after-before) / float64(time.Since(began))
		return errors.Join(beforeErr, afterErr)
	})
	if err != nil {
		return err
	}
	live, rss := memory()
	report.Live, report.RSS = live-liveBefore, rss-rssBefore
	report.Lost = count(locks, func(l held) bool { return l.err() != nil })
	if err := json.NewEncoder(out).Encode(report); err != nil {
		return err
	}
	time.Sleep(patience)
	return errors.New("nobody killed it")
}

// memory reads the resident size first, so that it includes the garbage of ordinary running.
func memory() (live, rss float64) {
	rss = procKiB("/proc/self/status", "VmRSS") * kib
	heap, stacks := liveBytes()
	return heap + stacks, rss
}

func cpuTime() (time.Duration, error) {
	var usage syscall.Rusage
	err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano()), err
}
