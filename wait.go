package etcdlock

import (
	"context"
	"errors"
)

// await waits for the lock in its line. If ctx ends first, it returns the line's latest outcome.
func (c *Client) await(ctx context.Context, cl *claim) (*Lock, error) {
	ln := c.joinLine(cl.name)
	defer c.leaveLine(cl.name, ln)
	select {
	case ln.head <- struct{}{}:
		defer func() { <-ln.head }()
	case <-ctx.Done():
		return nil, ln.outcome()
	}

	for ln.pace.wait(ctx) {
		began := ln.asking(2 * c.patience())
		lock, err := c.try(ctx, cl)
		switch {
		case err == nil: // The callers behind this one now wait for it as they would for any rival.
			ln.answered(began, c.heldError(lock.grant))
			ln.pace.held(lock.Token(), int64(lock.Token()), began)
			return lock, nil
		case errors.Is(err, ErrHeld):
			ln.answered(began, err)
			if stands := ln.pace.held(cl.refusedBy, cl.refusedAt, began); stands && ln.unwatch == nil {
				ln.unwatch = c.waiterWatches.subscribe(cl.name, cl.refusedAt, ln.pace.released)
			}
		case !errors.Is(err, ErrUnavailable):
			ln.answered(began, nil)
			return nil, err
		case ctx.Err() == nil:
			ln.answered(began, err)
			ln.pace.unavailable()
		}
	}
	return nil, ln.outcome()
}
