// Package test checks etcdlock's promises through its exported API, against real etcd.
package test
