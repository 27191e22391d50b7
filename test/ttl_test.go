package test

// WithTTL.

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/etcdlock/etcdlock"
)

func nthTTL(i int) etcdlock.Option { return etcdlock.WithTTL(longTTL + time.Duration(i)*time.Second) }

// The zero Config renews every 3 s, which is too seldom for this lock.
func TestLockWithATTLOfTwoSecondsIsKeptAndThenFreesItselfAlone(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{})
	plain, short := r.lock("plain"), r.lock("short", etcdlock.WithTTL(2*time.Second))
	equal(t, "its lease's TTL", r.leaseState(r.leaseOf("short")).GrantedTTL, 2)
	equal(t, "the other lock's", r.leaseState(r.leaseOf("plain")).GrantedTTL, 10)
	outlive(t, short)
	equal(t, "its being trusted for under 2 s", time.Until(short.ValidUntil()) <= 1800*time.Millisecond, true)
	noError(t, r.Close())
	r.awaitFree("short")
	noError(t, plain.Release(t.Context()))
}

func TestLockWithALongTTLIsStillRenewedEachRenewEvery(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{RenewEvery: often})
	lock := r.lock("x", etcdlock.WithTTL(time.Hour))
	granted := time.Now()
	eventually(t, "a renewal", func() bool { return lock.ValidUntil().After(granted.Add(time.Hour / 10 * 9)) })
}

func TestClientUsesAnyNumberOfTTLsOverTimeAndRenewsFewLeases(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	lease := r.warm()
	for i := range 100 {
		noError(t, r.Do(t.Context(), "x", nothing, nthTTL(1+i)))
	}
	if n := r.Stats().Leases; n > 64 {
		t.Fatalf("%d leases are being renewed", n)
	}
	r.lock("x")
	equal(t, "the lease of Config.TTL", r.leaseOf("x"), lease)
}

func TestMoreThan64TTLsAtOnceAreInvalid(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{TTL: longTTL})
	locks := make([]*etcdlock.Lock, 64)
	noError(t, errors.Join(together(len(locks), func(i int) (err error) {
		locks[i], err = r.Acquire(within(t, soon), fmt.Sprint(i), nthTTL(i))
		return err
	})...))
	for _, take := range ways {
		isInvalid(t, take(within(t, soon), r.Client, noWork, nthTTL(64)), "6m4s", "64 different TTLs")
	}
	r.lock("a TTL that is in use", nthTTL(7))
	noError(t, locks[1].Release(t.Context()))
	r.lock("x", nthTTL(64))
	equal(t, "the locks held", r.Stats().Held, 65)
}
