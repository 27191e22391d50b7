package main

import (
	"bytes"
	"fmt"
	"html"
	"math"
	"strings"
	"time"
)

// A panel is one scenario of the fleet: each side's ninth decile, second by second.
type panel struct {
	title       string
	ours, mutex []time.Duration
}

// chart draws the panels two to a line, on a logarithmic scale from 10 ms to 10 s. It brings its own background: an SVG
// in an <img> cannot tell the colour of the page.
func chart(panels []panel) []byte {
	const width, top, pitchX, pitchY, plotX, plotY = 760, 70, 370, 190, 305, 120
	const ink, faint, oursColour, mutexColour = "#1f2328", "#d1d9e0", "#0969da", "#d4760a"
	height := top + (len(panels)+1)/2*pitchY

	var b bytes.Buffer
	put := func(format string, args ...any) { fmt.Fprintf(&b, format+"\n", args...) }
	text := func(x, y float64, attributes, s string) {
		put(`<text x="%.1f" y="%.1f" %s>%s</text>`, x, y, attributes, html.EscapeString(s))
	}
	put(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" role="img"`+
		` font-family="system-ui, sans-serif" font-size="12" fill="%s">`, width, height, ink)
	put(`<rect x="0.5" y="0.5" width="%d" height="%d" rx="6" fill="#fff" stroke="%s"/>`, width-1, height-1, faint)
	text(20, 30, `font-size="16" font-weight="600"`, "Acquire and release on a slow disk: the ninth decile of each second")
	text(20, 52, `font-weight="600" fill="`+oursColour+`"`, "etcdlock")
	text(90, 52, `font-weight="600" fill="`+mutexColour+`"`, "concurrency.Mutex")

	for i, p := range panels {
		left, bottom := float64(60+i%2*pitchX), float64(top+30+i/2*pitchY+plotY)
		seconds := max(len(p.ours), len(p.mutex), 1)
		x := func(second int) float64 { return left + plotX*float64(second)/float64(seconds) }
		y := func(d time.Duration) float64 { return bottom - plotY*min(max(math.Log10(d.Seconds())+2, 0), 3)/3 }
		text(left-40, bottom-plotY-14, `font-weight="600"`, p.title)
		for d := 10 * time.Millisecond; d <= 10*time.Second; d *= 10 {
			put(`<path d="M%.1f %.1fh%d" stroke="%s"/>`, left, y(d), plotX, faint)
			text(left-6, y(d)+4, `text-anchor="end"`, d.String())
		}
		for second := 0; second <= seconds; second += 10 {
			text(x(second), bottom+16, `text-anchor="middle"`, fmt.Sprint(second, " s"))
		}
		line := func(series []time.Duration, colour string) {
			var points []string
			for second, d := range series {
				points = append(points, fmt.Sprintf("%.1f,%.1f", x(second), y(d)))
			}
			put(`<polyline points="%s" fill="none" stroke="%s" stroke-width="2"/>`, strings.Join(points, " "), colour)
		}
		line(p.mutex, mutexColour)
		line(p.ours, oursColour)
	}
	put(`</svg>`)
	return b.Bytes()
}
