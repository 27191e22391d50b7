package lease

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/store"
)

// randomAnswers gives each request of each kind a delay and a fault that depend on the seed alone.
func randomAnswers(seed uint64) script {
	faults := []answer{
		{after: never}, {unknown: true}, {err: hedge.ErrNoAnswer, unknown: true}, {err: rpctypes.ErrNoSpace, unknown: true},
		{err: rpctypes.ErrLeaseNotFound}, {keepalive: &store.Keepalive{}}, {state: &store.LeaseState{Known: true, Keys: []string{"/p/0"}}},
	}
	s := script{}
	for i, kind := range []string{"grant", "renew", "lookup", "read", "put", "raise", "delete"} {
		s[kind] = func(r request) (a answer) {
			random := rand.New(rand.NewPCG(seed, uint64(r.n*10+i)))
			if n := random.IntN(3 * len(faults)); n < len(faults) {
				a = faults[n]
			}
			a.after += time.Duration(random.IntN(4)) * 100 * time.Millisecond
			return a
		}
	}
	return s
}

// churn takes and ends locks in every way, for a minute.
func (f *fixture) churn(random *rand.Rand, inUse *sync.Map) {
	for f.now() < time.Minute {
		ctx, cancel := context.WithTimeout(f.t.Context(), time.Duration(1+random.IntN(30))*100*time.Millisecond)
		key, share := fmt.Sprint("/p/", random.IntN(4)), random.IntN(2) == 0
		r, err := f.pool.Reserve(ctx, []string{key}, share)
		if cancel(); err != nil {
			continue
		}
		place := fmt.Sprint(key, " on ", r.ID())
		if _, twice := inUse.LoadOrStore(place, true); twice {
			f.t.Errorf("%s is reserved twice", place)
		}
		_, err = f.tryHold(r)
		time.Sleep(time.Duration(random.IntN(20)) * 100 * time.Millisecond)
		if inUse.Delete(place); err == nil && !share && random.IntN(4) == 0 {
			_ = r.Detach()
		}
		r.Drop(random.Int64N(2)*token, time.Time{})
	}
}

func TestNoMixOfFaultsReservesAKeyTwiceOrLeavesThePoolStuckOrALeaseRenewedForEver(t *testing.T) {
	for seed := range uint64(10) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			onFakeTime(t, func(_ *testing.T, f *fixture) {
				f.follow(randomAnswers(seed))
				var wg sync.WaitGroup
				var inUse sync.Map
				for caller := range uint64(10) {
					wg.Go(func() { f.churn(rand.New(rand.NewPCG(caller, seed)), &inUse) })
				}
				wg.Wait()
				f.follow(nil)
				f.until(f.now() + 11*time.Minute)
				f.wantLeases(0)
				f.hold(f.reserve("/p/0", true))
			})
		})
	}
}
