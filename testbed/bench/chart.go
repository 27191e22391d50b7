package main

import (
	"bytes"
	"fmt"
	"html"
	"math"
)

// A bar is one of our figures as a multiple of another's.
type bar struct {
	title       string
	ratio, goal float64 // a goal of zero is none
	missed      bool
}

// chart draws each ratio as a bar from 1, on a logarithmic scale, so that half and double look equally far. It
// brings its own background: an SVG in an <img> cannot tell the colour of the page.
func chart(title, howToRead string, bars []bar) []byte {
	const width, left, right, top, pitch = 760, 250, 610, 76, 30
	const ink, faint, met, missed = "#1f2328", "#d1d9e0", "#0969da", "#d4760a"
	low, high := -1.0, 1.0 // powers of two
	for _, one := range bars {
		if ratio := one.ratio; ratio > 0 && !math.IsInf(ratio, 0) {
			low = min(low, math.Floor(math.Log2(ratio)))
			high = max(high, math.Ceil(math.Log2(max(ratio, one.goal))))
		}
	}
	x := func(ratio float64) float64 {
		return left + (right-left)*min(max((math.Log2(ratio)-low)/(high-low), 0), 1)
	}
	bottom := top + pitch*len(bars)

	var b bytes.Buffer
	put := func(format string, args ...any) { fmt.Fprintf(&b, format+"\n", args...) }
	text := func(x float64, y int, attributes, s string) {
		put(`<text x="%.1f" y="%d" %s>%s</text>`, x, y, attributes, html.EscapeString(s))
	}
	upright := func(x float64, y, length int, colour string, thickness int) {
		put(`<path d="M%.1f %dv%d" stroke="%s" stroke-width="%d"/>`, x, y, length, colour, thickness)
	}
	put(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" role="img"`+
		` font-family="system-ui, sans-serif" font-size="13" fill="%s">`, width, bottom+36, ink)
	put(`<title>%s</title>`, html.EscapeString(title))
	put(`<rect x="0.5" y="0.5" width="%d" height="%d" rx="6" fill="#fff" stroke="%s"/>`, width-1, bottom+35, faint)
	text(20, 32, `font-size="16" font-weight="600"`, title)
	text(20, 54, `fill="#59636e"`, howToRead+" A black mark is the goal; an orange bar misses it.")
	for power := low; power <= high; power++ {
		ratio := math.Exp2(power)
		upright(x(ratio), top, bottom-top, faint, 1)
		text(x(ratio), bottom+18, `text-anchor="middle"`, fixed(ratio, -1)+"×")
	}
	upright(x(1), top, bottom-top, "#59636e", 1)
	for i, one := range bars {
		y, colour := top+pitch*i, met
		if one.missed {
			colour = missed
		}
		text(left-12, y+20, `text-anchor="end"`, one.title)
		put(`<rect x="%.1f" y="%d" width="%.1f" height="16" fill="%s"/>`, // a ratio of 1 still shows
			min(x(1), x(one.ratio)), y+7, max(math.Abs(x(one.ratio)-x(1)), 3), colour)
		text(right+60, y+20, `text-anchor="end" font-weight="600"`, fixed(one.ratio, 2)+"×")
		if one.goal > 0 {
			upright(x(one.goal), y+3, 24, ink, 3)
			text(right+68, y+20, `fill="#59636e"`, "goal "+fixed(one.goal, -1))
		}
	}
	put(`</svg>`)
	return b.Bytes()
}
