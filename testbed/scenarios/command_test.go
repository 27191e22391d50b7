package scenarios

import (
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// command is the path of the etcdlock command.
var command string

func buildCommand(dir string) error {
	command = filepath.Join(dir, "etcdlock")
	build := exec.Command("go", "build", "-C", "../..", "-buildvcs=false", "-o", command, "./examples/etcdlock")
	if out, err := build.CombinedOutput(); err != nil {
		return fmt.Errorf("%v: %w\n%s", build, err, out)
	}
	return nil
}

// check runs `etcdlock check` with cfg's endpoints and password. It returns the verdict, and all that was printed.
func (b *bed) check(cfg clientv3.Config) (fit bool, findings string) {
	b.Helper()
	const exitUnfit = 1
	cmd := exec.CommandContext(b.ctx, command, "check")
	cmd.Env = []string{"ETCDCTL_ENDPOINTS=" + strings.Join(cfg.Endpoints, ",")}
	if cfg.Username != "" {
		cmd.Env = append(cmd.Env, "ETCDCTL_USER="+cfg.Username+":"+cfg.Password)
	}
	out, err := cmd.CombinedOutput()
	if exit, ok := errors.AsType[*exec.ExitError](err); err != nil && (!ok || exit.ExitCode() != exitUnfit) {
		b.Fatalf("check gave no verdict: %v\n%s", err, out)
	}
	return err == nil, string(out)
}
