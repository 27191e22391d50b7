// Package connect reaches etcd as etcdctl would: it has etcdctl's global flags, and reads their ETCDCTL_ variables.
package connect

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/term"

	"github.com/etcdlock/etcdlock/examples/etcdlock/internal/timeflag"
)

// UsageError is a mistake in the flags or the variables. It never quotes a secret.
type UsageError string

func (e UsageError) Error() string { return string(e) }

func usage(format string, args ...any) error { return UsageError(fmt.Sprintf(format, args...)) }

// Flags say which etcd to use, and how. Call Load before any other method.
type Flags struct {
	DialTimeout, CommandTimeout timeflag.Value // zero unless they were given

	set                             *pflag.FlagSet
	endpoints                       []string
	domain, service                 string
	insecureDiscovery               bool
	tls                             clientv3.SecureConfig
	user, password, token           string
	keepaliveTime, keepaliveTimeout timeflag.Value
	maxSend, maxReceive             int
}

// AddFlags adds etcdctl's flags to a command's.
func AddFlags(command *pflag.FlagSet) *Flags {
	set := pflag.NewFlagSet("etcdctl", pflag.ContinueOnError)
	f := &Flags{set: set}
	f.keepaliveTime.Duration, f.keepaliveTimeout.Duration = 10*time.Second, 5*time.Second
	set.StringArrayVar(&f.endpoints, "endpoints", []string{defaultEndpoint},
		"etcd's `ADDRESSES`, with commas or white space between them")
	set.StringVarP(&f.domain, "discovery-srv", "d", "", "find the endpoints in the SRV records of `DOMAIN`")
	set.StringVar(&f.service, "discovery-srv-name", "", "the `SUFFIX` of those records' service name")
	set.BoolVar(&f.insecureDiscovery, "insecure-discovery", true, "accept SRV records without TLS")
	set.StringVar(&f.tls.Cacert, "cacert", "", "trust the CA certificates in `FILE`")
	set.StringVar(&f.tls.Cert, "cert", "", "present the client certificate in `FILE`")
	set.StringVar(&f.tls.Key, "key", "", "the `FILE` with that certificate's key")
	set.BoolVar(&f.tls.InsecureTransport, "insecure-transport", true,
		"use no TLS unless a scheme or a file asks for it; if false, use TLS with the system's CAs")
	set.BoolVar(&f.tls.InsecureSkipVerify, "insecure-skip-tls-verify", false, "use TLS, and trust any server")
	set.StringVar(&f.user, "user", "", "log in as `NAME[:PASSWORD]`")
	set.StringVar(&f.password, "password", "", "the user's `PASSWORD`")
	set.StringVar(&f.token, "auth-jwt-token", "", "present this `JWT` in place of a login")
	set.Var(&f.DialTimeout, "dial-timeout",
		"wait this long for a quorum at the start; by default about 5s, or 15s if a login goes unanswered")
	set.Var(&f.CommandTimeout, "command-timeout",
		"the limit for status, list, renew and release, and their default --dial-timeout")
	set.Var(&f.keepaliveTime, "keepalive-time", "ping a connection that has been silent this long")
	set.Var(&f.keepaliveTimeout, "keepalive-timeout", "drop it if the answer takes longer than this")
	set.IntVar(&f.maxSend, "max-request-bytes", 0, "send no message larger than `BYTES`")
	set.IntVar(&f.maxReceive, "max-recv-bytes", 0, "accept no message larger than `BYTES`")
	set.VisitAll(func(flag *pflag.Flag) { flag.Usage += " ($" + variable(flag) + ")" })
	command.AddFlagSet(set)
	return f
}

func variable(flag *pflag.Flag) string {
	return "ETCDCTL_" + strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_"))
}

// CheckValue refuses what an unset shell variable leaves: an empty value or, without quotes, the next flag as the
// value. Either could mean another lock, and the second a password in a message or a record.
func CheckValue(flag *pflag.Flag, mayBeEmpty bool) error {
	switch value := flag.Value.String(); {
	case !flag.Changed:
	case value == "" && !mayBeEmpty:
		return usage("--%s is empty", flag.Name)
	case isFlag(value):
		return usage("--%s is followed by a flag; want its value", flag.Name)
	}
	return nil
}

func isFlag(arg string) bool { return strings.HasPrefix(arg, "-") }

// Load checks the flags, completes them from the environment, and asks for a password if one is missing. The variables
// are not the flags' defaults, because the help would print those. Args are the arguments that were not flags.
func (f *Flags) Load(args []string) error {
	for _, flag := range f.all() {
		if err := f.check(flag, args); err != nil {
			return err
		}
		// Setting the Value leaves Changed false, so Changed still tells a flag from a variable.
		if value := os.Getenv(variable(flag)); !flag.Changed && value != "" && flag.Value.Set(value) != nil {
			return usage("%s is malformed", variable(flag))
		}
	}
	if f.maxReceive > 0 && f.maxSend > f.maxReceive {
		return usage("--max-request-bytes is more than --max-recv-bytes")
	}
	if err := f.loadEndpoints(); err != nil {
		return err
	}
	if _, err := f.config(); err != nil {
		return err
	}
	return f.loadLogin()
}

func (f *Flags) all() (flags []*pflag.Flag) {
	f.set.VisitAll(func(flag *pflag.Flag) { flags = append(flags, flag) })
	return flags
}

func (f *Flags) check(flag *pflag.Flag, args []string) error {
	switch {
	case !flag.Changed || flag.Name == "password":
		return nil
	case flag.Name == "endpoints" && slices.ContainsFunc(f.endpoints, isFlag):
		return usage("--endpoints is followed by a flag; want its value")
	case flag.Value.Type() == "bool" && flag.Value.String() == "true" && len(args) > 0 &&
		(strings.EqualFold(args[0], "false") || strings.EqualFold(args[0], "true")):
		// That would be the lock's name, and "false" would get the opposite of the security that was meant.
		return usage("want --%s=%s, with an equals sign", flag.Name, strings.ToLower(args[0]))
	}
	return CheckValue(flag, slices.Contains([]string{"user", "auth-jwt-token", "discovery-srv-name"}, flag.Name))
}

// loadLogin leaves either a token, or a user and a password, or nothing.
func (f *Flags) loadLogin() error {
	userFlag, passwordFlag := f.set.Changed("user"), f.set.Changed("password")
	// As in etcdctl a token beats a user, but here only a flag beats a flag.
	if f.token = strings.TrimSpace(f.token); f.token != "" && (!userFlag || f.set.Changed("auth-jwt-token")) {
		f.user, f.password = "", ""
		// gRPC would refuse to send it, with an error that looks like an outage.
		if strings.ContainsFunc(f.token, func(r rune) bool { return r < ' ' || r > '~' }) {
			return usage("--auth-jwt-token has a line break, or another character that no JWT has")
		}
		return nil
	}
	f.token = ""
	if f.user == "" {
		if passwordFlag && f.password != "" {
			return usage("--password needs --user")
		}
		return nil
	}
	// With a password beside it, etcdctl takes a colon for part of the name. That holds here when both are flags or
	// both are variables. Otherwise there are two passwords, and the flag's wins.
	if name, inline, ok := strings.Cut(f.user, ":"); ok && (f.password == "" || userFlag != passwordFlag) {
		f.user = name
		if f.password == "" || userFlag {
			f.password = inline
		}
	}
	// Only a terminal is asked: any other stdin belongs to the job.
	if stdin := int(os.Stdin.Fd()); f.password == "" && term.IsTerminal(stdin) {
		fmt.Fprint(os.Stderr, "Password: ")
		typed, err := term.ReadPassword(stdin)
		fmt.Fprintln(os.Stderr)
		if err != nil {
			return fmt.Errorf("reading the password: %w", err)
		}
		f.password = string(typed)
	}
	if f.user == "" || f.password == "" {
		return usage("--user needs a name and a password; set ETCDCTL_PASSWORD, or give NAME:PASSWORD")
	}
	return nil
}
