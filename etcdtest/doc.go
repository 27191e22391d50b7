// Package etcdtest runs a real etcd cluster inside a test, and injects faults into it. It needs only Go.
//
//	cluster := etcdtest.New(t)
//	etcd := cluster.Client()
//
// Each cluster has its own directory and loopback ports, so tests may run in parallel. It logs nothing, and does not
// fsync. [Cluster] has the faults that every client sees: a member stops, a lease ends, a holder's locks expire. A
// [Link] has the faults that only its own clients see: a partition, latency, lost replies, late requests.
//
// # Failures
//
// Methods return no errors. A method that cannot do its job, such as StopMember(7) on three members, fails the test if
// the cluster came from [New], and panics if it came from [Start]. Every wait is bounded, most by 30 s.
//
// All methods are safe for concurrent use. Client, NewClient and Link have nothing to return when they fail, so they
// call t.Fatal and belong on the test's goroutine. The other methods call t.Error and may run on any goroutine. Faults
// do nothing once the cluster is closed, so a timer that fires after its test does no harm.
package etcdtest
