package compat

import (
	"testing"
	"time"
)

const (
	serviceTTL = 10 // seconds: the library's default
	busyLocks  = 40 // that the busy service holds beside its detached grant
)

func TestDetachedGrantIsHonouredRenewedAndReleased(t *testing.T) {
	inBothDirections(t, released, func(owner, other user) {
		g, neighbour := owner.acquire("account/42", "Zoë at web1"), owner.acquire("backup", "web2")
		other.wantExcluded(g)
		other.wantListed(g, neighbour)

		stale := grant{g.Name, g.Holder, g.Token + 1}
		other.want(exitLost, "renew", stale.args()...)
		other.wantRenewal(g, 60)

		other.want(exitLost, "release", stale.args()...)
		other.want(0, "release", g.args()...)
		owner.want(exitLost, "renew", g.args()...)
		owner.wantListed(neighbour)
		other.wantNextGrant(g)
	})
}

func TestGrantDetachedFromABusyClientIsRenewedAndReleasedAlone(t *testing.T) {
	inBothDirections(t, released, func(owner, other user) {
		service := owner.startService("busy")
		g := owner.readGrant(service, "detached", "service")
		other.wantRenewal(g, serviceTTL) // The lease runs down first, so the busy Client no longer renews it.
		other.wantExcluded(g)
		other.want(0, "release", g.args()...)
		if left := len(other.list()); left != busyLocks {
			other.Errorf("the release left %d locks, want the other %d", left, busyLocks)
		}
		other.wantNextGrant(g)
		if code := service.finish(owner.T); code != 0 {
			owner.Errorf("the service ended with %d", code)
		}
	})
}

func TestRenewingADetachedGrantKeepsNoOtherLockOfADeadClient(t *testing.T) {
	inBothDirections(t, released, func(owner, other user) {
		service := owner.startService("busy")
		g := owner.readGrant(service, "detached", "service")
		if held := len(other.list()); held != busyLocks+1 {
			other.Fatalf("the service holds %d locks, want %d", held, busyLocks+1)
		}
		must(owner.T, service.Process.Kill())
		for died := time.Now(); len(other.list()) > 1; time.Sleep(500 * time.Millisecond) {
			if since := time.Since(died); since > (serviceTTL+5)*time.Second {
				other.Fatalf("%d locks are held %v after the service died", len(other.list()), since)
			}
			other.want(0, "renew", g.args()...)
		}
		other.wantListed(g)
	})
}

func TestRunningJobIsHonouredAndRenewed(t *testing.T) {
	inBothDirections(t, released, func(owner, other user) {
		g, job := owner.run("deploy", "web1")
		other.wantExcluded(g)
		other.wantListed(g)
		other.want(0, "renew", g.args()...)
		if code := job.finish(owner.T); code != 0 {
			owner.Errorf("the job ended with %d", code)
		}
		other.wantListed()
		other.wantNextGrant(g)
	})
}

func TestJobIsStoppedWhenItsLockIsReleased(t *testing.T) {
	inBothDirections(t, released, func(owner, other user) {
		g, job := owner.run("deploy", "web1")
		other.want(0, "release", g.args()...)
		other.wantNextGrant(g)
		if code := exitCode(owner.T, job.Wait()); code != exitLost {
			owner.Errorf("the job ended with %d, want %d", code, exitLost)
		}
	})
}
