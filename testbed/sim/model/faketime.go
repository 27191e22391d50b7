package model

import (
	_ "unsafe" // for go:linkname

	_ "go.etcd.io/etcd/client/v3" // which must be initialised first
)

// The etcd client gives each watch stream a context whose Done is this channel, which is never closed. A goroutine
// waits on it, and as it was made outside the bubble, synctest would never let time pass. A nil channel says "never"
// just as well, and needs no goroutine.
//
//go:linkname neverDone go.etcd.io/etcd/client/v3.valCtxCh
var neverDone chan struct{}

func init() { neverDone = nil }
