package recipes

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/etcdlock/etcdlock"
)

func TestReadersShareAndAWaitingWriterHoldsBackNewReaders(t *testing.T) {
	t.Parallel()
	readers, writers := host(t), host(t)
	reader := func() *visit {
		return startVisit(t, func(ctx context.Context, work workFunc) error {
			return read(ctx, readers, func(ctx context.Context, seat etcdlock.Grant) error { return work(ctx, seat.Token) })
		})
	}
	first, second := reader().enters(), reader().enters()
	writer := startVisit(t, func(ctx context.Context, work workFunc) error { return write(ctx, writers, work) })
	eventually(t, "the writer has the gate", func() bool { return writers.Stats().Held == 1 })
	late := reader().waits()
	first.leaves()
	for range 5 { // This is longer than a free seat is kept for a waiting DoAll, so it is the gate that holds the reader back.
		late.waits()
	}
	writer.waits()
	second.leaves()
	writer.enters()
	late.waits()
	writer.leaves()
	late.enters().leaves()
}

func TestEightBusyReadersLetAWriterInWithinAFewReads(t *testing.T) {
	t.Parallel()
	const readers = 8
	var begun, reading atomic.Int32
	for range readers {
		locks := host(t)
		background(t, func(ctx context.Context) (err error) {
			for err == nil {
				err = read(ctx, locks, func(context.Context, etcdlock.Grant) error {
					begun.Add(1)
					reading.Add(1)
					defer reading.Add(-1)
					time.Sleep(300 * time.Millisecond) // The length of a read.
					return nil
				})
			}
			return err
		})
	}
	writer := host(t)
	eventually(t, "the readers are busy", func() bool { return begun.Load() > readers })
	for range 3 {
		before := begun.Load()
		must(t, receive(t, background(t, func(ctx context.Context) error {
			return write(ctx, writer, func(context.Context, etcdlock.Token) error {
				equal(t, "reads during the write", reading.Load(), 0)
				passed := begun.Load() - before
				if t.Logf("%d reads began while the writer waited", passed); passed > 2*readers {
					t.Errorf("want at most %d", 2*readers)
				}
				return nil
			})
		})))
	}
}
