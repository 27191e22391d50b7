package compat

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"io"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
)

const (
	exitHeld = 75
	exitLost = 76
)

// A user runs the programs of one version, under a prefix of the test's own.
type user struct {
	*testing.T
	version
}

func (u user) prefix() string { return "/" + u.Name() }

func (u user) prepare(program string, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(u.Context(), 2*time.Minute)
	u.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, filepath.Join(u.dir, program), args...)
	cmd.Env, cmd.Stderr = []string{"ETCDCTL_ENDPOINTS=" + endpoint}, u.Output()
	return cmd
}

func (u user) command(verb string, args ...string) *exec.Cmd {
	return u.prepare("etcdlock", append([]string{verb, "--prefix", u.prefix()}, args...)...)
}

// A process is a program that runs until its standard input ends.
type process struct {
	*exec.Cmd
	input  io.Closer
	output *bufio.Reader
}

func (u user) start(cmd *exec.Cmd) process {
	u.Helper()
	stdin, err := cmd.StdinPipe()
	must(u.T, err)
	stdout, err := cmd.StdoutPipe()
	must(u.T, err)
	must(u.T, cmd.Start())
	u.Cleanup(func() { _ = cmd.Wait() }) // after a failure, the end of the test's context has killed it
	return process{cmd, stdin, bufio.NewReader(stdout)}
}

func (u user) startService(role string) process {
	u.Helper()
	return u.start(u.prepare("service", endpoint, u.prefix(), role))
}

// finish returns the exit code.
func (p process) finish(t *testing.T) int {
	t.Helper()
	must(t, p.input.Close())
	return exitCode(t, p.Wait())
}

func exitCode(t *testing.T, err error) int {
	t.Helper()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return exit.ExitCode()
	}
	must(t, err)
	return 0
}

// want runs the command, checks its exit code, and returns what it printed.
func (u user) want(code int, verb string, args ...string) string {
	u.Helper()
	out, err := u.command(verb, args...).Output()
	if got := exitCode(u.T, err); got != code {
		u.Fatalf("%s %q: exit code %d, want %d", verb, args, got, code)
	}
	return strings.TrimSpace(string(out))
}

type grant struct {
	Name, Holder string
	Token        int64
}

func (g grant) args() []string {
	return []string{"--holder", g.Holder, g.Name, strconv.FormatInt(g.Token, 10)}
}

func (u user) grant(name, holder, token string) grant {
	u.Helper()
	n, err := strconv.ParseInt(strings.TrimSpace(token), 10, 64)
	must(u.T, err)
	return grant{name, holder, n}
}

// readGrant waits until the process prints its token.
func (u user) readGrant(p process, name, holder string) grant {
	u.Helper()
	token, err := p.output.ReadString('\n')
	must(u.T, err)
	return u.grant(name, holder, token)
}

func (u user) acquire(name, holder string, flags ...string) grant {
	u.Helper()
	args := slices.Concat(flags, []string{"-w", "30", "--ttl", "60", "--holder", holder, name})
	return u.grant(name, holder, u.want(0, "acquire", args...))
}

// run starts a job under the lock.
func (u user) run(name, holder string, flags ...string) (grant, process) {
	u.Helper()
	args := slices.Concat(flags, []string{"--holder", holder, name, "/bin/sh", "-c", `echo "$ETCDLOCK_TOKEN"; read -r _; exit 0`})
	job := u.start(u.command("run", args...))
	return u.readGrant(job, name, holder), job
}

// A record is what status and list print of a lock.
type record struct {
	grant
	Note  string
	Since time.Time
	Left  int `json:"expires_in_seconds"`
}

func (u user) status(name string) (r record) {
	u.Helper()
	must(u.T, json.Unmarshal([]byte(u.want(0, "status", "--json", name)), &r))
	return r
}

func (u user) list() (records []record) {
	u.Helper()
	must(u.T, json.Unmarshal([]byte(u.want(0, "list", "--json")), &records))
	return records
}

func (u user) wantListed(want ...grant) {
	u.Helper()
	var got []grant
	for _, r := range u.list() {
		got = append(got, r.grant)
	}
	if !slices.Equal(got, want) {
		u.Fatalf("listed %v, want %v", got, want)
	}
}

func (u user) wantExcluded(g grant) {
	u.Helper()
	u.want(exitHeld, "acquire", "-n", "--holder", g.Holder, g.Name)
	u.want(exitHeld, "run", "-n", g.Name, "/bin/sh", "-c", ":")
}

func (u user) wantNextGrant(after grant) {
	u.Helper()
	if next := u.acquire(after.Name, "next"); next.Token <= after.Token {
		u.Errorf("token %d came after %d", next.Token, after.Token)
	}
}

// wantRenewal waits until a lease of ttl seconds has visibly run down, renews it, and checks that it has more time.
func (u user) wantRenewal(g grant, ttl int) {
	u.Helper()
	before := u.status(g.Name).Left
	for ; before > ttl-4; before = u.status(g.Name).Left {
		time.Sleep(200 * time.Millisecond)
	}
	u.want(0, "renew", g.args()...)
	if after := u.status(g.Name).Left; after <= before {
		u.Errorf("the renewal took the lease from %d s to %d s", before, after)
	}
}
