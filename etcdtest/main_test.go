package etcdtest_test

import (
	"context"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// moment is how long a test gives to something that must not happen.
const moment = 200 * time.Millisecond

func within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

func patient(t *testing.T) context.Context { return within(t, 30*time.Second) }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func put(t *testing.T, etcd *clientv3.Client, key, value string, opts ...clientv3.OpOption) {
	t.Helper()
	_, err := etcd.Put(patient(t), key, value, opts...)
	check(t, err)
}

// putAsync returns the channel on which the outcome will come.
func putAsync(ctx context.Context, etcd *clientv3.Client, key, value string) <-chan error {
	done := make(chan error, 1)
	go func() {
		_, err := etcd.Put(ctx, key, value)
		done <- err
	}()
	return done
}

func putLeased(t *testing.T, etcd *clientv3.Client, key string) clientv3.LeaseID {
	t.Helper()
	lease, err := etcd.Grant(patient(t), 600)
	check(t, err)
	put(t, etcd, key, "leased", clientv3.WithLease(lease.ID))
	return lease.ID
}

// wantValue takes "" to mean that the key is absent.
func wantValue(t *testing.T, etcd *clientv3.Client, key, want string) {
	t.Helper()
	resp, err := etcd.Get(patient(t), key)
	check(t, err)
	got := ""
	if len(resp.Kvs) > 0 {
		got = string(resp.Kvs[0].Value)
	}
	if got != want {
		t.Fatalf("key %q is %.40q; want %.40q", key, got, want)
	}
}
