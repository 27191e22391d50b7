package test

// A process that cannot run its renewals loses its locks, and must not blame etcd.

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock"
)

const busyVariable = "ETCDLOCK_TEST_BUSY_HOLDER"

func init() {
	if args, ok := os.LookupEnv(busyVariable); ok {
		fmt.Print(busyHolder(strings.Fields(args)))
		os.Exit(0)
	}
}

// busyHolder works under a lock with 75 busy goroutines on one CPU, and says how that ended.
func busyHolder(args []string) string {
	runtime.GOMAXPROCS(1)
	etcd, err := clientv3.New(clientv3.Config{Endpoints: args[:1]})
	if err != nil {
		return err.Error()
	}
	c, err := etcdlock.New(etcd, etcdlock.Config{Prefix: args[1], TTL: 3 * time.Second})
	if err != nil {
		return err.Error()
	}
	ctx, cancel := context.WithTimeout(context.Background(), soon)
	defer cancel()
	return fmt.Sprint(c.Do(ctx, "x", func(ctx context.Context, _ etcdlock.Token) error {
		done := ctx.Done()
		together(75, func(int) error {
			for !closed(done) { //nolint:revive // It is meant to spin.
			}
			return nil
		})
		return nil
	}))
}

// It is not parallel, since it takes a CPU.
func TestLossInABusyProcessSaysSo(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 2*soon)
	defer cancel()
	self, err := os.Executable()
	noError(t, err)
	holder := exec.CommandContext(ctx, self)
	holder.Env = append(os.Environ(), busyVariable+"="+shared.Endpoints()[0]+" "+newPrefix(), "GORACE=atexit_sleep_ms=0")
	out, err := holder.Output()
	said := string(out)
	if err != nil || !strings.Contains(said, "lock was lost") || !strings.Contains(said, "this process was paused or too busy") ||
		strings.Contains(said, "unavailable") {
		t.Fatalf("the holder ended with %v, and said: %s", err, said)
	}
}
