package cluster

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
)

// Ports come from below the range that the kernel hands out, since a port from there could go to any outgoing
// connection while its member is down.
const (
	firstPort = 20000
	blocks    = 1000
	blockSize = 12
)

// The first six ports of a block are the members' own, two for each.
const (
	proxyPort          = 6
	firstSparePeerPort = 7
)

// A portBlock is a run of ports, reserved among all users of this package by listening on the one before them.
type portBlock struct{ net.Listener }

func reservePorts() (portBlock, error) {
	for _, block := range rand.Perm(blocks) {
		l, err := net.Listen("tcp", loopback(firstPort+block*blockSize))
		if err != nil {
			continue
		}
		if b := (portBlock{l}); b.free() {
			return b, nil
		}
		l.Close()
	}
	return portBlock{}, errors.New("no free ports on loopback")
}

// address returns the block's nth address, for n below blockSize-1.
func (b portBlock) address(n int) string { return loopback(b.Addr().(*net.TCPAddr).Port + 1 + n) }

func (b portBlock) free() bool {
	for n := range blockSize - 1 {
		l, err := net.Listen("tcp", b.address(n))
		if err != nil {
			return false
		}
		l.Close()
	}
	return true
}

func loopback(port int) string { return fmt.Sprintf("127.0.0.1:%d", port) }
