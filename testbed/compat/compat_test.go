package compat

import (
	"bufio"
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/etcdlock/etcdlock/testbed/cluster"
)

//go:embed released
var released string

const (
	repository = "../.."
	exitHeld   = 75
	exitLost   = 76
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func runIn(t *testing.T, dir, program string, args ...string) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), program, args...)
	cmd.Dir = dir
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v: %v\n%s", cmd, err, out)
	}
}

func checkOut(t *testing.T, commit string) string {
	t.Helper()
	dir := t.TempDir()
	runIn(t, repository, "git", "archive", "--output", filepath.Join(dir, "source.tar"), commit)
	runIn(t, dir, "tar", "-xf", "source.tar")
	return dir
}

func build(t *testing.T, source string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "etcdlock")
	runIn(t, source, "go", "build", "-buildvcs=false", "-o", path, "./examples/etcdlock")
	return path
}

// A user runs one version of the command, under a prefix of the test's own.
type user struct {
	*testing.T
	program, endpoint string
}

func (u user) command(verb string, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(u.Context(), time.Minute)
	u.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, u.program, append([]string{verb, "--prefix", "/" + u.Name()}, args...)...)
	cmd.Env, cmd.Stderr = []string{"ETCDCTL_ENDPOINTS=" + u.endpoint}, u.Output()
	return cmd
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

func (u user) acquire(name, holder string) grant {
	u.Helper()
	return u.grant(name, holder, u.want(0, "acquire", "-w", "30", "--ttl", "60", "--holder", holder, name))
}

// run starts a job under the lock. The job ends when finish is called, and wait returns the exit code.
func (u user) run(name, holder string) (g grant, finish func(), wait func() int) {
	u.Helper()
	cmd := u.command("run", "--holder", holder, name, "/bin/sh", "-c", `echo "$ETCDLOCK_TOKEN"; read -r _; exit 0`)
	stdin, err := cmd.StdinPipe()
	must(u.T, err)
	stdout, err := cmd.StdoutPipe()
	must(u.T, err)
	must(u.T, cmd.Start())
	u.Cleanup(func() { _ = cmd.Wait() }) // after a failure, the end of the test's context has killed it
	token, err := bufio.NewReader(stdout).ReadString('\n')
	must(u.T, err)
	return u.grant(name, holder, token), func() { stdin.Close() }, func() int { return exitCode(u.T, cmd.Wait()) }
}

func (u user) wantListed(want ...grant) {
	u.Helper()
	var got []grant
	must(u.T, json.Unmarshal([]byte(u.want(0, "list", "--json")), &got))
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

func (u user) secondsLeft(name string) int {
	u.Helper()
	var status struct {
		Left int `json:"expires_in_seconds"`
	}
	must(u.T, json.Unmarshal([]byte(u.want(0, "status", "--json", name)), &status))
	return status.Left
}

func TestEachVersionHonoursTheOthersGrants(t *testing.T) {
	old, today := build(t, checkOut(t, strings.TrimSpace(released))), build(t, repository)
	c, err := cluster.Start(t.Context(), cluster.Config{Members: 1})
	must(t, err)
	t.Cleanup(func() { must(t, c.Close()) })
	for direction, programs := range map[string][2]string{"released first": {old, today}, "today first": {today, old}} {
		for name, test := range map[string]func(owner, other user){
			"detached": detachedGrant, "running": runningJob, "taken away": jobLosesItsLock,
		} {
			t.Run(direction+"/"+name, func(t *testing.T) {
				t.Parallel()
				test(user{t, programs[0], c.Endpoints()[0]}, user{t, programs[1], c.Endpoints()[0]})
			})
		}
	}
}

func detachedGrant(owner, other user) {
	g, neighbour := owner.acquire("account/42", "Zoë at web1"), owner.acquire("backup", "web2")
	other.wantExcluded(g)
	other.wantListed(g, neighbour)

	before := other.secondsLeft(g.Name)
	for ; before > 56; before = other.secondsLeft(g.Name) {
		time.Sleep(200 * time.Millisecond)
	}
	stale := grant{g.Name, g.Holder, g.Token + 1}
	other.want(exitLost, "renew", stale.args()...)
	other.want(0, "renew", g.args()...)
	if after := owner.secondsLeft(g.Name); after <= before {
		other.Errorf("the renewal took the lease from %d s to %d s", before, after)
	}

	other.want(exitLost, "release", stale.args()...)
	other.want(0, "release", g.args()...)
	owner.want(exitLost, "renew", g.args()...)
	owner.wantListed(neighbour)
	other.wantNextGrant(g)
}

func runningJob(owner, other user) {
	g, finish, wait := owner.run("deploy", "web1")
	other.wantExcluded(g)
	other.wantListed(g)
	other.want(0, "renew", g.args()...)
	finish()
	if code := wait(); code != 0 {
		owner.Errorf("the job ended with %d", code)
	}
	other.wantListed()
	other.wantNextGrant(g)
}

func jobLosesItsLock(owner, other user) {
	g, _, wait := owner.run("deploy", "web1")
	other.want(0, "release", g.args()...)
	other.wantNextGrant(g)
	if code := wait(); code != exitLost {
		owner.Errorf("the job ended with %d, want %d", code, exitLost)
	}
}
