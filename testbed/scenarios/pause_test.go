package scenarios

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/cluster"
)

// holderEnv makes the test binary a holder. Its value is the URLs of etcd and of the resource.
const holderEnv = "ETCDLOCK_SCENARIO_HOLDER"

func TestHolderFrozenPastItsLeaseCannotWrite(t *testing.T) {
	on(t, currentServers, cluster.Config{Members: 1}, func(b *bed) {
		var fence etcdlock.Fence
		accesses := make(chan string, 8)
		resource := httptest.NewServer(etcdlock.FenceHandler(func(*http.Request) *etcdlock.Fence { return &fence },
			http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { accesses <- r.Method })))
		defer resource.Close()

		self, err := os.Executable()
		b.must(err)
		var output bytes.Buffer
		cmd := exec.Command(self)
		cmd.Env = append(os.Environ(), holderEnv+"="+b.cluster.Endpoints()[0]+" "+resource.URL)
		cmd.Stdout, cmd.Stderr = &output, &output
		goAhead, err := cmd.StdinPipe()
		b.must(err)
		holder, err := cluster.StartProcess(cmd)
		b.must(err)
		defer func() { b.must(holder.Kill()) }()

		select {
		case <-accesses:
		case <-holder.Done():
			b.Fatalf("the holder ended early: %s", &output)
		case <-b.ctx.Done():
			b.Fatal("the holder never read")
		}
		b.must(holder.Freeze())
		began := time.Now()
		rival := b.acquire(b.locks(), "account")
		b.report("Holder process frozen: the rival's wait", "%s", seconds(time.Since(began)))
		// The rival has only read. That alone must shut the old holder out, or its write would be lost to the rival's.
		b.must(access(b.ctx, http.MethodGet, resource.URL, rival.Token()))
		<-accesses

		_, err = io.WriteString(goAhead, "\n")
		b.must(errors.Join(err, holder.Resume()))
		select {
		case <-holder.Done():
		case <-b.ctx.Done():
			b.Fatal("the holder never finished")
		}
		if holder.Err() != nil {
			b.Errorf("the holder: %v: %s", holder.Err(), &output)
		}
		if len(accesses) > 0 {
			b.Errorf("the resource took the old holder's %s", <-accesses)
		}
		b.must(access(b.ctx, http.MethodPut, resource.URL, rival.Token()))
		b.release(rival)
	})
}

// runHolder locks and reads, is frozen while it waits for a line of input, and then does all that it should not.
func runHolder() error {
	ctx, cancel := context.WithTimeout(context.Background(), 3*time.Minute)
	defer cancel()
	endpoint, resource, _ := strings.Cut(os.Getenv(holderEnv), " ")
	etcd, err := clientv3.New(clientv3.Config{Endpoints: []string{endpoint}, Logger: zap.NewNop()})
	if err != nil {
		return err
	}
	defer etcd.Close()
	locks, err := etcdlock.New(etcd, etcdlock.Config{})
	if err != nil {
		return err
	}
	defer locks.Close()
	lock, err := locks.Acquire(ctx, "account")
	if err != nil {
		return err
	}
	if err := access(ctx, http.MethodGet, resource, lock.Token()); err != nil {
		return err
	}

	if _, err := bufio.NewReader(os.Stdin).ReadString('\n'); err != nil {
		return err
	}
	if err := lock.Err(); !errors.Is(err, etcdlock.ErrLost) {
		return errors.Join(errors.New("on waking, Err is not ErrLost"), err)
	}
	if err := access(ctx, http.MethodPut, resource, lock.Token()); !errors.Is(err, etcdlock.ErrStale) {
		return errors.Join(errors.New("the write did not get ErrStale"), err)
	}
	resp, err := etcd.Txn(ctx).If(lock.Cmp()).Then(clientv3.OpPut("balance", "0")).Commit()
	if err != nil || resp.Succeeded {
		return errors.Join(errors.New("Cmp did not refuse the write to etcd"), err)
	}
	if err := lock.Release(ctx); !errors.Is(err, etcdlock.ErrLost) {
		return errors.Join(errors.New("the release did not get ErrLost"), err)
	}
	return nil
}

func access(ctx context.Context, method, url string, token etcdlock.Token) error {
	req, err := http.NewRequestWithContext(ctx, method, url, nil)
	if err != nil {
		return err
	}
	resp, err := etcdlock.SendFenced(nil, req, token)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("%s: %s", method, resp.Status)
	}
	return nil
}
