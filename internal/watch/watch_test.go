package watch_test

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"

	"github.com/etcdlock/etcdlock/internal/faketime"
	"github.com/etcdlock/etcdlock/internal/task"
	"github.com/etcdlock/etcdlock/internal/watch"
)

const (
	quiet, wide  = "quiet", "from..end"
	createdAt    = 10 // the revision at which every watch begins
	strayCluster = 666
)

// A fixture is a Hub, and the Watcher that it asks.
type fixture struct {
	clientv3.Watcher
	t    *testing.T
	etcd *clientv3.Client
	hub  *watch.Hub

	mu       sync.Mutex
	open     map[string]chan clientv3.WatchResponse
	streams  []metadata.MD // of each watch that was asked for
	times    []time.Time   // of the same
	progress int
	creating time.Duration
	failure  *clientv3.WatchResponse // if set, the first answer to each watch
	heard    map[string]int
	revision int64 // that a read finds
	outage   error // of a read
	keepsUp  bool  // a request for progress is answered
}

func onFakeTime(t *testing.T, test func(*testing.T, *fixture)) {
	t.Helper()
	faketime.Test(t, func(t *testing.T) {
		life, end := context.WithCancel(context.Background())
		f, tasks := &fixture{t: t, open: map[string]chan clientv3.WatchResponse{}, heard: map[string]int{}}, new(task.Group)
		f.etcd = &clientv3.Client{Watcher: f}
		f.hub = watch.NewHub(watch.Config{
			Etcd: f.etcd, From: "from", End: "end", Quiet: quiet, Life: life, Tasks: tasks,
			Revision: func(context.Context) (revision int64, err error) {
				f.with(func() { revision, err = f.revision, f.outage })
				return revision, err
			},
			Check: func(header *pb.ResponseHeader) error {
				if header.ClusterId == strayCluster {
					return rpctypes.ErrNoLeader
				}
				return nil
			},
		})
		defer func() {
			end()
			closed := time.Now()
			if tasks.Wait(); time.Since(closed) > 0 || len(f.watched()) > 0 {
				t.Errorf("closing took %v, and left watches on %v", time.Since(closed), f.watched())
			}
		}()
		test(t, f)
	})
}

func (f *fixture) Watch(ctx context.Context, key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	op := clientv3.OpGet(key, opts...)
	if op.Rev() != 0 {
		f.t.Errorf("a watch from revision %d makes etcd read its history", op.Rev())
	}
	if end := op.RangeBytes(); len(end) > 0 {
		key += ".." + string(end)
	}
	md, _ := metadata.FromOutgoingContext(ctx)
	responses, first := make(chan clientv3.WatchResponse, 1), withHeader(&clientv3.WatchResponse{Created: true}, "revision", createdAt)
	var creating time.Duration
	f.with(func() { f.streams, f.times, creating = append(f.streams, md), append(f.times, time.Now()), f.creating })
	if !task.Sleep(ctx, creating) {
		close(responses)
		return responses
	}
	f.with(func() {
		if f.open[key] = responses; f.failure != nil {
			first = f.failure
		}
	})
	responses <- *first
	context.AfterFunc(ctx, func() {
		f.with(func() {
			if f.open[key] == responses {
				delete(f.open, key)
			}
		})
		close(responses)
	})
	return responses
}

func (f *fixture) RequestProgress(ctx context.Context) error {
	md, _ := metadata.FromOutgoingContext(ctx)
	f.with(func() {
		if f.progress++; fmt.Sprint(md) != fmt.Sprint(f.streams[len(f.streams)-1]) {
			f.t.Errorf("progress was asked for on another stream: %v", md)
		}
		if f.keepsUp {
			select {
			case f.open[quiet] <- *withHeader(&clientv3.WatchResponse{}, "revision", int(f.revision)):
			default:
			}
		}
	})
	return nil
}

func (f *fixture) with(do func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	do()
}

func (f *fixture) watched() (keys []string) {
	synctest.Wait()
	f.with(func() {
		for key := range f.open {
			keys = append(keys, key)
		}
	})
	slices.Sort(keys)
	return keys
}

func (f *fixture) wantWatched(want ...string) {
	f.t.Helper()
	if got := f.watched(); !slices.Equal(got, want) {
		f.t.Fatalf("watches %v; want %v", got, want)
	}
}

// subscribe counts what is heard under the name key@after.
func (f *fixture) subscribe(key string, after int64) (stop func()) {
	defer synctest.Wait()
	return f.hub.Subscribe(key, after, f.counter(key, after))
}

func (f *fixture) counter(key string, after int64) func(bool) {
	return func(bool) { f.with(func() { f.heard[fmt.Sprint(key, "@", after)]++ }) }
}

func (f *fixture) timesHeard(name string) (n int) {
	synctest.Wait()
	f.with(func() { n = f.heard[name] })
	return n
}

func (f *fixture) wantHeard(name string, want int) {
	f.t.Helper()
	if got := f.timesHeard(name); got != want {
		f.t.Fatalf("%s was told %d times; want %d", name, got, want)
	}
}

func (f *fixture) send(on string, resp *clientv3.WatchResponse) {
	var responses chan clientv3.WatchResponse
	if f.with(func() { responses = f.open[on] }); responses == nil {
		f.t.Fatalf("there is no watch on %s", on)
	}
	responses <- *resp
	synctest.Wait()
}

func change(kind mvccpb.Event_EventType, key string, revision int64) *clientv3.WatchResponse {
	return &clientv3.WatchResponse{Events: []*clientv3.Event{{Type: kind, Kv: &mvccpb.KeyValue{Key: []byte(key), ModRevision: revision}}}}
}

func fromStray(resp *clientv3.WatchResponse) *clientv3.WatchResponse {
	return withHeader(resp, "cluster_id", strayCluster)
}

// withHeader goes through JSON, since the header is a value up to the 3.6 client, and a pointer from 3.7.
func withHeader(resp *clientv3.WatchResponse, field string, value int) *clientv3.WatchResponse {
	if err := json.Unmarshal(fmt.Appendf(nil, `{"Header":{%q:%d}}`, field, value), resp); err != nil {
		panic(err)
	}
	return resp
}

func TestClientWithFewKeysWatchesThoseAloneAndTellsEachSubscriberOfLaterChanges(t *testing.T) {
	onFakeTime(t, func(_ *testing.T, f *fixture) {
		f.wantWatched()
		stop := f.subscribe("a", 10)
		f.subscribe("a", 11)
		stopB := f.subscribe("b", 10)
		f.wantWatched("a", "b", quiet)
		f.send("a", change(clientv3.EventTypeDelete, "a", 11))
		f.send("a", change(clientv3.EventTypePut, "a", 12))
		stop()
		f.send("a", change(clientv3.EventTypeDelete, "a", 13))
		f.wantHeard("a@10", 2)
		f.wantHeard("a@11", 2)
		f.wantHeard("b@10", 0)
		stopB()
		f.wantWatched("a", quiet)
	})
}

func TestSubscriberIsToldOfAGapExactlyWhenAChangeMayHaveGoneBy(t *testing.T) {
	onFakeTime(t, func(_ *testing.T, f *fixture) {
		f.subscribe("a", 9)
		f.wantHeard("a@9", 1)
		f.send("a", change(clientv3.EventTypeDelete, "a", 12))
		f.subscribe("a", 11)
		f.subscribe("a", 12)
		f.wantHeard("a@11", 1)
		f.wantHeard("a@12", 0)

		f.with(func() { f.failure = &clientv3.WatchResponse{Created: true} }) // A proxy leaves the revision out.
		f.subscribe("b", 99)
		f.wantHeard("b@99", 1)
	})
}

func TestOver128KeysShareOneWatchUntilHalfHaveGone(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		var stops []func()
		for i := range 1000 {
			if i == 128 && (len(f.watched()) != 129 || slices.Contains(f.watched(), wide)) {
				t.Fatalf("128 keys have the watches %v", f.watched())
			}
			stops = append(stops, f.subscribe(fmt.Sprint("k", i), 9))
		}
		if n := len(f.watched()); n > 130 {
			t.Fatalf("%d watches", n)
		}
		f.send(wide, change(clientv3.EventTypeDelete, "k999", 11))
		f.send(wide, change(clientv3.EventTypeDelete, "another's", 12))
		f.wantHeard("k128@9", 1)
		f.wantHeard("k999@9", 2)

		for _, stop := range stops[:1000-65] {
			stop()
		}
		time.Sleep(time.Minute)
		f.wantWatched(wide, quiet)
		stops[1000-65]()
		time.Sleep(2 * time.Second)
		f.wantWatched(wide, quiet)
		if time.Sleep(3 * time.Second); len(f.watched()) != 65 || slices.Contains(f.watched(), wide) {
			t.Fatalf("64 keys have the watches %v", f.watched())
		}
		f.wantHeard("k998@9", 2) // The switch may have missed a change.
	})
}

func TestFailedStreamIsReplacedAtOnceAndItsSubscribersAreToldOfTheGap(t *testing.T) {
	for name, failure := range map[string]*clientv3.WatchResponse{
		"compacted": {CompactRevision: 12}, "a stray cluster": fromStray(change(clientv3.EventTypeDelete, "a", 11)),
	} {
		t.Run(name, func(t *testing.T) {
			onFakeTime(t, func(t *testing.T, f *fixture) {
				f.subscribe("a", 9)
				f.subscribe("b", 9)
				f.send("a", failure)
				time.Sleep(20 * time.Millisecond)
				f.wantWatched("a", "b", quiet)
				f.wantHeard("a@9", 2)
				f.wantHeard("b@9", 2)
				f.with(func() {
					if first := fmt.Sprint(f.streams[0]); first == fmt.Sprint(f.streams[len(f.streams)-1]) {
						t.Errorf("both streams are %s, and so one to the etcd client", first)
					}
				})
			})
		})
	}
}

func TestWatchIsBackSoonAfterAnOutageButARefusalIsSeldomRepeated(t *testing.T) {
	for name, c := range map[string]struct {
		failure     *clientv3.WatchResponse
		least, most time.Duration
	}{
		"an outage": {fromStray(&clientv3.WatchResponse{}), 200 * time.Millisecond, 600 * time.Millisecond},
		"a refusal": {&clientv3.WatchResponse{Canceled: true}, 1500 * time.Millisecond, 4500 * time.Millisecond},
	} {
		t.Run(name, func(t *testing.T) {
			onFakeTime(t, func(t *testing.T, f *fixture) {
				f.failure = c.failure
				f.subscribe("a", 10)
				time.Sleep(time.Minute)
				f.with(func() {
					f.failure = nil
					for i := 10; i < len(f.times); i++ {
						if pause := f.times[i].Sub(f.times[i-1]); pause < c.least || pause > c.most {
							t.Errorf("pause %d is %v", i, pause)
						}
					}
				})
				time.Sleep(c.most)
				f.wantWatched("a", quiet)

				time.Sleep(time.Minute) // The next failure starts afresh.
				f.send("a", c.failure)
				time.Sleep(20 * time.Millisecond)
				f.wantWatched("a", quiet)
			})
		})
	}
}

func TestStreamAsksForProgressEachSecondAndOutlastsItsLastSubscriberByAFew(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		stop := f.subscribe("a", 10)
		time.Sleep(10500 * time.Millisecond)
		f.with(func() {
			if f.progress != 10 {
				t.Errorf("asked %d times", f.progress)
			}
		})
		stop()
		time.Sleep(3 * time.Second)
		f.wantWatched(quiet)
		time.Sleep(time.Second)
		f.wantWatched()
		f.with(func() { f.progress, f.times = 0, nil })
		time.Sleep(time.Hour)
		f.with(func() {
			if f.progress+len(f.times) > 0 {
				t.Error("an idle Hub is not silent")
			}
		})
		f.subscribe("b", 10)
		f.wantWatched("b", quiet)
	})
}

func TestUnwantedWatchIsGivenASecondToBeCreated(t *testing.T) {
	for creating, want := range map[time.Duration][]string{900 * time.Millisecond: {quiet}, 1100 * time.Millisecond: nil} {
		onFakeTime(t, func(_ *testing.T, f *fixture) {
			f.creating = creating
			f.subscribe("a", 10)()
			time.Sleep(2500 * time.Millisecond)
			f.wantWatched(want...) // Only a watch that was created is followed by the quiet one.
		})
	}
}

func TestStreamRequiresALeaderUnlessItLogsIn(t *testing.T) {
	for user, want := range map[string]int{"": 1, "root": 0} {
		onFakeTime(t, func(t *testing.T, f *fixture) {
			f.etcd.Username = user
			f.subscribe("a", 10)
			if md := f.streams[0]; len(md.Get(rpctypes.MetadataRequireLeaderKey)) != want {
				t.Fatalf("user %q has the stream %v", user, md)
			}
		})
	}
}

func TestFollowersReadOnlyWhileTheWatchLagsOrEtcdFails(t *testing.T) {
	for name, c := range map[string]struct {
		keepsUp bool
		step    int64
		outage  error
		told    bool
	}{
		"a busy etcd": {keepsUp: true, step: 1}, "a silent watch on a quiet etcd": {},
		"a silent watch": {step: 1, told: true}, "an outage": {keepsUp: true, outage: rpctypes.ErrNoLeader, told: true},
		"a rewound etcd": {keepsUp: true, step: -1, told: true},
	} {
		t.Run(name, func(t *testing.T) {
			onFakeTime(t, func(t *testing.T, f *fixture) {
				f.revision, f.keepsUp, f.outage = 1000, c.keepsUp, c.outage
				f.hub.Follow("a", 1000, f.counter("a", 1000))
				f.subscribe("held", 1000)
				for range 200 {
					time.Sleep(100 * time.Millisecond)
					f.with(func() { f.revision += c.step })
				}
				if n := f.timesHeard("a@1000"); c.told && (n < 14 || n > 45) || !c.told && n > 0 {
					t.Errorf("it was told %d times in 20 s", n)
				}
				f.wantHeard("held@1000", 0)
			})
		})
	}
}

func TestFollowerOfASilentWatchIsToldWithinASecondAndAQuarter(t *testing.T) {
	onFakeTime(t, func(_ *testing.T, f *fixture) {
		f.revision = 1000
		f.hub.Follow("a", 1000, f.counter("a", 1000))
		for i := range 200 {
			time.Sleep(time.Duration(i) * 7 * time.Millisecond) // So that changes meet each phase of the check.
			f.with(func() { f.revision++ })
			time.Sleep(1250 * time.Millisecond)
			f.wantHeard("a@1000", i+1)
		}
	})
}

func TestFollowerThatJoinsASilentWatchLateIsToldOfWhatTheOthersHaveHeard(t *testing.T) {
	onFakeTime(t, func(_ *testing.T, f *fixture) {
		f.revision = 1001
		f.hub.Follow("a", 1000, f.counter("a", 1000))
		time.Sleep(2 * time.Second)
		f.wantHeard("a@1000", 1)
		f.hub.Follow("b", 1000, f.counter("b", 1000))
		f.hub.Follow("b", 1001, f.counter("b", 1001))
		time.Sleep(2 * time.Second)
		f.wantHeard("b@1000", 1)
		f.wantHeard("b@1001", 0)
	})
}

func TestStreamThatLogsInIsKeptForTenMinutes(t *testing.T) {
	onFakeTime(t, func(_ *testing.T, f *fixture) {
		f.etcd.Username = "root"
		f.subscribe("a", 10)()
		time.Sleep(9 * time.Minute)
		f.wantWatched(quiet)
		time.Sleep(2 * time.Minute)
		f.wantWatched()
	})
}
