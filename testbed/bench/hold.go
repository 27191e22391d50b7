package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

// holderEnv, set to a holdOrder in JSON, makes this program the holder. A process of its own keeps the driver out of
// the figures, and can be killed.
const holderEnv = "ETCDLOCK_BENCH_HOLDER"

const holdPrefix = "/hold"

type holdOrder struct {
	Endpoints      []string
	Way            way
	Locks, Periods int
	TTL            time.Duration
	Profile        string
}

func (o holdOrder) period() time.Duration { return o.TTL / 10 * 3 }

type holdReport struct {
	Lost      int
	Cores     float64
	Live, RSS float64 // bytes more than before the first lock
}

type hold struct {
	holdOrder
	counts counts
}

func (h *hold) flags(fs *flag.FlagSet, _ *settings) {
	h.counts, h.Way = counts{1000, 10000}, byAcquire
	fs.Var(&h.Way, "by", "the `way` to take them: acquire, do or mutex")
	fs.Var(&h.counts, "locks", "`list` of how many locks to hold")
	fs.IntVar(&h.Periods, "periods", 8, "renewal periods to measure")
	fs.DurationVar(&h.TTL, "ttl", 10*time.Second, "the locks' TTL")
}

func (h *hold) run(ctx context.Context, e *env) (faults error) {
	if err := e.start(ctx); err != nil {
		return err
	}
	e.printf("- One Client in a process of its own, by %s, TTL %v, measured over %s of %v and then killed with SIGKILL.\n",
		h.Way, h.TTL, plural(h.Periods, "renewal period"), h.period())
	e.header("Locks", "Lost", "Share of a core", "per 1,000 locks", "Heap + stacks per lock", "RSS per lock",
		"First free after", "Last free after")
	order := h.holdOrder
	order.Endpoints = e.cluster.Endpoints()
	for _, order.Locks = range h.counts {
		if e.profile != "" {
			order.Profile = fmt.Sprintf("%s.%d", e.profile, order.Locks)
		}
		report, freed, err := holdAndKill(ctx, e, order)
		if err != nil {
			return fmt.Errorf("%s: %w", plural(order.Locks, "lock"), err)
		}
		n := float64(order.Locks)
		e.row(whole(n), whole(report.Lost), fixed(100*report.Cores, 1)+"%", fixed(100*report.Cores*1000/n, 2)+"%",
			fixed(report.Live/n/kib, 1)+" KiB", fixed(report.RSS/n/kib, 1)+" KiB",
			fixed(quantile(freed, 1/n/2).Seconds(), 1)+" s", fixed(quantile(freed, 1).Seconds(), 1)+" s")
		if report.Lost > 0 {
			faults = errors.Join(faults, fmt.Errorf("%d of %d locks were lost", report.Lost, order.Locks))
		}
		if err := e.tidy(ctx); err != nil {
			return err
		}
	}
	return faults
}

// holdAndKill returns the holder's report, and how long after the kill each record went.
func holdAndKill(ctx context.Context, e *env, o holdOrder) (report holdReport, freed []time.Duration, err error) {
	ctx, cancel := context.WithTimeout(ctx, time.Duration(o.Periods+5)*o.period()+2*patience)
	defer cancel()
	holder, report, err := startHolder(ctx, o, e.log)
	if err != nil {
		return report, nil, err
	}
	records, freed, err := killHolder(ctx, e.cluster.Client(), holder)
	report.Lost = max(report.Lost, o.Locks-records)
	return report, freed, err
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

// killHolder returns how many records the holder had, and how long after the kill each went.
func killHolder(ctx context.Context, etcd *clientv3.Client, holder *cluster.Process) (int, []time.Duration, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	held, err := etcd.Get(ctx, holdPrefix, clientv3.WithPrefix(), clientv3.WithKeysOnly())
	if err != nil {
		return 0, nil, errors.Join(err, holder.Kill())
	}
	records := count(held.Kvs, isRecord)
	deletes := etcd.Watch(ctx, holdPrefix, clientv3.WithPrefix(), clientv3.WithFilterPut(),
		clientv3.WithRev(held.Header.Revision+1))
	killed := time.Now()
	if err := holder.Kill(); err != nil {
		return records, nil, err
	}
	var freed []time.Duration
	for len(freed) < records {
		response := <-deletes
		if err := cmp.Or(ctx.Err(), response.Err()); err != nil {
			return records, freed, fmt.Errorf("only %d records went: %w", len(freed), err)
		}
		for _, event := range response.Events {
			if isRecord(event.Kv) {
				freed = append(freed, time.Since(killed))
			}
		}
	}
	return records, freed, nil
}

// isRecord leaves out the keys that the library keeps for its leases.
func isRecord(kv *mvccpb.KeyValue) bool {
	return !strings.HasPrefix(string(kv.Key), holdPrefix+"/leases/")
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
	n, err := newNode(ctx, clientv3.Config{Endpoints: o.Endpoints, Logger: zap.NewNop()}, o.Way,
		etcdlock.Config{Prefix: holdPrefix, TTL: o.TTL, RenewEvery: o.period()})
	if err != nil {
		return err
	}
	liveBefore, rssBefore := memory()
	locks, err := n.takeMany(ctx, o.Locks)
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
