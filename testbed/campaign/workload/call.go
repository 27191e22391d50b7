package workload

import (
	"context"
	"errors"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/testbed/campaign/history"
)

// A call is one that is in the history, and has yet to return.
type call struct {
	w   *Worker
	ctx context.Context
	op  history.Op
	ret history.Event
}

func (w *Worker) call(ctx context.Context, op history.Op, g history.Grant) *call {
	id := w.newID()
	w.log.Add(history.Event{Kind: history.Call, ID: id, Op: op, Grant: g})
	return &call{w, ctx, op, history.Event{Kind: history.Return, ID: id, Op: op}}
}

// end records the result, and reports whether the call succeeded.
func (c *call) end(err error) bool {
	held, refused := errors.AsType[*etcdlock.HeldError](err)
	outOfTime := errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded)
	c.ret.Outcome = history.Unknown
	switch {
	case err == nil:
		c.ret.Outcome = history.OK
	case outOfTime && c.ctx.Err() == nil:
		c.w.bugf("%s failed with a context's error, though its own had not ended: %v", c.op, err)
	case refused && c.op.Acquires():
		c.ret.Outcome = history.Held
		c.ret.Grant = history.Grant{Name: held.Name, Holder: held.Holder, Token: held.Token}
	case errors.Is(err, etcdlock.ErrNotHeld) && c.op == history.OpInspect:
		c.ret.Outcome = history.Free
	case errors.Is(err, etcdlock.ErrLost) && !c.op.Acquires():
		c.ret.Outcome = history.Lost
	case outOfTime, errors.Is(err, etcdlock.ErrUnavailable), errors.Is(err, etcdlock.ErrClosed):
	default:
		c.w.bugf("%s failed with an error that no fault here should cause: %v", c.op, err)
	}
	if err != nil {
		c.ret.Detail = err.Error()
	}
	c.w.log.Add(c.ret)
	return err == nil
}
