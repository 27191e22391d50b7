// Package timeflag has the flag type for a length of time.
package timeflag

import (
	"errors"
	"strconv"
	"strings"
	"time"
)

// ErrSyntax does not quote the argument, which after a slip may be a password.
var ErrSyntax = errors.New("want a time such as 30, 0.5 or 2m")

// Value is a TIME: seconds, as flock(1) has them, or a number with a unit.
type Value struct{ time.Duration }

// Set parses the argument.
func (d *Value) Set(s string) error {
	parsed, err := time.ParseDuration(s)
	if seconds, notNumber := strconv.ParseFloat(strings.TrimSpace(s), 64); notNumber == nil { // such as 0.5 or 1e1
		parsed, err = time.ParseDuration(strconv.FormatFloat(seconds, 'f', -1, 64) + "s")
	}
	if err != nil || parsed < 0 {
		return ErrSyntax
	}
	d.Duration = parsed
	return nil
}

// String gives "0" for zero, which keeps it out of the help as a default.
func (d *Value) String() string {
	if d.Duration == 0 {
		return "0"
	}
	return d.Duration.String()
}

// Type names the argument in the help.
func (*Value) Type() string { return "TIME" }
