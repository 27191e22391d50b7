package history

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestMemoryOrdersTheEventsOfOneInstantAndDropsThoseOfTheDead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := NewMemory()
		a, b := m.Log("a"), m.Log("b")
		a.Add(Event{})
		b.Add(Event{})
		_ = b.Close()
		b.Add(Event{})
		time.Sleep(time.Hour)
		a.Add(Event{})
		got := m.Events()
		if len(got) != 3 || got[1].Process != "b" || got[0].At >= got[1].At || got[2].At.Sub(got[0].At) != time.Hour {
			t.Fatalf("got %v", got)
		}
	})
}
