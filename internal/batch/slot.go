package batch

import "time"

// A slot is a batch's place among those in flight. Its fields are guarded by the Batcher's mutex.
type slot[Q, A any] struct {
	batcher     *Batcher[Q, A]
	timer       *time.Timer
	slow, freed bool
}

// takeSlot's caller holds b.mu.
func (b *Batcher[Q, A]) takeSlot() *slot[Q, A] {
	b.taken++
	s := &slot[Q, A]{batcher: b}
	if b.HoldBack {
		s.timer = time.AfterFunc(b.Hedger.Delay, s.markSlow)
	} else { // A slow batch gives its slot up, so that others do not hang with it.
		s.timer = time.AfterFunc(b.Hedger.Delay, s.giveUp)
	}
	return s
}

func (s *slot[Q, A]) markSlow() {
	s.batcher.mu.Lock()
	defer s.batcher.mu.Unlock()
	if s.slow = !s.freed; s.slow {
		s.batcher.slow++
	}
}

func (s *slot[Q, A]) free() {
	s.timer.Stop()
	s.giveUp()
}

func (s *slot[Q, A]) giveUp() {
	b := s.batcher
	b.mu.Lock()
	defer b.mu.Unlock()
	if !s.freed {
		s.freed = true
		if b.taken--; s.slow {
			b.slow--
		}
	}
	b.launch()
}
