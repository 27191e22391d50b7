package recipes

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"os"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-co-op/gocron/v2"
	"github.com/pressly/goose/v3"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"go.opentelemetry.io/contrib/instrumentation/google.golang.org/grpc/otelgrpc"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc"

	"github.com/etcdlock/etcdlock"
)

func TestThePageHasTheCodeThatIsTested(t *testing.T) {
	t.Parallel()
	unindented := func(path string) string {
		text, err := os.ReadFile(path)
		must(t, err)
		return regexp.MustCompile(`(?m)^\t+`).ReplaceAllString(string(text), "")
	}
	page, tested := unindented("../../docs/recipes.md"), unindented("recipes_test.go")+unindented("../vault/backend_test.go")
	blocks := regexp.MustCompile("(?s)```go(\n.*?)```").FindAllStringSubmatch(page, -1)
	if len(blocks) == 0 || 2*len(blocks) != strings.Count(page, "```") {
		t.Errorf("found %d blocks of Go among %d fences", len(blocks), strings.Count(page, "```"))
	}
	for _, block := range blocks {
		if !strings.Contains(tested, block[1]) {
			t.Errorf("not tested as printed:%s", block[1])
		}
	}
}

type workFunc = func(context.Context, etcdlock.Token) error

func transfer(
	ctx context.Context, locks *etcdlock.Client, db *sql.DB, fence *etcdlock.SQLFence, from, to string, amount int,
) error {
	first, second := min(from, to), max(from, to) // The database's row locks need an order.
	return locks.DoAll(ctx, []string{from, to}, func(ctx context.Context, token etcdlock.Token) error {
		return inTransaction(ctx, db, func(tx *sql.Tx) error {
			if err := cmp.Or(fence.Check(ctx, tx, first, token), fence.Check(ctx, tx, second, token)); err != nil {
				return err
			}
			return move(ctx, tx, from, to, amount)
		})
	})
}

func stand(ctx context.Context, locks *etcdlock.Client, address string, work workFunc) error {
	for {
		if err := locks.Do(ctx, "leader", work, etcdlock.WithHolder(address)); !errors.Is(err, etcdlock.ErrLost) {
			return err
		}
	}
}

func follow(ctx context.Context, locks *etcdlock.Client, route func(address string)) error {
	for leader, err := range locks.Observe(ctx, "leader") {
		if err == nil {
			route(leader.Holder) // It is empty while nobody leads.
		} else if !errors.Is(err, etcdlock.ErrUnavailable) {
			return err
		}
	}
	return nil
}

func leadAndDrain(ctx context.Context, locks *etcdlock.Client, serve func(context.Context, etcdlock.Token), drain workFunc) error {
	defer locks.Close()
	return locks.Do(ctx, "leader", func(ctx context.Context, token etcdlock.Token) error {
		serve(ctx, token) // It returns when ctx ends.
		ctx, cancel := context.WithTimeout(etcdlock.LockContext(ctx), 20*time.Second)
		defer cancel()
		return drain(ctx, token)
	})
}

func share(
	ctx context.Context, locks *etcdlock.Client, self string, partitions []string, interval time.Duration, workOn func(string) workFunc,
) error {
	return locks.Do(ctx, "workers/"+self, func(ctx context.Context, _ etcdlock.Token) error {
		var running sync.WaitGroup
		defer running.Wait()
		ctx, quit := context.WithCancelCause(ctx)
		defer quit(nil)
		stops := map[string]context.CancelFunc{}
		for tick := time.Tick(interval); ctx.Err() == nil; {
			var workers []string // Every worker lists them in the same order.
			for worker, err := range locks.ListPrefix(ctx, "workers/") {
				if workers = append(workers, worker.Name); err != nil {
					workers = nil // Change nothing in an outage.
				}
			}
			for i := 0; i < len(partitions) && workers != nil; i++ {
				name, mine := partitions[i], workers[i%len(workers)] == "workers/"+self
				if stop := stops[name]; !mine && stop != nil {
					stop()
					delete(stops, name)
				} else if mine && stop == nil {
					ctx, stop := context.WithCancel(ctx)
					stops[name] = stop
					running.Go(func() {
						if err := locks.Do(ctx, name, workOn(name)); ctx.Err() == nil {
							quit(err)
						}
					})
				}
			}
			select {
			case <-tick:
			case <-ctx.Done():
			}
		}
		return context.Cause(ctx)
	})
}

func threeAtATime(ctx context.Context, locks *etcdlock.Client, export func(context.Context, string, etcdlock.Token) error) error {
	slots := []string{"export/0", "export/1", "export/2"}
	return locks.DoAny(ctx, slots, func(ctx context.Context, slot etcdlock.Grant) error {
		return export(ctx, slot.Name, slot.Token)
	})
}

var seats = []string{"catalog/0", "catalog/1", "catalog/2", "catalog/3"}

func read(ctx context.Context, locks *etcdlock.Client, work func(context.Context, etcdlock.Grant) error) error {
	gate, err := locks.Acquire(ctx, "catalog/gate")
	if err != nil {
		return err
	}
	defer func() { _ = gate.Release(ctx) }()
	return locks.DoAny(ctx, seats, func(ctx context.Context, seat etcdlock.Grant) error {
		_ = gate.Release(ctx) // The Client retries a release that fails.
		return work(ctx, seat)
	})
}

func write(ctx context.Context, locks *etcdlock.Client, work func(context.Context, etcdlock.Token) error) error {
	return locks.Do(ctx, "catalog/gate", func(ctx context.Context, _ etcdlock.Token) error {
		return locks.DoAll(ctx, seats, work)
	})
}

//nolint:errcheck,unparam // As printed.
func tryLock(ctx context.Context, locks *etcdlock.Client, name, owner string, ttl time.Duration) (etcdlock.Grant, error) {
	lock, err := locks.TryAcquire(ctx, name, etcdlock.WithHolder(owner), etcdlock.WithTTL(ttl))
	if err != nil {
		return etcdlock.Grant{}, err
	}
	defer lock.Release(ctx) // This does nothing once Detach has succeeded.
	if _, err := lock.Detach(); err != nil {
		return etcdlock.Grant{}, err
	}
	return lock.Grant(), nil // Detach has changed the token.
}

func unlock(ctx context.Context, locks *etcdlock.Client, name, owner string) error {
	record, err := locks.Inspect(ctx, name)
	if err != nil {
		return err
	}
	return locks.Release(ctx, etcdlock.Grant{Name: name, Holder: owner, Token: record.Grant.Token})
}

type locker struct {
	locks *etcdlock.Client
	turns sync.Map // from a name to its *turn
}

type turn struct {
	lock atomic.Pointer[etcdlock.Lock]
	over chan struct{}
}

func (l *locker) Lock(ctx context.Context, name string) error {
	mine := &turn{over: make(chan struct{})}
	for {
		earlier, taken := l.turns.LoadOrStore(name, mine)
		if !taken {
			break
		}
		select {
		case <-earlier.(*turn).over:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	lock, err := l.locks.Acquire(ctx, name)
	if err != nil {
		l.turns.Delete(name)
		close(mine.over)
		return err
	}
	mine.lock.Store(lock)
	return nil
}

func (l *locker) Unlock(ctx context.Context, name string) error {
	if current, ok := l.turns.Load(name); ok {
		if lock := current.(*turn).lock.Swap(nil); lock != nil {
			defer close(current.(*turn).over)
			defer l.turns.Delete(name)
			return lock.Release(ctx)
		}
	}
	return etcdlock.ErrNotHeld
}

func hourly(scheduler gocron.Scheduler, locks *etcdlock.Client, margin time.Duration, work workFunc) error {
	_, err := scheduler.NewJob(gocron.CronJob("0 * * * *", false), gocron.NewTask(func(ctx context.Context) error {
		err := locks.Do(ctx, "report", work, etcdlock.WithMaxWait(0), etcdlock.WithMinHold(margin))
		if errors.Is(err, etcdlock.ErrHeld) {
			return nil // Another host has this tick.
		}
		return err
	}))
	return err
}

func migrate(ctx context.Context, locks *etcdlock.Client, provider *goose.Provider) error {
	return locks.Do(ctx, "migrations", func(ctx context.Context, _ etcdlock.Token) error {
		_, err := provider.Up(ctx)
		return err
	})
}

func retry(ctx context.Context, locks *etcdlock.Client, name string, work workFunc) error {
	for {
		err := locks.Do(ctx, name, work)
		if interrupted, ok := errors.AsType[*etcdlock.InterruptedError](err); !ok {
			return err
		} else if interrupted.Work == nil {
			return nil // The work had finished.
		}
	}
}

func measure(registry prometheus.Registerer, locks *etcdlock.Client) {
	metrics := promauto.With(registry)
	metrics.NewGaugeFunc(prometheus.GaugeOpts{Name: "etcdlock_held"},
		func() float64 { return float64(locks.Stats().Held) })
	metrics.NewGaugeFunc(prometheus.GaugeOpts{Name: "etcdlock_waiting"},
		func() float64 { return float64(locks.Stats().Waiting) })
	metrics.NewCounterFunc(prometheus.CounterOpts{Name: "etcdlock_lost_total"},
		func() float64 { return float64(locks.Stats().Lost) })
}

func traceRequests(cfg *clientv3.Config) {
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithStatsHandler(otelgrpc.NewClientHandler()))
}

func traced(ctx context.Context, locks *etcdlock.Client, tracer trace.Tracer, name string, work workFunc) error {
	ctx, span := tracer.Start(ctx, "lock", trace.WithAttributes(attribute.String("name", name)))
	defer span.End()
	return locks.Do(ctx, name, func(ctx context.Context, token etcdlock.Token) error {
		span.AddEvent("granted", trace.WithAttributes(attribute.Int64("token", int64(token))))
		return work(ctx, token)
	})
}

//nolint:errcheck // As printed.
func underBoth(ctx context.Context, locks *etcdlock.Client, session *concurrency.Session, name string, work workFunc) error {
	return locks.Do(ctx, name, func(ctx context.Context, token etcdlock.Token) error {
		mutex := concurrency.NewMutex(session, "/old/"+name)
		if err := mutex.Lock(ctx); err != nil {
			return err
		}
		defer mutex.Unlock(session.Ctx())
		return work(ctx, token)
	})
}
