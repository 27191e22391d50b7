package main

import (
	"fmt"
	"io"
	"log"
	"time"

	"github.com/etcdlock/etcdlock"
)

// timeline prints who did what, and when. It is safe for concurrent use.
type timeline struct {
	out   *log.Logger
	start time.Time
}

func newTimeline(out io.Writer) *timeline {
	return &timeline{out: log.New(out, "", 0), start: time.Now()}
}

func (t *timeline) heading(format string, args ...any) { t.out.Printf("\n"+format, args...) }

// tell takes token 0 to mean that the worker has none.
func (t *timeline) tell(worker, account string, token etcdlock.Token, format string, args ...any) {
	holding := ""
	if token > 0 {
		holding = "token " + token.String()
	}
	t.out.Printf("%6.2fs  %s  %s  %-8s  %s",
		time.Since(t.start).Seconds(), worker, account, holding, fmt.Sprintf(format, args...))
}
