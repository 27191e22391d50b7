package lease

import (
	"errors"
	"slices"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/etcdlock/etcdlock/internal/hedge"
	"github.com/etcdlock/etcdlock/internal/store"
)

func TestLockEndsNineTenthsOfATTLAfterTheLastGoodRenewalWasSent(t *testing.T) {
	for name, later := range map[string]answer{
		"silence":                   {after: never},
		"a former leader's answers": {keepalive: &store.Keepalive{TTL: ttl, Term: raftTerm - 1}},
		"a former leader's denial":  {keepalive: &store.Keepalive{Term: raftTerm - 1}},
		"refusals":                  {err: rpctypes.ErrPermissionDenied},
	} {
		t.Run(name, func(t *testing.T) {
			onFakeTime(t, func(t *testing.T, f *fixture) {
				f.follow(script{"renew": func(r request) answer {
					if r.at <= 6*time.Second {
						return answer{after: 2 * time.Second}
					}
					return later
				}})
				why := f.awaitLoss(f.hold(f.reserve("/p/a", false)))
				f.wantTime("lost", 15*time.Second, 15*time.Second)
				if errors.Is(why, hedge.ErrUnavailable) || errors.Is(why, rpctypes.ErrPermissionDenied) {
					t.Errorf("the loss matches the failure that led to it: %v", why)
				}
				renewals := len(f.sent("renew"))
				f.follow(nil)
				f.until(time.Minute)
				f.wantSent("renew", renewals)
				f.wantLeases(0)
			})
		})
	}
}

func TestFirstTermRunsFromTheSendingOfTheGrantForTheTTLThatEtcdGave(t *testing.T) {
	onFakeTime(t, func(_ *testing.T, f *fixture) {
		f.follow(script{"grant": always(answer{after: time.Second, ttl: 20 * time.Second}), "renew": always(answer{after: never})})
		_ = f.awaitLoss(f.hold(f.reserve("/p/a", false)))
		f.wantTime("lost", 18*time.Second, 18*time.Second)
	})
}

func TestAllLocksOnALeaseAreLostAtItsDeadline(t *testing.T) {
	onFakeTime(t, func(_ *testing.T, f *fixture) {
		f.follow(script{"renew": always(answer{after: never})})
		same := f.onOneLease("/p/a", "/p/b")
		for _, l := range []*lock{f.hold(same[0]), f.hold(same[1])} {
			_ = f.awaitLoss(l)
			f.wantTime("lost", 9*time.Second, 9*time.Second)
		}
	})
}

// pause keeps a lease's timers from firing, as if the process were stopped.
func pause(r *Reservation) {
	r.lease.pool.mu.Lock()
	defer r.lease.pool.mu.Unlock()
	r.lease.expiry.Stop()
	r.lease.renewal.Stop()
}

func TestLossIsKnownAfterAPauseBeforeAnyTimerFires(t *testing.T) {
	for name, ask := range map[string]func(*fixture, *lock) error{
		"Term":   func(_ *fixture, l *lock) error { _, err := l.Term(); return err },
		"Detach": func(_ *fixture, l *lock) error { return l.Detach() },
		"Put":    func(f *fixture, l *lock) error { return f.put(l.Reservation) },
		"Hold":   func(f *fixture, l *lock) error { return l.Hold(f.t.Context(), l.keys, token, l) },
	} {
		t.Run(name, func(t *testing.T) {
			onFakeTime(t, func(t *testing.T, f *fixture) {
				l := f.hold(f.reserve("/p/a", false))
				pause(l.Reservation)
				f.until(9*time.Second - 1)
				if _, err := l.Term(); err != nil {
					t.Fatalf("lost early: %v", err)
				}
				if f.until(9 * time.Second); ask(f, l) == nil {
					t.Fatal("the lease is taken for live")
				}
				_ = f.awaitLoss(l)
				f.wantTime("told", 9*time.Second, 9*time.Second)
				f.wantSent("put", 1)
			})
		})
	}
}

func TestLateAnswerRevivesNothing(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		//nolint:unparam // The script sets the signature.
		f.follow(script{"renew": func(request) answer { time.Sleep(7 * time.Second); return answer{} }})
		l := f.hold(f.reserve("/p/a", false))
		f.until(4 * time.Second)
		pause(l.Reservation)
		f.until(10 * time.Second) // The renewal, had it come in time, would have been good until 12 s.
		if _, err := l.Term(); err == nil || slices.Contains(l.told(), nil) {
			t.Fatalf("the lease lives on: %v, and its holder was told %v", err, l.told())
		}
		f.until(time.Minute)
		f.wantSent("renew", 1)
	})
}

func TestRenewalCountsOnlyIfTheReadSawNoNewerTerm(t *testing.T) {
	for _, c := range []struct {
		keepalive store.Keepalive
		want      error
	}{
		{store.Keepalive{TTL: ttl, Term: 5}, nil},
		{store.Keepalive{TTL: ttl, Term: 6}, nil},
		{store.Keepalive{TTL: ttl, Term: 4}, ErrOldLeader},
		{store.Keepalive{Term: 4}, ErrOldLeader},
		{store.Keepalive{}, ErrOldLeader},
		{store.Keepalive{Term: 5}, ErrGone},
	} {
		if err := Judge(c.keepalive, 5); !errors.Is(err, c.want) {
			t.Errorf("%+v beside a read in term 5: got %v, want %v", c.keepalive, err, c.want)
		}
	}
}

func TestLeaseIsRenewedOnTimeWhetherHeldOrIdle(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.follow(script{"renew": always(answer{after: time.Second})})
		l := f.hold(f.reserve("/p/a", false))
		f.until(29 * time.Second)
		drop(l.Reservation)
		f.until(time.Minute)
		for i, r := range f.wantSent("renew", 20) {
			if r.at != time.Duration(i+1)*renewEvery || len(r.keys) != 1 || (r.keys[0] == "/p/a") != (i < 9) {
				t.Errorf("renewal %d was at %v, and read %v", r.n, r.at, r.keys)
			}
		}
		if !slices.Equal(l.told(), make([]error, 9)) {
			t.Errorf("the holder was told %v", l.told())
		}
	})
}

func TestRenewalsThatAreDueAtAboutTheSameTimeGoTogetherAndNeverLate(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		for _, at := range []time.Duration{10 * time.Millisecond, 290 * time.Millisecond} {
			f.until(at)
			f.reserve("/p/a", false)
		}
		f.until(renewEvery)
		if sent := f.wantSent("renew", 2); sent[0].at != renewEvery || sent[1].at != renewEvery {
			t.Fatalf("renewed at %v and %v", sent[0].at, sent[1].at)
		}
	})
}

func TestFailedRenewalIsTriedAgainAtOnce(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.follow(script{"renew": func(r request) answer {
			return answer{keepalive: &store.Keepalive{TTL: ttl, Term: uint64(r.n)}}
		}})
		l := f.hold(f.reserve("/p/a", false))
		f.until(renewEvery + 20*time.Millisecond)
		term, err := l.Term()
		if told := l.told(); err != nil || time.Until(term.ValidUntil()) < 8900*time.Millisecond ||
			len(told) != 2 || !errors.Is(told[0], ErrOldLeader) || told[1] != nil {
			t.Fatalf("%v left: %v; told %v", time.Until(term.ValidUntil()), err, told)
		}
	})
}

func TestHealthyHolderKeepsItsLockThroughAnOutageOfAlmostSixSeconds(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		l := f.hold(f.reserve("/p/a", false))
		f.follow(script{"renew": always(answer{err: hedge.ErrNoAnswer})})
		f.until(8500 * time.Millisecond)
		if n := len(f.sent("renew")); n > 45 {
			t.Errorf("%d renewals in the outage", n)
		}
		f.follow(nil)
		if f.until(time.Minute); len(l.lost) > 0 {
			t.Fatal(<-l.lost)
		}
	})
}

func TestRefusedRenewalIsTriedAgainOnceASecond(t *testing.T) {
	onFakeTime(t, func(_ *testing.T, f *fixture) {
		f.follow(script{"renew": always(answer{err: rpctypes.ErrAuthFailed})})
		f.reserve("/p/a", false)
		f.until(8500 * time.Millisecond)
		f.wantSent("renew", 6)
	})
}

func TestSilentRenewalIsReportedAfterAThirdOfATTLAndStillCounts(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.follow(script{"renew": always(answer{after: 4 * time.Second})})
		l := f.hold(f.reserve("/p/a", false))
		if f.until(renewEvery + ttl/3 - 1); len(l.told()) > 0 {
			t.Fatalf("told early: %v", l.told())
		}
		if f.until(renewEvery + ttl/3); len(l.told()) != 1 || !errors.Is(l.told()[0], hedge.ErrUnavailable) {
			t.Fatalf("told %v", l.told())
		}
		if f.until(time.Minute); len(l.lost) > 0 {
			t.Fatal(<-l.lost)
		}
	})
}

func TestLeaseThatEtcdNoLongerHasIsLostAtItsNextRenewal(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.follow(script{"renew": always(answer{keepalive: &store.Keepalive{Term: raftTerm}})})
		l := f.hold(f.reserve("/p/a", false))
		if why := f.awaitLoss(l); !errors.Is(why, ErrGone) {
			t.Fatal(why)
		}
		f.wantTime("lost", renewEvery, renewEvery)
		f.awaitClear(l.Drop(token, time.Time{}))
		f.wantSent("delete", 0)
	})
}

func TestRemovedRecordEndsThatLockAlone(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.follow(script{"renew": always(answer{found: map[string]*mvccpb.KeyValue{"/p/a": nil}})})
		same := f.onOneLease("/p/a", "/p/b")
		removed, kept := f.hold(same[0]), f.hold(same[1])
		if why := f.awaitLoss(removed); !errors.Is(why, ErrRemoved) {
			t.Fatal(why)
		}
		f.wantTime("lost", renewEvery, renewEvery)
		if f.until(time.Minute); len(kept.lost) > 0 {
			t.Fatal(<-kept.lost)
		}
	})
}

func TestRecordIsOwnedOnlyWithItsTokenAndItsLease(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		r := f.reserve("/p/a", false)
		id := int64(r.ID())
		for kv, want := range map[*mvccpb.KeyValue]bool{
			nil: false, {ModRevision: 7, Lease: id}: true, {ModRevision: 8, Lease: id}: false, {ModRevision: 7, Lease: id + 1}: false,
		} {
			if r.Owns(kv, 7) != want {
				t.Errorf("owning %v is not %v", kv, want)
			}
		}
	})
}

func TestReturnedLockHasSixTenthsOfATTLLeft(t *testing.T) {
	for name, c := range map[string]struct {
		asked, held time.Duration
		renewal     answer
		err         error
	}{
		"a fresh lease":      {asked: 2900 * time.Millisecond, held: 2900 * time.Millisecond, renewal: answer{after: never}},
		"a slow renewal":     {asked: 3100 * time.Millisecond, held: 4 * time.Second, renewal: answer{after: time.Second}},
		"a silent renewal":   {asked: 3100 * time.Millisecond, held: 8100 * time.Millisecond, renewal: answer{after: never}, err: hedge.ErrUnavailable},
		"a lease that ends":  {asked: 8700 * time.Millisecond, held: 9 * time.Second, renewal: answer{after: never}, err: hedge.ErrUnavailable},
		"a renewal, refused": {asked: 4 * time.Second, held: 4 * time.Second, renewal: answer{err: rpctypes.ErrAuthFailed}, err: rpctypes.ErrAuthFailed},
	} {
		t.Run(name, func(t *testing.T) {
			onFakeTime(t, func(t *testing.T, f *fixture) {
				f.follow(script{"renew": always(c.renewal)})
				r := f.reserve("/p/a", false)
				f.until(c.asked)
				_, err := f.tryHold(r)
				if term, _ := r.Term(); !errors.Is(err, c.err) || err == nil && time.Until(term.ValidUntil()) < 6*time.Second {
					t.Fatalf("%v left: %v", time.Until(term.ValidUntil()), err)
				}
				if c.held < 9*time.Second {
					f.wantTime("answered", c.held, c.held)
				} else {
					f.wantTime("answered", c.held, c.held+hedgeDelay)
				}
			})
		})
	}
}

func TestLockIsGrantedOnALinkSoSlowThatNoTermIsFresh(t *testing.T) {
	onFakeTime(t, func(_ *testing.T, f *fixture) {
		slow := always(answer{after: 3500 * time.Millisecond})
		f.follow(script{"grant": slow, "renew": slow, "put": slow})
		f.hold(f.reserve("/p/a", false))
		f.wantTime("held", 7*time.Second, 7*time.Second)
	})
}

func TestDetachedLeaseIsNeitherRenewedNorUsedAgainAndKeepsItsRecord(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		l := f.hold(f.reserve("/p/a", false))
		err := l.Detach()
		if term, _ := l.Term(); err != nil || time.Until(term.ValidUntil()) != 9*time.Second {
			t.Fatalf("got %v, %v", term, err)
		}
		f.until(time.Minute)
		f.wantSent("renew", 0)
		f.wantSent("delete", 0)
		if f.reserve("/p/b", false).ID() == l.ID() || len(l.lost) > 0 {
			t.Fatal("the lease was used again, or reported lost")
		}
	})
}

func TestLockIsNotReturnedOnATermThatGrewOldWhileTheGrantWasUnderWay(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.follow(script{"put": always(answer{after: 4900 * time.Millisecond}), "renew": func(r request) answer {
			return answer{after: time.Duration(r.n-1) * never}
		}})
		r := f.reserve("/p/a", false)
		f.until(renewEvery - time.Millisecond)
		if _, err := f.tryHold(r); !errors.Is(err, hedge.ErrUnavailable) {
			t.Fatalf("got %v at %v, on a term that ends at 12s", err, f.now())
		}
	})
}

func TestReportOfSilenceThatTheAnswerOvertakesIsDropped(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		f.explaining = 50 * time.Millisecond
		f.follow(script{"renew": always(answer{after: ttl/3 + time.Millisecond})})
		l := f.hold(f.reserve("/p/a", false))
		if f.until(7 * time.Second); !slices.Equal(l.told(), []error{nil}) {
			t.Fatalf("the holder was told %v", l.told())
		}
	})
}

// A suspend ages a term by the wall clock, and leaves the renewal's timer where it was.
func TestHoldAfterASuspendRenewsAtOnce(t *testing.T) {
	onFakeTime(t, func(_ *testing.T, f *fixture) {
		f.pool.cfg.TTL, f.pool.cfg.RenewEvery = time.Minute, 18*time.Second
		idle := f.reserve("/p/a", false)
		drop(idle)
		idle.lease.term.Store(&Term{From: time.Now().Add(-20 * time.Second), TTL: time.Minute})
		f.hold(f.reserve("/p/a", false))
		f.wantTime("held", 0, hedgeDelay)
	})
}

// A process can pause between the end of its Client's life and the end of its locks.
func TestTermRunsOutAfterThePoolHasClosedToo(t *testing.T) {
	onFakeTime(t, func(t *testing.T, f *fixture) {
		l := f.hold(f.reserve("/p/a", false))
		f.close()
		if _, err := l.Term(); err != nil {
			t.Fatal(err)
		}
		f.until(9 * time.Second)
		if _, err := l.Term(); err == nil {
			t.Fatal("the lease is trusted at its deadline")
		}
	})
}
