package history

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const extension = ".jsonl"

// A Log is the history of one process. It is safe for concurrent use.
type Log struct {
	Clock
	add   func(Event)
	close func() error
}

// Add stamps an event, and keeps it.
func (l *Log) Add(e Event) { l.add(e) }

// Close ends the history.
func (l *Log) Close() error { return l.close() }

// Create starts the history of a process in dir, timed by CLOCK_MONOTONIC. Its Add hands each event to the kernel,
// where SIGKILL cannot take it back, or panics, because a history with a hole could pass where the whole one fails.
func Create(dir, process string) (*Log, error) {
	path := filepath.Join(dir, process+extension)
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL|os.O_APPEND, 0o644)
	if err != nil {
		return nil, err
	}
	return &Log{Clock: monotonic{}, close: file.Close, add: func(e Event) {
		e.At, e.Process = monotonic{}.Now(), process
		if err := json.NewEncoder(file).Encode(e); err != nil {
			panic(err)
		}
	}}, nil
}

// Read merges the histories in dir by time.
func Read(dir string) ([]Event, error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	var events []Event
	for _, entry := range entries {
		if !strings.HasSuffix(entry.Name(), extension) {
			continue
		}
		data, err := os.ReadFile(filepath.Join(dir, entry.Name()))
		if err != nil {
			return nil, err
		}
		for line := range bytes.Lines(data) {
			if !bytes.HasSuffix(line, []byte("\n")) {
				break // killed inside Add, so before it could act on the event
			}
			var e Event
			if err := json.Unmarshal(line, &e); err != nil {
				return nil, fmt.Errorf("%s: %w", entry.Name(), err)
			}
			events = append(events, e)
		}
	}
	slices.SortStableFunc(events, func(a, b Event) int { return cmp.Compare(a.At, b.At) })
	return events, nil
}
