package scenarios

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/etcdlock/etcdlock/testbed/cluster"
)

// The two tables of README.md.
var (
	comparedFigures = figureTable{title: "Beside etcd's own lock", rows: map[string]map[cluster.Version]cell{}}
	otherFigures    = figureTable{title: "Other scenarios", rows: map[string]map[cluster.Version]cell{}}
)

type figureTable struct {
	title string

	mu   sync.Mutex
	rows map[string]map[cluster.Version]cell
}

type cell struct{ ours, peer string }

// String puts the peer's figure in brackets.
func (c cell) String() string {
	if c.peer == "" {
		return c.ours
	}
	return strings.TrimSpace(c.ours + " (" + c.peer + ")")
}

// report logs a measurement and keeps it for -figures.
func (b *bed) report(row, format string, args ...any) {
	b.Helper()
	figure := fmt.Sprintf(format, args...)
	b.Logf("%s: %s", row, figure)
	figures := &otherFigures
	if b.compared {
		figures = &comparedFigures
	}
	figures.mu.Lock()
	defer figures.mu.Unlock()
	if figures.rows[row] == nil {
		figures.rows[row] = map[cluster.Version]cell{}
	}
	c := figures.rows[row][b.version]
	if b.peer {
		c.peer = figure
	} else {
		c.ours = figure
	}
	figures.rows[row][b.version] = c
}

func (f *figureTable) table() string {
	f.mu.Lock()
	defer f.mu.Unlock()
	var out strings.Builder
	fmt.Fprintf(&out, "\n### %s\n\n| Figure |", f.title)
	for _, version := range chosen {
		fmt.Fprintf(&out, " %s |", version)
	}
	out.WriteString("\n|---|" + strings.Repeat("---|", len(chosen)) + "\n")
	for _, row := range slices.Sorted(maps.Keys(f.rows)) {
		fmt.Fprintf(&out, "| %s |", row)
		for _, version := range chosen {
			fmt.Fprintf(&out, " %s |", f.rows[row][version])
		}
		out.WriteString("\n")
	}
	return out.String()
}

func seconds(d time.Duration) string { return fmt.Sprintf("%.1f s", d.Seconds()) }

func millis(d time.Duration) string { return fmt.Sprintf("%d ms", d.Milliseconds()) }
