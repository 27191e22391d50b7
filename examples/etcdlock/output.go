package main

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"unicode/utf16"
)

// Anyone who can write to etcd chooses the names and holders that are printed here, so nothing reaches the terminal
// but what strconv.IsPrint allows. That leaves out C0 and C1 controls, and the marks that reorder text.

// say prints one line on stderr.
func say(format string, args ...any) { sayTo(os.Stderr, format, args...) }

func sayTo(w io.Writer, format string, args ...any) {
	fmt.Fprintln(w, "etcdlock:", printable(strings.TrimPrefix(fmt.Sprintf(format, args...), "etcdlock: ")))
}

// printable gives Go's escapes to what is not.
func printable(s string) string {
	return escape(s, func(r rune) string { return strings.Trim(strconv.QuoteRune(r), "'") })
}

// cell returns s as it is if it reads as one word of a table, and otherwise in quotes.
func cell(s string) string {
	if quoted := strconv.Quote(s); s == "" || strings.Contains(s, " ") || quoted != `"`+s+`"` {
		return quoted
	}
	return s
}

// printJSON escapes more than encoding/json does, which stops at C0. The decoded value is the same.
func printJSON[T state | record | []record](value T) error {
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	_, err = fmt.Println(escape(string(text), func(r rune) (escaped string) {
		for _, unit := range utf16.AppendRune(nil, r) {
			escaped += fmt.Sprintf(`\u%04x`, unit)
		}
		return escaped
	}))
	return err
}

// escape spells out each rune that is not printable. A byte that is not UTF-8 becomes U+FFFD.
func escape(s string, spell func(rune) string) string {
	var b strings.Builder
	for _, r := range s {
		if strconv.IsPrint(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(spell(r))
		}
	}
	return b.String()
}
