// Package gate is the mechanism of etcdlock.Fence, which the HTTP and gRPC guards share. A [Gate] lets in one access at
// a time, in the order of the tokens. When a larger token arrives, it interrupts the running access's [Handler].
package gate

import (
	"context"
	"sync"
)

// A Gate keeps a high-water mark, and gives each access its turn. The zero Gate is ready, and saves nothing.
type Gate struct {
	mu      sync.Mutex
	largest int64
	running *Call // nil between accesses
	calls   int   // running or waiting
	// turn is full while a call runs. It exists only while there are calls, because a channel that outlived them would
	// tie the Gate to one testing/synctest bubble.
	turn chan struct{}

	store  *markStore // a pointer, so that Gate is comparable
	broken error
}

// A markStore makes the high-water mark last. Only the call whose turn it is may use it.
type markStore struct {
	save  func(token int64) error
	saved int64
}

// New returns a Gate that starts at largest, and calls save before the first access with a larger token.
func New(largest int64, save func(token int64) error) *Gate {
	return &Gate{largest: largest, store: &markStore{save: save, saved: largest}}
}

// Broken returns a Gate that refuses every call with err.
func Broken(err error) *Gate { return &Gate{broken: err} }

// A Call asks for one access.
type Call struct {
	Token int64
	// Stale returns the error that tells the caller of a larger token.
	Stale func(largest int64) error
	// Handler is interrupted with that error if a larger token arrives during the access. It may be nil.
	Handler *Handler
}

// Enter waits for the call's turn, unless ctx ends or the token is stale. The access lasts until leave is called, which
// must be done once. The Gate does not interrupt the call's Handler after that.
func (g *Gate) Enter(ctx context.Context, call Call) (leave func(), err error) {
	if err := g.admit(ctx, &call, false); err != nil {
		return nil, err
	}
	turn, hasTurn := g.join(), false
	exit := func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		if hasTurn {
			g.running = nil
			<-turn
		}
		if g.calls--; g.calls == 0 {
			g.turn = nil
		}
	}
	defer func() {
		if leave == nil { // after an error, or a panic in save
			exit()
		}
	}()
	select {
	case turn <- struct{}{}:
		hasTurn = true
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if g.store != nil && call.Token > g.store.saved {
		// A failed save of a larger token may have been applied, and a save of this token would then lower the mark.
		if err := g.admit(ctx, &call, false); err != nil {
			return nil, err
		}
		if err := g.store.save(call.Token); err != nil {
			return nil, err
		}
		g.store.saved = call.Token
	}
	// This is the check that safety rests on. A larger token that arrives after it finds the call running.
	if err := g.admit(ctx, &call, true); err != nil {
		return nil, err
	}
	return exit, nil
}

// admit raises the high-water mark to the call's token, unless the caller has left or the token is stale. With start,
// the call becomes the running access in the same step.
func (g *Gate) admit(ctx context.Context, call *Call, start bool) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	switch {
	case g.broken != nil:
		return g.broken
	case call.Token < g.largest:
		return call.Stale(g.largest)
	case call.Token > g.largest && g.running != nil && g.running.Handler != nil:
		g.running.Handler.Interrupt(g.running.Stale(call.Token))
	}
	g.largest = call.Token
	if start {
		g.running = call
	}
	return nil
}

func (g *Gate) join() (turn chan struct{}) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.calls++; g.calls == 1 {
		g.turn = make(chan struct{}, 1)
	}
	return g.turn
}
