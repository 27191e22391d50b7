package history

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"
)

func TestHistoriesMergeByTimeWithoutBeingClosed(t *testing.T) {
	dir := t.TempDir()
	var logs []*Log
	for _, process := range []string{"b", "a"} {
		log, err := Create(dir, process)
		if err != nil {
			t.Fatal(err)
		}
		defer log.Close()
		logs = append(logs, log)
	}
	for i := range 3 {
		logs[i%2].Add(Event{Kind: Call})
	}
	file, err := os.OpenFile(filepath.Join(dir, "b"+extension), os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	if _, err := file.WriteString(`{"at":12`); err != nil {
		t.Fatal(err)
	}
	events, err := Read(dir)
	var got []string
	for _, e := range events {
		got = append(got, e.Process)
	}
	if want := []string{"b", "a", "b"}; err != nil || !slices.Equal(got, want) {
		t.Fatalf("got events of %v, %v; want %v", got, err, want)
	}
}

func TestDamagedHistoryIsAnError(t *testing.T) {
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "a"+extension), []byte("{\n{}\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := Read(dir); err == nil {
		t.Fatal("Read passed over a damaged line")
	}
}

func TestTimeOfAgreesWithNow(t *testing.T) {
	var clock monotonic
	before, now, after := clock.Now(), time.Now(), clock.Now()
	if got := clock.TimeOf(now.Add(time.Hour)).Add(-time.Hour); got < before.Add(-time.Millisecond) || got > after {
		t.Fatalf("got %v; want from %v to %v", got, before, after)
	}
}
