//go:build linux || darwin

package main

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
)

// Under a short -w etcd has only a second to answer, so the scripts run beside no other test.
func TestScripts(t *testing.T) {
	testscript.Run(t, testscript.Params{
		Dir: "testdata",
		Setup: func(env *testscript.Env) error {
			env.Vars = append(env.Vars, environment(cluster.Endpoints())...)
			env.Setenv("ADDRESS", strings.TrimPrefix(cluster.Endpoints()[0], "http://"))
			env.Setenv("UNIQUE", unique("script"))
			return nil
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			// exits CODE ARG... runs etcdlock, which must exit with CODE and print one line of its own.
			"exits": func(ts *testscript.TestScript, _ bool, args []string) {
				code := 0
				if exit, ok := errors.AsType[*exec.ExitError](ts.Exec("etcdlock", args[1:]...)); ok {
					code = exit.ExitCode()
				}
				if stderr := ts.ReadFile("stderr"); strconv.Itoa(code) != args[0] || !oneLine.MatchString(stderr) {
					ts.Fatalf("exit %d with %q; want %s with one line", code, stderr, args[0])
				}
			},
			// keep VARIABLE saves the last stdout.
			"keep": func(ts *testscript.TestScript, _ bool, args []string) {
				ts.Setenv(args[0], strings.TrimSpace(ts.ReadFile("stdout")))
			},
			// plant PREFIX NAME HOLDER writes a record as another program might. The last two have Go's escapes.
			"plant": func(ts *testscript.TestScript, _ bool, args []string) {
				name, err := strconv.Unquote(`"` + args[1] + `"`)
				ts.Check(err)
				holder, err := strconv.Unquote(`"` + args[2] + `"`)
				ts.Check(err)
				ctx, cancel := context.WithTimeout(context.Background(), patient)
				defer cancel()
				lease, err := cluster.Client().Grant(ctx, 600)
				ts.Check(err)
				key := fmt.Sprintf("%s/%02d/%s", args[0], etcdlock.Shard(name), name)
				_, err = cluster.Client().Put(ctx, key, holder, clientv3.WithLease(lease.ID))
				ts.Check(err)
			},
		},
	})
}
