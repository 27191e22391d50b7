package main

import (
	"context"
	"os"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/etcdlock/etcdlock/etcdtest"
)

func TestRunWritesTheBalanceAndReleasesTheLock(t *testing.T) {
	cluster := etcdtest.New(t)
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	if err := run(ctx, cluster.Endpoints()); err != nil {
		t.Fatal(err)
	}
	all, err := cluster.Client().Get(ctx, "/", clientv3.WithPrefix())
	if err != nil {
		t.Fatal(err)
	}
	if len(all.Kvs) != 1 || string(all.Kvs[0].Key) != "/balance/42" || string(all.Kvs[0].Value) != "100" {
		t.Errorf("etcd has %v; want only /balance/42, with the value 100", all.Kvs)
	}
}

func TestReadmePrintsThisProgram(t *testing.T) {
	read := func(path string) string {
		text, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		return string(text)
	}
	_, program, _ := strings.Cut(read("main.go"), "\npackage main\n")
	if !strings.Contains(read("../../README.md"), "```go\npackage main\n"+program+"```\n") {
		t.Error("the README's program differs from main.go; copy main.go there, from its package clause on")
	}
}
