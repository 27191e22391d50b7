package workload

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

var errWork = errors.New("the work's own error")

// A job is one call of Do, DoAll or DoAny.
type job struct {
	*actor
	wish   wish
	client *client
	call   *call // the acquisition, and then the release
	giveUp *time.Timer

	grants []history.Grant // nil until the work starts
	cause  error           // of the work's context, as the work returned
	result error           // of the work
}

func (a *actor) do(c *client, w wish) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	j := &job{actor: a, wish: w, client: c, call: a.begin(ctx, w.Event), giveUp: time.AfterFunc(w.timeout, cancel)}
	defer j.giveUp.Stop()
	all := func(held context.Context, token etcdlock.Token) error {
		return j.work(held, token, slices.Compact(slices.Sorted(slices.Values(w.Names)))...)
	}
	var err error
	switch w.Op {
	case history.OpDoAll:
		err = c.DoAll(ctx, w.Names, all, w.options()...)
	case history.OpDoAny:
		err = c.DoAny(ctx, w.Names, func(held context.Context, g etcdlock.Grant) error {
			if !slices.Contains(w.Names, g.Name) || g.Holder != w.Grant.Holder {
				a.bugf("DoAny of %v for %s gave %v", w.Names, w.Grant.Holder, g)
			}
			return j.work(held, g.Token, g.Name)
		}, w.options()...)
	default:
		err = c.Do(ctx, w.Names[0], all, w.options()...)
	}
	if j.grants != nil {
		err = j.checkResult(err)
		c.events.released(j.grants...)
	} else if err == nil {
		a.bugf("%s of %v succeeded without its work", w.Op, w.Names)
	}
	j.call.end(err)
}

func (j *job) work(held context.Context, token etcdlock.Token, names ...string) error {
	j.giveUp.Stop()
	j.client.granted.Add(int64(len(names)))
	for _, name := range names {
		j.grants = append(j.grants, history.Grant{Name: name, Holder: j.wish.Grant.Holder, Token: token})
	}
	j.call.ret.Grant = j.grants[0]
	j.call.end(nil)
	p := j.pause()
	p.length = cmp.Or(j.wish.hold, p.length)
	j.update(p, func() {
		if asked := j.log.Now(); held.Err() == nil {
			for _, g := range j.grants {
				j.log.Add(history.Event{Kind: history.Belief, Grant: g, Start: asked})
			}
		}
	}, j.grants...)
	j.finished = j.grants[j.rng.IntN(len(j.grants))]
	if j.rng.IntN(4) == 0 {
		j.compare(j.client, j.finished)
	}
	if j.rng.IntN(4) == 0 {
		j.result = errors.Join(errWork, held.Err())
	}
	if held.Err() != nil {
		j.cause = context.Cause(held)
	}
	j.call = j.begin(j.call.ctx, history.Event{Op: history.OpDoEnd, Names: names, Grant: j.grants[0]})
	return j.result
}

// checkResult holds the call's error against what its work saw and returned, and returns what it says of the lock.
func (j *job) checkResult(err error) error {
	interrupted, is := errors.AsType[*etcdlock.InterruptedError](err)
	switch {
	case j.result != nil && !errors.Is(err, errWork):
		j.bugf("%s of %v dropped its work's error: %v", j.wish.Op, j.grants, err)
	case errors.Is(j.cause, etcdlock.ErrLost) && (!is || !errors.Is(err, etcdlock.ErrLost)):
		j.bugf("%s kept quiet about the loss of %v: %v", j.wish.Op, j.grants, err)
	case is && (interrupted.Work == nil) != (j.result == nil):
		j.bugf("the work of %v returned %v, and InterruptedError.Work is %v", j.grants, j.result, interrupted.Work)
	case is && errors.Is(err, context.Canceled) && j.call.ctx.Err() == nil:
		j.bugf("%v matches context.Canceled, though the caller's context had not ended", err)
	}
	switch {
	case is:
		return interrupted.Cause
	case j.result != nil:
		return nil
	}
	return err
}
