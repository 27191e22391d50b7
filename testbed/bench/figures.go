package main

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

// quantile is the smallest value that a share q of the values do not exceed, or zero if there are none.
func quantile[T cmp.Ordered](values []T, q float64) (value T) {
	if len(values) == 0 {
		return value
	}
	return slices.Sorted(slices.Values(values))[int(math.Ceil(q*float64(len(values))))-1]
}

// median takes the mean of the middle two for an even count, which matters with few rounds.
func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

func pluck[T, U any](items []T, field func(T) U) []U {
	values := make([]U, len(items))
	for i, item := range items {
		values[i] = field(item)
	}
	return values
}

func count[T any](items []T, counts func(T) bool) (n int) {
	for _, item := range items {
		if counts(item) {
			n++
		}
	}
	return n
}

func sum(values []int) (total int) {
	for _, v := range values {
		total += v
	}
	return total
}

func (e *env) printf(format string, args ...any) { fmt.Fprintf(e.out, format, args...) }

func (e *env) header(cells ...string) {
	e.printf("\n")
	e.row(cells...)
	e.printf("|---%s|\n", strings.Repeat("|--:", len(cells)-1))
}

func (e *env) row(cells ...string) { e.printf("| %s |\n", strings.Join(cells, " | ")) }

// whole writes a number that is not negative as 12,345.
func whole[T int | float64](n T) string {
	s := strconv.FormatFloat(float64(n), 'f', 0, 64)
	for i := len(s) - 3; i > 0; i -= 3 {
		s = s[:i] + "," + s[i:]
	}
	return s
}

func fixed(x float64, decimals int) string { return strconv.FormatFloat(x, 'f', decimals, 64) }

// medianAndP99 is in milliseconds.
func medianAndP99(d []time.Duration) string {
	return fixed(quantile(d, 0.5).Seconds()*1000, 2) + " / " + fixed(quantile(d, 0.99).Seconds()*1000, 2)
}

func plural(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return whole(n) + " " + noun
}

func verdict(met bool) string {
	if met {
		return "met"
	}
	return "**missed**"
}

func outOf(n, all int) string { return whole(n) + " of " + whole(all) }

func seconds(d time.Duration) string { return fixed(d.Seconds(), 1) + " s" }
