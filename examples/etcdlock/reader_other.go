//go:build !linux && !darwin

package main

// awaitNoReader cannot tell here, so the next write does.
func awaitNoReader() bool { return false }
