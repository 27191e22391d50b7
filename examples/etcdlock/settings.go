package main

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"golang.org/x/term"
)

// settings are the flags that every command has.
type settings struct {
	flags          *pflag.FlagSet
	endpoints      []string
	tls            clientv3.SecureConfig
	user, password string
	prefix, holder string
	ttl            duration
}

func newSettings(flags *pflag.FlagSet) *settings {
	s := &settings{flags: flags, tls: clientv3.SecureConfig{InsecureTransport: true}, ttl: duration{10 * time.Second}}
	flags.StringSliceVar(&s.endpoints, "endpoints", []string{"127.0.0.1:2379"},
		"etcd's `ADDRESSES`, with commas between them ($ETCDCTL_ENDPOINTS)")
	flags.StringVar(&s.tls.Cacert, "cacert", "", "trust the CA certificates in `FILE` ($ETCDCTL_CACERT)")
	flags.StringVar(&s.tls.Cert, "cert", "", "present the client certificate in `FILE` ($ETCDCTL_CERT)")
	flags.StringVar(&s.tls.Key, "key", "", "the `FILE` with that certificate's key ($ETCDCTL_KEY)")
	flags.StringVar(&s.user, "user", "", "log in as `NAME[:PASSWORD]` ($ETCDCTL_USER)")
	flags.StringVar(&s.password, "password", "", "the user's `PASSWORD` ($ETCDCTL_PASSWORD)")
	flags.StringVar(&s.prefix, "prefix", "/etcdlock", "keep locks under `PREFIX` in etcd")
	flags.StringVar(&s.holder, "holder", "", "the `IDENTITY` in the lock's record (run's default is hostname:pid)")
	flags.Var(&s.ttl, "ttl", "the lease of a new lock, in whole seconds from 2")
	return s
}

// etcdConfig checks the flags and completes them from the environment. The variables are not the flags' defaults,
// because the help would print those.
func (s *settings) etcdConfig() (*clientv3.Config, error) {
	// An unset shell variable leaves a value empty or, without quotes, makes the next flag the value. Either could mean
	// another lock, and the second a password in a message or a record.
	for _, name := range []string{"endpoints", "cacert", "cert", "key", "user", "prefix", "holder"} {
		flag := s.flags.Lookup(name)
		if value := flag.Value.String(); flag.Changed && value == "" && name != "user" {
			return nil, usage("--%s is empty", name)
		} else if isFlag(value) || name == "endpoints" && slices.ContainsFunc(s.endpoints, isFlag) {
			return nil, usage("--%s is followed by a flag; want its value", name)
		}
	}
	if s.ttl.Duration < 2*time.Second || s.ttl.Duration%time.Second != 0 {
		return nil, usage("--ttl is %v; want whole seconds, at least 2", s.ttl.Duration)
	}
	for _, name := range []string{"endpoints", "cacert", "cert", "key", "user", "password"} {
		variable := "ETCDCTL_" + strings.ToUpper(name)
		// Setting the Value leaves Changed false, so Changed still tells a flag from a variable.
		if flag, value := s.flags.Lookup(name), os.Getenv(variable); !flag.Changed && value != "" {
			if flag.Value.Set(value) != nil {
				return nil, usage("%s is malformed", variable)
			}
		}
	}

	var endpoints []string
	for _, endpoint := range s.endpoints {
		if strings.Contains(endpoint, "@") && !strings.HasPrefix(endpoint, "unix") {
			return nil, usage("an endpoint cannot carry a user or a password; use --user")
		}
		if endpoint = strings.TrimSpace(endpoint); endpoint != "" {
			endpoints = append(endpoints, endpoint)
		}
	}
	if len(endpoints) == 0 {
		return nil, usage("--endpoints is empty")
	}
	config, err := clientv3.NewClientConfig(&clientv3.ConfigSpec{Endpoints: endpoints, Secure: &s.tls}, zap.NewNop())
	if err != nil {
		return nil, usage("cannot use --cacert, --cert and --key: %w", err)
	}
	config.Username, config.Password, err = s.login()
	return config, err
}

func isFlag(arg string) bool { return strings.HasPrefix(arg, "-") }

func (s *settings) login() (user, password string, err error) {
	userFlag, passwordFlag := s.flags.Changed("user"), s.flags.Changed("password")
	user, password = s.user, s.password
	if user == "" {
		if passwordFlag && password != "" {
			return "", "", usage("--password needs --user")
		}
		return "", "", nil
	}
	// With a password beside it, etcdctl takes a colon for part of the name. That holds here when both are flags or
	// both are variables. Otherwise there are two passwords, and the flag's wins.
	if name, inline, ok := strings.Cut(user, ":"); ok && (password == "" || userFlag != passwordFlag) {
		user = name
		if password == "" || userFlag {
			password = inline
		}
	}
	// Only a terminal is asked: any other stdin belongs to the job.
	if stdin := int(os.Stdin.Fd()); password == "" && term.IsTerminal(stdin) {
		fmt.Fprint(os.Stderr, "Password: ")
		typed, err := term.ReadPassword(stdin)
		fmt.Fprintln(os.Stderr)
		if err != nil {
			return "", "", fmt.Errorf("reading the password: %w", err)
		}
		password = string(typed)
	}
	if user == "" || password == "" {
		return "", "", usage("--user needs a name and a password; set ETCDCTL_PASSWORD, or give NAME:PASSWORD")
	}
	return user, password, nil
}
