// Package scenarios holds tests only. Each puts the library through one fault or one deployment, on real etcd
// processes of every supported version. To print the figures of docs/faults.md, run this in the repository's root:
//
//	go test -C testbed/scenarios -figures -peer -timeout 30m
package scenarios
