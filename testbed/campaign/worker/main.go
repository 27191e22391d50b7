// Worker is one process of a campaign, which starts it. It works until a line arrives on its standard input, then says
// "idle" and keeps its Client open. It ends with its input.
package main

import (
	"bufio"
	"context"
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"strings"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"
	"go.uber.org/zap"

	"github.com/etcdlock/etcdlock/testbed/campaign/history"
	"github.com/etcdlock/etcdlock/testbed/campaign/resource"
	"github.com/etcdlock/etcdlock/testbed/campaign/workload"
)

func main() {
	var cfg workload.Config
	flag.StringVar(&cfg.Name, "name", "", "this process's name in the history")
	flag.DurationVar(&cfg.TTL, "ttl", 0, "of the leases")
	flag.Uint64Var(&cfg.Seed, "seed", 0, "of the workload")
	etcd := clientv3.Config{Logger: zap.NewNop(), DialTimeout: time.Second}
	flag.StringVar(&etcd.Username, "user", "", "in etcd, if it has passwords")
	flag.StringVar(&etcd.Password, "password", "", "the user's")
	url := flag.String("resource", "", "the resource's URL")
	dir := flag.String("dir", "", "the folder of the history")
	endpoints := flag.String("endpoints", "", "etcd's URLs, with commas between")
	flag.Parse()

	var err error
	cfg.Resource = resource.Remote(*url)
	cfg.Log, err = history.Create(*dir, cfg.Name)
	must(err)
	etcd.Endpoints, etcd.DialOptions = strings.Split(*endpoints, ","), workload.Tap(cfg.Log, 0)
	// With a password, New logs in, which fails during many faults.
	for cfg.Etcd, err = clientv3.New(etcd); err != nil; cfg.Etcd, err = clientv3.New(etcd) {
		log.Print(err)
		time.Sleep(100 * time.Millisecond)
	}
	work(cfg, bufio.NewReader(os.Stdin))
	checkGoroutines(cfg)
}

func work(cfg workload.Config, input *bufio.Reader) {
	w, err := workload.New(cfg)
	must(err)
	open, closed := context.WithCancel(context.Background())
	var reporting sync.WaitGroup
	reporting.Go(func() { reportStalls(open, cfg) })
	defer reporting.Wait()
	defer closed()
	working, stopWork := context.WithCancel(context.Background())
	go func() {
		if _, err := input.ReadString('\n'); err != nil {
			log.Fatalf("the campaign has gone: %v", err)
		}
		stopWork()
	}()
	w.Run(working)
	fmt.Println("idle")
	_, _ = io.Copy(io.Discard, input)
	w.Close()
}

// reportStalls writes down when a busy machine did not run this process, so that the library is not blamed for the delay.
func reportStalls(ctx context.Context, cfg workload.Config) {
	const beat = 50 * time.Millisecond
	for last := cfg.Log.Now(); ctx.Err() == nil; {
		time.Sleep(beat)
		now := cfg.Log.Now()
		if now.Sub(last) > 4*beat {
			cfg.Log.Add(history.Event{Kind: history.Frozen, Start: last, Detail: cfg.Name})
		}
		last = now
	}
}

// checkGoroutines looks for the library's goroutines first, as closing the etcd client might end them.
func checkGoroutines(cfg workload.Config) {
	bug := func(when string, leak error) {
		cfg.Log.Add(history.Event{Kind: history.Bug, Detail: fmt.Sprint(when, ": ", leak)})
	}
	const library = "github.com/etcdlock/etcdlock"
	leak := goleak.Find()
	if leak != nil && (strings.Contains(leak.Error(), library+".") || strings.Contains(leak.Error(), library+"/internal/")) {
		bug("after Close", leak)
	}
	must(cfg.Etcd.Close())
	http.DefaultClient.CloseIdleConnections()
	for deadline := time.Now().Add(10 * time.Second); leak != nil && time.Now().Before(deadline); {
		leak = goleak.Find()
	}
	if leak != nil {
		bug("after closing the etcd client", leak)
	}
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
