package test

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/etcdlock/etcdlock"
)

func TestEventsTellALocksStoryInOrder(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{Holder: "a", RenewEvery: 100 * time.Millisecond})
	first := r.rival().lock("x")
	result := r.acquireLater(within(t, soon), "x")
	r.awaitEvents(etcdlock.EventRefused, 1)
	noError(t, first.Release(t.Context()))
	lock, err := result()
	noError(t, err)
	r.awaitEvents(etcdlock.EventRenewed, 1)
	noError(t, lock.Release(t.Context()))
	noError(t, r.Close())

	story := slices.CompactFunc(r.events, func(a, b etcdlock.Event) bool { return a.Kind == "renewed" && b.Kind == "renewed" })
	var kinds []etcdlock.EventKind
	for _, e := range story {
		kinds = append(kinds, e.Kind)
	}
	equal(t, "the story", fmt.Sprint(kinds), "[refused granted renewed released]")
	refused, granted, renewed, released := story[0], story[1], story[2], story[3]
	equal(t, "the refused", refused.Grant, etcdlock.Grant{Name: "x", Holder: "a"})
	isError(t, refused.Err, etcdlock.ErrHeld)
	for _, e := range story[1:] {
		equal(t, "the grant", e.Grant, lock.Grant())
		noError(t, e.Err)
	}
	if refused.Waited <= 0 || granted.Waited <= refused.Waited || renewed.Held <= 0 || released.Held <= renewed.Held {
		t.Fatalf("the times do not add up: %+v", story)
	}
}

func TestStuckOnEventCostsNoLock(t *testing.T) {
	t.Parallel()
	unstick := make(chan struct{})
	defer close(unstick)
	r := newRig(t, etcdlock.Config{TTL: 5 * time.Second, OnEvent: func(etcdlock.Event) { <-unstick }})
	lock := r.lock("x")
	outlive(t, lock)
	noError(t, lock.Release(t.Context()))
}

func TestEventLogsAsAGroupOfWhatIsSet(t *testing.T) {
	var out strings.Builder
	slog.New(slog.NewTextHandler(&out, nil)).Info("lock", "event", etcdlock.Event{
		Kind: etcdlock.EventLost, Grant: etcdlock.Grant{Name: "x", Holder: "a", Token: 7},
		Held: time.Second, Err: errors.New("gone"),
	})
	_, got, _ := strings.Cut(out.String(), "msg=lock ")
	equal(t, "the line", got, "event.kind=lost event.name=x event.holder=a event.token=7 event.held=1s event.error=gone\n")
}
