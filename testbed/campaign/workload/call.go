package workload

import (
	"context"
	"errors"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

// A call is one that is in the history, and has yet to return.
type call struct {
	w   *Worker
	ctx context.Context
	op  history.Op
	at  history.Time
	ret history.Event
}

func (w *Worker) call(ctx context.Context, op history.Op, g history.Grant) *call {
	return w.begin(ctx, history.Event{Op: op, Grant: g})
}

func (w *Worker) begin(ctx context.Context, e history.Event) *call {
	e.Kind, e.ID = history.Call, w.newID()
	w.log.Add(e)
	return &call{w, ctx, e.Op, w.log.Now(), history.Event{Kind: history.Return, ID: e.ID, Op: e.Op}}
}

// end records the result, and reports whether the call succeeded.
func (c *call) end(err error) bool {
	held, refused := errors.AsType[*etcdlock.HeldError](err)
	c.ret.Outcome, c.ret.Cancelled = history.Unknown, c.ctx.Err() != nil || errors.Is(err, etcdlock.ErrClosed)
	switch {
	case err == nil:
		c.ret.Outcome = history.OK
	case outOfTime(err) && c.ctx.Err() == nil:
		c.w.bugf("%s failed with a context's error, though its own had not ended: %v", c.op, err)
	case refused && c.op.Acquires():
		c.ret.Outcome = history.Held
		c.ret.Grant = history.Grant{Name: held.Name, Holder: held.Holder, Token: held.Token}
	case errors.Is(err, etcdlock.ErrNotHeld) && c.op == history.OpInspect:
		c.ret.Outcome = history.Free
	case errors.Is(err, etcdlock.ErrLost) && !c.op.Acquires():
		c.ret.Outcome = history.Lost
	case outOfTime(err), errors.Is(err, etcdlock.ErrUnavailable), errors.Is(err, etcdlock.ErrClosed):
	case errors.Is(err, rpctypes.ErrNoSpace) && c.w.cfg.MayLackSpace && c.needsSpace():
	case errors.Is(err, etcdlock.ErrWrongCluster) && c.w.cfg.RightCluster != 0:
		c.w.log.Add(history.Event{Kind: history.Distrust, Start: c.at, Detail: err.Error()})
	default:
		c.w.bugf("%s failed with an error that no fault here should cause: %v", c.op, err)
	}
	if err != nil {
		c.ret.Detail = err.Error()
	}
	c.w.log.Add(c.ret)
	return err == nil
}

// needsSpace holds for a release only as WithMinHold makes one, by a put.
func (c *call) needsSpace() bool {
	return c.op.Acquires() || c.op == history.OpDetach || c.op == history.OpRelease || c.op == history.OpDoEnd
}

func outOfTime(err error) bool {
	return errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded)
}
