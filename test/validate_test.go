package test

import (
	"context"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/etcdlock/etcdlock"
)

func isInvalid(t *testing.T, err error, texts ...string) {
	t.Helper()
	isError(t, err, etcdlock.ErrInvalid)
	for _, text := range texts {
		mentions(t, err, text)
	}
}

func TestBadArgumentsAreInvalidBeforeAnyRequest(t *testing.T) {
	t.Parallel()
	r, ctx := newRig(t, etcdlock.Config{}), t.Context()
	work := func(context.Context, etcdlock.Token) error { return nil }
	grantCalls := func(g etcdlock.Grant, mentions ...string) {
		_, err := r.Renew(ctx, g)
		isInvalid(t, err, mentions...)
		isInvalid(t, r.Release(ctx, g), mentions...)
	}
	for text, cause := range map[string]string{
		"": "empty", strings.Repeat("n", 1025): "1025 bytes", "a\nb": "control", "a\x00": "control", "\u0085": "control",
		"\xff": "not UTF-8",
	} {
		_, err := r.TryAcquire(ctx, text)
		isInvalid(t, err, "name", cause, "1024")
		_, err = r.Inspect(ctx, text)
		isInvalid(t, err, "name", cause, "1024")
		isInvalid(t, r.Do(ctx, text, work), "name", cause, "1024")
		_, err = r.Acquire(ctx, "x", etcdlock.WithHolder(text))
		isInvalid(t, err, "holder", cause, "256")
		grantCalls(etcdlock.Grant{Name: text, Holder: "a", Token: 1}, "name", cause)
		grantCalls(etcdlock.Grant{Name: "x", Holder: text, Token: 1}, "holder", cause)
	}
	grantCalls(etcdlock.Grant{Name: "x", Holder: "a"}, "token is 0", "1 or more")
	grantCalls(etcdlock.Grant{Name: "x", Holder: "a", Token: -1}, "token is -1")
	isInvalid(t, r.Do(ctx, "x", nil), "work")
	isInvalid(t, r.Do(ctx, "x", work, nil), "Option")
	_, err := r.Acquire(within(t, 0), "x")
	isError(t, err, context.DeadlineExceeded)
	equal(t, "the number of requests", r.sent(), 0)
}

func TestBadListsAndOptionsAreInvalidBeforeAnyRequest(t *testing.T) {
	t.Parallel()
	r, ctx := newRig(t, etcdlock.Config{}), t.Context()
	for _, empty := range [][]string{nil, {}} {
		isInvalid(t, r.DoAll(ctx, empty, nothing), "0 names", "1 to 32")
		isInvalid(t, r.DoAny(ctx, empty, noWork), "0 names", "1 to 1024")
	}
	isInvalid(t, r.DoAll(ctx, numbered("", 33), nothing), "33 names", "1 to 32")
	isInvalid(t, r.DoAny(ctx, numbered("", 1025), noWork), "1025 names", "1 to 1024")
	isInvalid(t, r.DoAll(ctx, []string{"a", "b"}, nil), "work")
	isInvalid(t, r.DoAny(ctx, []string{"a", "b"}, nil), "work")
	for text, cause := range map[string]string{
		"": "empty", strings.Repeat("n", 1025): "1025 bytes", "m\nb": "control", "\xff": "not UTF-8",
	} {
		isInvalid(t, r.DoAll(ctx, []string{"a", text, "z"}, nothing), "name", cause, "1024")
		isInvalid(t, r.DoAny(ctx, []string{"a", text, "z"}, noWork), "name", cause, "1024")
		isInvalid(t, r.Do(ctx, "x", nothing, etcdlock.WithNote(text)), "note", cause, "256")
		isInvalid(t, lastError(r.Observe(within(t, soon), text)), "name", cause, "1024")
		if text != "" {
			isInvalid(t, lastError(r.ListPrefix(ctx, text)), "prefix", cause, "1024")
		}
	}
	for _, take := range ways {
		isInvalid(t, take(ctx, r.Client, noWork, etcdlock.WithNote(strings.Repeat("n", 257))), "note has 257 bytes", "256")
		isInvalid(t, take(ctx, r.Client, noWork, etcdlock.WithMaxWait(-time.Second)), "WithMaxWait is -1s", "0 or more")
		isInvalid(t, take(ctx, r.Client, noWork, etcdlock.WithMinHold(-time.Second)), "WithMinHold is -1s", "from 0")
		for ttl, cause := range map[time.Duration]string{
			0: "is 0s", time.Second: "at least 2", -2 * time.Second: "is -2s", 2500 * time.Millisecond: "whole seconds",
			math.MaxInt64 / time.Second * time.Second: "WithTTL",
		} {
			isInvalid(t, take(ctx, r.Client, noWork, etcdlock.WithTTL(ttl)), "WithTTL", cause)
		}
		isInvalid(t, take(ctx, r.Client, noWork, etcdlock.WithMinHold(math.MaxInt64)), "WithMinHold", "from 0")
	}
	equal(t, "the number of requests", r.sent(), 0)
	equal(t, "the Stats", r.Stats(), etcdlock.Stats{})
}

func TestNonsenseConfigIsInvalid(t *testing.T) {
	for _, c := range []struct {
		cfg      etcdlock.Config
		mentions []string
	}{
		{etcdlock.Config{TTL: time.Second}, []string{"TTL is 1s", "at least 2"}},
		{etcdlock.Config{TTL: 10}, []string{"TTL is 10ns"}},
		{etcdlock.Config{TTL: -2 * time.Second}, []string{"TTL is -2s"}},
		{etcdlock.Config{TTL: 2500 * time.Millisecond}, []string{"whole seconds"}},
		{etcdlock.Config{RenewEvery: 4 * time.Second}, []string{"RenewEvery is 4s", "a third"}},
		{etcdlock.Config{RenewEvery: 3}, []string{"RenewEvery is 3ns"}},
		{etcdlock.Config{RenewEvery: -time.Second}, []string{"RenewEvery is -1s"}},
		{etcdlock.Config{Holder: strings.Repeat("h", 257)}, []string{"holder has 257 bytes", "256"}},
		{etcdlock.Config{Prefix: "/a\n"}, []string{"Prefix", "control"}},
	} {
		_, err := etcdlock.New(shared.Client(), c.cfg)
		isInvalid(t, err, c.mentions...)
	}
	_, err := etcdlock.New(nil, etcdlock.Config{})
	isInvalid(t, err, "nil")
}
