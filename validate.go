package etcdlock

import (
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	maxNameBytes   = 1024
	maxHolderBytes = 256
	maxAllNames    = 32
	maxAnyNames    = 1024
)

// invalid returns an error that matches [ErrInvalid]. The problem should give the cause and the limit.
func invalid(problem string) error {
	return fmt.Errorf("etcdlock: %w: %s", ErrInvalid, problem)
}

func checkName(name string) error { return checkText("name", name, maxNameBytes) }

// nameSet returns the names in order, without repeats.
func nameSet(names []string, most int) ([]string, error) {
	names = slices.Compact(slices.Sorted(slices.Values(names)))
	if len(names) == 0 || len(names) > most {
		return nil, invalid(fmt.Sprintf("there are %d names; want 1 to %d", len(names), most))
	}
	return names, nil
}

func checkHolder(holder string) error { return checkText("holder", holder, maxHolderBytes) }

func checkText(what, text string, maxBytes int) error {
	var problem string
	switch {
	case text == "":
		problem = "is empty"
	case len(text) > maxBytes:
		problem = fmt.Sprintf("has %d bytes", len(text))
	case !utf8.ValidString(text):
		problem = fmt.Sprintf("%q is not UTF-8", text)
	case strings.ContainsFunc(text, unicode.IsControl):
		problem = fmt.Sprintf("%q has a control character", text)
	default:
		return nil
	}
	return invalid(fmt.Sprintf("%s %s; want 1 to %d bytes of UTF-8 without control characters", what, problem, maxBytes))
}

func checkTTL(what string, ttl time.Duration) error {
	if ttl < 2*time.Second || ttl%time.Second != 0 || ttl > clientv3.MaxLeaseTTL*time.Second {
		return invalid(fmt.Sprintf("%s is %v; want whole seconds, at least 2 and at most %d", what, ttl, int64(clientv3.MaxLeaseTTL)))
	}
	return nil
}

// checkToken refuses tokens below 1. An absent key has a mod revision of 0, so a token of 0 would match a free lock.
func checkToken(token Token) error {
	if token < 1 {
		return invalid(fmt.Sprintf("token is %d; want 1 or more", token))
	}
	return nil
}
