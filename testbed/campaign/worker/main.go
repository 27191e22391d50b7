// Worker is one process of a campaign, which starts it. It works until a line arrives on its standard input, then says
// "idle" and keeps its Client open, so that anything it still renews stays in sight. It ends with its input.
package main

import (
	"bufio"
	"context"
	"flag"
	"fmt"
	"hash/crc32"
	"io"
	"log"
	"math/rand/v2"
	"net/http"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"
	"go.uber.org/zap"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/campaign/history"
	"github.com/etcdlock/etcdlock/testbed/campaign/resource"
)

// sharedHolder is every worker's default identity: acquisitions must exclude each other even so.
const sharedHolder = "anyone"

type worker struct {
	name       string
	busy, slow []string // the names of the locks
	ttl        time.Duration
	log        *history.Log
	resource   resource.Client
	etcd       *clientv3.Client
	client     atomic.Pointer[etcdlock.Client]
	pulse      pulse
	ids        atomic.Int64
}

func main() {
	var w worker
	flag.StringVar(&w.name, "name", "", "this process's name in the history")
	flag.DurationVar(&w.ttl, "ttl", 0, "of the leases")
	flag.StringVar(&w.resource.URL, "resource", "", "the resource's URL")
	dir := flag.String("dir", "", "the folder of the history")
	endpoints := flag.String("endpoints", "", "etcd's URLs, with commas between")
	busy := flag.String("busy", "", "the locks that change hands often, with commas between")
	slow := flag.String("slow", "", "the locks that are held for long")
	seed := flag.Uint64("seed", 0, "of the workload")
	flag.Parse()

	var err error
	w.resource.Worker, w.busy, w.slow = w.name, strings.Split(*busy, ","), strings.Split(*slow, ",")
	w.log, err = history.Create(*dir, w.name)
	must(err)
	w.etcd, err = clientv3.New(clientv3.Config{
		Endpoints: strings.Split(*endpoints, ","), DialOptions: tap{w.log}.dialOptions(), Logger: zap.NewNop(),
	})
	must(err)
	w.run(*seed<<32|uint64(crc32.ChecksumIEEE([]byte(w.name))), bufio.NewReader(os.Stdin))
}

func (w *worker) run(seed uint64, input *bufio.Reader) {
	const actors = 4
	w.client.Store(w.newClient())
	working, stopWork := context.WithCancel(context.Background())
	alive, stopPulse := context.WithCancel(context.Background())
	var work sync.WaitGroup
	go w.pulse.run(alive)
	start := time.Now()
	rng := func(i uint64) *rand.Rand { return rand.New(rand.NewPCG(seed, i)) }
	for i := range uint64(actors) {
		work.Go(func() { (&actor{worker: w, rng: rng(i), names: w.busy}).run(working, start) })
	}
	work.Go(func() { (&actor{worker: w, rng: rng(actors), names: w.slow}).stay(working) })
	work.Go(func() { w.replaceClients(working, rng(actors+1)) })

	if _, err := input.ReadString('\n'); err != nil {
		log.Fatalf("the campaign has gone: %v", err)
	}
	stopWork()
	work.Wait()
	fmt.Println("idle")
	_, _ = io.Copy(io.Discard, input)

	w.close(w.client.Load())
	stopPulse()
	w.checkGoroutines()
}

func (w *worker) newClient() *etcdlock.Client {
	client, err := etcdlock.New(w.etcd, etcdlock.Config{Holder: sharedHolder, TTL: w.ttl})
	must(err)
	return client
}

// replaceClients closes the Client now and then, under whatever it is doing.
func (w *worker) replaceClients(ctx context.Context, rng *rand.Rand) {
	for sleep(ctx, between(rng, 2*w.ttl, 12*w.ttl)) {
		w.close(w.client.Swap(w.newClient()))
	}
}

func (w *worker) close(client *etcdlock.Client) {
	w.call(context.Background(), history.OpClose, history.Grant{}).end(client.Close())
}

// checkGoroutines looks for the library's goroutines first, as closing the etcd client might end them.
func (w *worker) checkGoroutines() {
	leak := goleak.Find()
	if leak != nil && strings.Contains(leak.Error(), "github.com/etcdlock/etcdlock.") {
		w.bugf("after Close: %v", leak)
	}
	must(w.etcd.Close())
	http.DefaultClient.CloseIdleConnections()
	for deadline := time.Now().Add(10 * time.Second); leak != nil && time.Now().Before(deadline); {
		leak = goleak.Find()
	}
	if leak != nil {
		w.bugf("after closing the etcd client: %v", leak)
	}
}

func (w *worker) newID() string { return fmt.Sprintf("%s-%d", w.name, w.ids.Add(1)) }

func (w *worker) bugf(format string, args ...any) {
	w.log.Add(history.Event{Kind: history.Bug, Detail: fmt.Sprintf(format, args...)})
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// sleep reports whether ctx lasted.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err() == nil
}

func between(rng *rand.Rand, least, most time.Duration) time.Duration {
	return least + time.Duration(rng.Int64N(int64(most-least)))
}
