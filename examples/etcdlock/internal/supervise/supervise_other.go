//go:build !linux && !darwin

package supervise

// ServeIfGuard does nothing: there are no guards here.
func ServeIfGuard() {}

func dieOfInterrupt() {}
