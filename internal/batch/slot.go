package batch

import "time"

// A slot is a batch's place among those in flight. The batch gives it up when it turns out to be slow, so that others do
// not hang with it. Its fields are guarded by the Batcher's mutex.
type slot[Q, A any] struct {
	batcher         *Batcher[Q, A]
	slow            *time.Timer
	fresh, blocking bool
}

// takeSlot's caller holds b.mu.
func (b *Batcher[Q, A]) takeSlot() *slot[Q, A] {
	b.fresh++
	b.blocking++
	s := &slot[Q, A]{batcher: b, fresh: true, blocking: true}
	s.slow = time.AfterFunc(b.Hedger.Delay, func() { s.giveUp(!b.HoldBack) })
	return s
}

func (s *slot[Q, A]) unblock() { s.giveUp(true) }

func (s *slot[Q, A]) free() {
	s.slow.Stop()
	s.giveUp(true)
}

func (s *slot[Q, A]) giveUp(unblock bool) {
	b := s.batcher
	b.mu.Lock()
	defer b.mu.Unlock()
	if s.fresh {
		s.fresh = false
		b.fresh--
	}
	if s.blocking && unblock {
		s.blocking = false
		b.blocking--
	}
	b.launch()
}
