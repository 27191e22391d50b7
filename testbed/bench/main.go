// Bench measures etcdlock against real etcd processes, which it starts on loopback, and prints Markdown.
//
//	go run ./bench [table] [flags]   rates and waits beside etcd's concurrency.Mutex, and the goals
//	go run ./bench hold [flags]      what holding many locks costs
//	go run ./bench fleet [flags]     whether many Clients, a slow disk and faults leave etcd standing
//
// Each part lists its flags for -h, and README.md has its method.
package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"regexp"
	"runtime"
	"runtime/pprof"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/etcdlock/etcdlock/testbed/cluster"
)

// A part is one subcommand.
type part interface {
	flags(*flag.FlagSet) // declares its own flags
	run(context.Context, *env) error
}

// settings are the flags that all parts share.
type settings struct {
	version string
	members int
	profile string
}

func main() {
	holdIfChild()
	ctx, stop := cluster.UntilStopped()
	err := run(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, out, log io.Writer) error {
	e := &env{settings: settings{members: 1}, out: out, log: log, command: strings.Join(args, " ")}
	name := "table"
	if len(args) > 0 && !strings.HasPrefix(args[0], "-") {
		name, args = args[0], args[1:]
	}
	p, ok := map[string]part{"table": &table{}, "hold": &hold{}, "fleet": &fleet{}}[name]
	if !ok {
		return fmt.Errorf("unknown part %q: want table, hold or fleet", name)
	}
	fs := flag.NewFlagSet("bench [table|hold|fleet]; for "+name, flag.ContinueOnError)
	fs.SetOutput(log)
	p.flags(fs)
	if fs.Lookup("etcd") == nil { // fleet takes lists
		fs.StringVar(&e.version, "etcd", string(cluster.V37), fmt.Sprint("etcd `version`, one of ", cluster.Versions()))
		fs.IntVar(&e.members, "members", e.members, "etcd members, 1 or 3")
	}
	fs.StringVar(&e.profile, "profile", "", "write the client's profiles to `name`.cpu and name.allocs (fleet adds the row)")
	if err := fs.Parse(args); err != nil {
		return err
	}
	if fs.NArg() > 0 {
		return fmt.Errorf("unexpected %q: the part comes before the flags", fs.Arg(0))
	}
	if err := checkPositive(fs); err != nil {
		return err
	}
	err := p.run(ctx, e)
	if e.cluster != nil {
		err = errors.Join(err, e.cluster.Close())
	}
	return err
}

func checkPositive(fs *flag.FlagSet) (err error) {
	fs.Visit(func(f *flag.Flag) {
		getter, ok := f.Value.(flag.Getter)
		if !ok {
			return
		}
		n, isInt := getter.Get().(int)
		d, isDuration := getter.Get().(time.Duration)
		if isInt && n <= 0 || isDuration && d <= 0 {
			err = fmt.Errorf("-%s must be above zero", f.Name)
		}
	})
	return err
}

// matching returns the rows whose whole names match the value of -rows.
func matching[R any](pattern string, all []R, id func(R) string) ([]R, error) {
	wanted, err := regexp.Compile("^(" + pattern + ")$")
	if err != nil {
		return nil, fmt.Errorf("-rows: %w", err)
	}
	rows := slices.DeleteFunc(all, func(r R) bool { return !wanted.MatchString(id(r)) })
	if len(rows) == 0 {
		return nil, fmt.Errorf("-rows %q matches no row: -h lists them", pattern)
	}
	return rows, nil
}

// counts is a flag that holds a list such as 64,256.
type counts []int

func (c *counts) String() string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(*c), "[]"), " ", ",")
}

func (c *counts) Set(list string) error {
	*c = nil
	for field := range strings.SplitSeq(list, ",") {
		n, err := strconv.Atoi(field)
		if err != nil || n <= 0 {
			return errors.New("want numbers above zero, with commas between them")
		}
		*c = append(*c, n)
	}
	return nil
}

// profiled runs f, and writes profiles of CPU and allocations unless name is empty. The allocations are those of the
// whole process so far.
func profiled(name string, f func() error) error {
	if name == "" {
		return f()
	}
	var cpu, allocs bytes.Buffer
	if err := pprof.StartCPUProfile(&cpu); err != nil {
		return err
	}
	err := f()
	pprof.StopCPUProfile()
	runtime.GC() // The profile of allocations is as of the last collection.
	err = errors.Join(err, pprof.Lookup("allocs").WriteTo(&allocs, 0))
	return errors.Join(err, os.WriteFile(name+".cpu", cpu.Bytes(), 0o644), os.WriteFile(name+".allocs", allocs.Bytes(), 0o644))
}
