// Package timeflag has the flag type for a length of time.
package timeflag

import (
	"errors"
	"strings"
	"time"
)

// ErrSyntax does not quote the argument, which after a slip may be a password.
var ErrSyntax = errors.New("want a time such as 30, 0.5 or 2m")

// Value is a TIME: seconds, as flock(1) has them, or a number with a unit.
type Value struct{ time.Duration }

// Set parses the argument.
func (d *Value) Set(s string) error {
	if strings.Trim(s, "0123456789.") == "" {
		s += "s"
	}
	parsed, err := time.ParseDuration(s)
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
