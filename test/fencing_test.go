package test

import (
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/etcdlock/etcdlock"
)

func TestParseTokenTakesOnlyPositiveDecimals(t *testing.T) {
	for _, token := range []etcdlock.Token{1, 42, math.MaxInt64} {
		got, err := etcdlock.ParseToken(token.String())
		noError(t, err)
		equal(t, "the token", got, token)
	}
	for _, text := range []string{"", "0", "-1", "+1", " 1", "1\n", "0x1", "1_0", "1.0", "9223372036854775808"} {
		_, err := etcdlock.ParseToken(text)
		isInvalid(t, err, "token", "from 1 to")
	}
}

func TestFenceRaisesItsMarkFirstAndForGood(t *testing.T) {
	var fence etcdlock.Fence
	never := func() error { t.Fatal("the access ran"); return nil }
	isInvalid(t, fence.Do(0, never), "token")
	isError(t, fence.Do(5, func() error { return errWork }), errWork)
	noError(t, fence.Do(5, func() error { return nil }))
	func() {
		defer func() { _ = recover() }()
		_ = fence.Do(7, func() error { panic(errWork) })
	}()
	err := fence.Do(6, never)
	isError(t, err, etcdlock.ErrStale)
	stale, _ := errors.AsType[*etcdlock.StaleError](err)
	equal(t, "the refusal", *stale, etcdlock.StaleError{Token: 6, Largest: 7})
}

func TestFenceAdmitsTokensOnlyInOrder(t *testing.T) {
	var fence etcdlock.Fence
	var admitted []int
	tokens := rand.New(rand.NewPCG(1, 2)).Perm(500)
	together(len(tokens), func(i int) error {
		return fence.Do(etcdlock.Token(tokens[i]+1), func() error { admitted = append(admitted, tokens[i]); return nil })
	})
	if !slices.IsSorted(admitted) || !slices.Contains(admitted, len(tokens)-1) {
		t.Fatalf("admitted %v", admitted)
	}
}

func TestFencedReadShutsOutTheOldHolderBeforeTheNewOneWrites(t *testing.T) {
	t.Parallel()
	r := newRig(t, etcdlock.Config{})
	var fence etcdlock.Fence
	balance := 100
	read := func(lock *etcdlock.Lock) (value int) {
		noError(t, fence.Do(lock.Token(), func() error { value = balance; return nil }))
		return value
	}
	write := func(lock *etcdlock.Lock, value int) error {
		return fence.Do(lock.Token(), func() error { balance = value; return nil })
	}

	old := r.lock("x")
	oldRead := read(old)
	shared.ExpireLease(r.key("x")) // The old holder pauses past its lease.
	next := r.rival().lock("x")
	nextRead := read(next)
	isError(t, write(old, oldRead+1), etcdlock.ErrStale)
	noError(t, write(next, nextRead+10))
	isError(t, write(old, oldRead+1), etcdlock.ErrStale)
	equal(t, "the balance", balance, 110)
}

// The shards are part of the record format. The expected values come from the CRC-32 of another implementation.
func TestShardsAreFixed(t *testing.T) {
	for name, shard := range map[string]int{"account/42": 10, "123456789": 2, "a": 7, "a/": 4, "日本語": 5} {
		equal(t, "the shard of "+name, etcdlock.Shard(name), shard)
	}
}
