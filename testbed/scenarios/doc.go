// Package scenarios holds tests only. Each puts the library through one fault or one deployment, on real etcd
// processes of every supported version. README.md has the method and the figures.
package scenarios
