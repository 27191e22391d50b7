package recipes

import (
	"context"
	"errors"
	"testing"

	"go.etcd.io/etcd/client/v3/concurrency"
)

// A deploy is how many of the two a host has had.
type deploy int

// start returns the way in which a new host at this deploy takes the test's lock.
func (d deploy) start(t *testing.T) func(context.Context, workFunc) error {
	locks, name := host(t), t.Name()
	session, err := concurrency.NewSession(shared.Client())
	must(t, err)
	t.Cleanup(func() { session.Close() })
	return func(ctx context.Context, work workFunc) error {
		switch d {
		case 1:
			return underBoth(ctx, locks, session, name, work)
		case 2:
			return locks.Do(ctx, name, work)
		}
		mutex := concurrency.NewMutex(session, "/old/"+name)
		if err := mutex.Lock(ctx); err != nil {
			return err
		}
		return errors.Join(work(ctx, 0), mutex.Unlock(ctx))
	}
}

func TestHostsExcludeEachOtherUnlessTwoDeploysApart(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		holder, rival deploy
		excluded      bool
	}{
		"first deploy":        {0, 1, true},
		"between the deploys": {1, 1, true},
		"second deploy":       {1, 2, true},
		"second rolled back":  {2, 1, true},
		"first rolled back":   {1, 0, true},
		"both rolled back":    {2, 0, false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			holder := startVisit(t, c.holder.start(t)).enters()
			rival := startVisit(t, c.rival.start(t))
			if c.excluded {
				rival.waits()
			} else {
				rival.enters()
			}
			holder.leaves()
			rival.enters().leaves()
		})
	}
}

// With the Mutex outside, the first goroutine's Unlock would free it for the second too.
func TestGoroutinesOnOneSessionKeepAnOldHostOut(t *testing.T) {
	t.Parallel()
	both := deploy(1).start(t)
	first := startVisit(t, both).enters()
	second := startVisit(t, both).waits()
	first.leaves()
	second.enters()
	old := startVisit(t, deploy(0).start(t)).waits()
	second.leaves()
	old.enters().leaves()
}
