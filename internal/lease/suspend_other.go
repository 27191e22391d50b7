//go:build !linux && !darwin

package lease

import "time"

// On Windows Go's monotonic clock itself counts a suspend. Other systems are taken not to suspend.
var suspended = func() time.Duration { return 0 }
