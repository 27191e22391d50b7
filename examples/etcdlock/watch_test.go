//go:build linux || darwin

package main

import (
	"fmt"
	"regexp"
	"runtime"
	"strings"
	"syscall"
	"testing"
)

func TestWatchPrintsALineNowAndOneForEachChange(t *testing.T) {
	t.Parallel()
	name := unique("watched")
	text, json := start(t, cluster.Endpoints(), "watch", name), start(t, cluster.Endpoints(), "watch", "--json", name)
	want := func(is, fields string) {
		t.Helper()
		if line := text.line(); !regexp.MustCompile(`^\d{4}-\S+ ` + name + " is " + is + "$").MatchString(line) {
			t.Fatalf("got %q; want %q", line, is)
		}
		json.wantLine(fmt.Sprintf(`{"name":%q,%s}`, name, fields))
	}
	want("free", `"held":false`)
	for range 2 {
		lock := rival(t, name)
		token := lock.Token().String()
		want("held by rival with token "+token, `"held":true,"holder":"rival","token":`+token)
		check(t, lock.Release(patiently(t)))
		want("free", `"held":false`)
	}
	text.signal(syscall.SIGTERM)
	text.wantExit(143, "")
}

func TestWatchTellsOfAnOutageAndGoesOn(t *testing.T) {
	t.Parallel()
	name, link := unique("watched"), cluster.Link()
	p := start(t, link.Endpoints(), "watch", "--json", name)
	p.line()
	link.Cut()
	tooLate := start(t, link.Endpoints(), "watch", name)
	eventually(t, "word of the outage", func() bool { return strings.Contains(p.stderr(), "still watching") })
	tooLate.wantExit(exitUnavailable, "unreachable")
	link.Heal()
	eventually(t, "word of its end", func() bool { return strings.Contains(p.stderr(), "etcd is back") })
	// Nothing changed meanwhile, so the next line is the grant.
	p.wantLine(fmt.Sprintf(`{"name":%q,"held":true,"holder":"rival","token":%d}`, name, rival(t, name).Token()))
}

func TestWatchEndsWithItsReaderThoughNothingChanges(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux is known to report a broken pipe before a write")
	}
	t.Parallel()
	p := start(t, cluster.Endpoints(), "watch", unique("watched"))
	p.line()
	check(t, p.stdout.Close())
	p.wantExit(141, "")
}
