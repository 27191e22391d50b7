package main

import (
	"encoding/json"
	"log/slog"
	"os"
	"slices"
	"strings"
	"testing"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) {
	if path := os.Getenv(serveVariable); path != "" {
		serveUntilKilled(path)
		return
	}
	goleak.VerifyTestMain(m)
}

func TestRunKeepsEverySectionButTheStaleOne(t *testing.T) {
	t.Parallel()
	var out, events strings.Builder
	if err := run(t.Context(), &out, slog.New(slog.NewTextHandler(&events, nil))); err != nil {
		t.Fatalf("%v, after:\n%s", err, &out)
	}
	story, file, _ := strings.Cut(out.String(), "the file holds ")
	if !strings.Contains(story, "the service restarted\ngames: woke, wrote, and was refused") {
		t.Errorf("no refusal after the restart in:\n%s", story)
	}
	var saved state
	if err := json.Unmarshal([]byte(file), &saved); err != nil {
		t.Fatal(err)
	}
	if slices.Sort(saved.Index); !slices.Equal(saved.Index, []string{"books", "films", "maps", "music"}) {
		t.Errorf("the index is %q", saved.Index)
	}
	if got := strings.Count(events.String(), "=granted"); got != 5 {
		t.Errorf("%d grants were logged, want 5:\n%s", got, &events)
	}
}
