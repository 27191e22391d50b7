package recipes

import (
	"context"
	"maps"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"go.opentelemetry.io/otel"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/etcdlock/etcdlock"
)

func TestPrometheusFollowsHoldsWaitsAndLosses(t *testing.T) {
	t.Parallel()
	locks, registry := host(t), prometheus.NewPedanticRegistry()
	measure(registry, locks)
	shows := func(what string, held, waiting, lost float64) {
		t.Helper()
		want := map[string]float64{"etcdlock_held": held, "etcdlock_waiting": waiting, "etcdlock_lost_total": lost}
		eventually(t, what, func() bool {
			families, err := registry.Gather()
			must(t, err)
			got := map[string]float64{}
			for _, family := range families {
				metric := family.GetMetric()[0]
				got[family.GetName()] = metric.GetGauge().GetValue() + metric.GetCounter().GetValue()
			}
			return maps.Equal(got, want)
		})
	}
	shows("all start at zero", 0, 0, 0)
	_, err := locks.Acquire(t.Context(), "a")
	must(t, err)
	detached, err := locks.Acquire(t.Context(), "b")
	must(t, err)
	waiter := startVisit(t, func(ctx context.Context, work workFunc) error { return locks.Do(ctx, "a", work) })
	shows("two held, and a waiter", 2, 1, 0)
	_, err = detached.Detach()
	must(t, err)
	takeAway(t, "a")
	waiter.enters().leaves()
	shows("one lost, and none held", 0, 0, 1)
}

func TestATraceHasTheGrantAndTheWorkUnderOneSpan(t *testing.T) {
	t.Parallel()
	recorder := tracetest.NewSpanRecorder()
	otel.SetTracerProvider(sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder)))
	cfg := shared.ClientConfig()
	traceRequests(&cfg)

	var lock trace.SpanContext
	var token etcdlock.Token
	must(t, traced(t.Context(), hostOn(t, cfg), otel.Tracer("test"), "a", func(ctx context.Context, granted etcdlock.Token) error {
		lock, token = trace.SpanContextFromContext(ctx), granted
		return nil
	}))

	var granted sdktrace.Event
	for _, span := range recorder.Ended() {
		if span.Name() == "lock" && span.SpanContext().Equal(lock) && len(span.Events()) == 1 {
			granted = span.Events()[0]
		}
	}
	if granted.Name != "granted" {
		t.Fatal("the work's context has no span with a grant")
	}
	equal(t, "the event's token", granted.Attributes[0].Value.AsInt64(), int64(token))
	var before, after int
	for _, span := range recorder.Started() {
		if span.Name() != "etcdserverpb.KV/Txn" || !span.Parent().Equal(lock) {
			continue
		}
		if span.StartTime().Before(granted.Time) {
			before++
		} else {
			after++
		}
	}
	if before == 0 || after == 0 {
		t.Errorf("the span has %d transactions before its event and %d after; want the grant and the release", before, after)
	}
}
