package main

import (
	"context"
	"fmt"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/etcdlock/etcdlock"
	"github.com/etcdlock/etcdlock/etcdtest"
)

// measureEvents is a Config.OnEvent. Names and holders are not labels, because there is no limit to how many there are.
func measureEvents(registry prometheus.Registerer) func(etcdlock.Event) {
	metrics := promauto.With(registry)
	buckets := prometheus.ExponentialBuckets(0.001, 4, 12)
	events := metrics.NewCounterVec(prometheus.CounterOpts{
		Name: "etcdlock_events_total", Help: "Lock events, by kind.",
	}, []string{"kind"})
	waited := metrics.NewHistogram(prometheus.HistogramOpts{
		Name: "etcdlock_wait_seconds", Help: "Time from asking for a lock to its grant.", Buckets: buckets,
	})
	held := metrics.NewHistogram(prometheus.HistogramOpts{
		Name: "etcdlock_hold_seconds", Help: "Time from a grant to its release or loss.", Buckets: buckets,
	})
	events.WithLabelValues(string(etcdlock.EventLost)) // starts at 0, so that an alert on its increase sees the first loss
	return func(e etcdlock.Event) {
		events.WithLabelValues(string(e.Kind)).Inc()
		switch e.Kind {
		case etcdlock.EventGranted:
			waited.Observe(e.Waited.Seconds())
		case etcdlock.EventReleased, etcdlock.EventLost:
			held.Observe(e.Held.Seconds())
		}
	}
}

func Example_prometheus() {
	check := func(err error) {
		if err != nil {
			panic(err)
		}
	}
	cluster, err := etcdtest.Start()
	check(err)
	defer cluster.Close()

	registry := prometheus.NewRegistry() // serve it with promhttp.HandlerFor
	locks, err := etcdlock.New(cluster.Client(), etcdlock.Config{OnEvent: measureEvents(registry)})
	check(err)
	check(locks.Do(context.Background(), "index", func(context.Context, etcdlock.Token) error { return nil }))
	check(locks.Close()) // waits for OnEvent

	families, err := registry.Gather()
	check(err)
	for _, family := range families {
		for _, metric := range family.GetMetric() {
			if histogram := metric.GetHistogram(); histogram != nil {
				fmt.Println(family.GetName(), "count", histogram.GetSampleCount())
			} else if kind := metric.GetLabel()[0].GetValue(); kind != string(etcdlock.EventRenewed) { // depends on timing
				fmt.Println(family.GetName(), kind, metric.GetCounter().GetValue())
			}
		}
	}
	// Output:
	// etcdlock_events_total granted 1
	// etcdlock_events_total lost 0
	// etcdlock_events_total released 1
	// etcdlock_hold_seconds count 1
	// etcdlock_wait_seconds count 1
}
