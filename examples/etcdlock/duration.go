package main

import (
	"errors"
	"strings"
	"time"
)

var errTime = errors.New("want a time such as 30, 0.5 or 2m")

// duration is the value of a TIME flag: seconds, as flock(1) has them, or a number with a unit.
type duration struct{ time.Duration }

func (d *duration) Set(s string) error {
	if strings.Trim(s, "0123456789.") == "" {
		s += "s"
	}
	parsed, err := time.ParseDuration(s)
	if err != nil || parsed < 0 {
		return errTime
	}
	d.Duration = parsed
	return nil
}

// String gives "0" for zero, which keeps it out of the help as a default.
func (d *duration) String() string {
	if d.Duration == 0 {
		return "0"
	}
	return d.Duration.String()
}

func (*duration) Type() string { return "TIME" }
