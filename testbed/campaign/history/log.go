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
	process string
	file    *os.File
}

// Create starts the history of a process in dir.
func Create(dir, process string) (*Log, error) {
	file, err := os.OpenFile(filepath.Join(dir, process+extension), os.O_WRONLY|os.O_CREATE|os.O_EXCL|os.O_APPEND, 0o644)
	if err != nil {
		return nil, err
	}
	return &Log{process: process, file: file}, nil
}

// Add stamps an event and hands it to the kernel, where SIGKILL cannot take it back. It panics if it cannot, because
// a history with a hole could pass where the whole one fails.
func (l *Log) Add(e Event) {
	e.At, e.Process = Now(), l.process
	if err := json.NewEncoder(l.file).Encode(e); err != nil {
		panic(err)
	}
}

// Close ends the history. Nothing may be added afterwards.
func (l *Log) Close() error { return l.file.Close() }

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
