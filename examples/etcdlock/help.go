package main

// These texts are the reference for each command, and each fits a screen of 80 by 24. docs/cli.md does not repeat them.
const (
	helpTemplate = `{{if .Runnable}}Usage: {{.UseLine}}

{{.Long}}

{{.LocalNonPersistentFlags.FlagUsages}}
A TIME is seconds (30, 0.5) or has a unit (500ms, 2m).
For --endpoints, --prefix, TLS and passwords, see: etcdlock help connection
{{else}}{{.Long}}{{end}}`

	rootHelp = `Run commands under locks in etcd. Each command has its own --help.

  run       Run a command under a lock, and stop it if the lock is lost
  acquire   Take a lock for one lease, and print its token
  renew     Start a lock's lease again
  release   Free the grant that has this token
  status    Show who holds a lock, and for how long
  list      Show the locks that are held
  watch     Show who holds a lock, now and at each change
  check     Test whether etcd is fit to keep locks`

	connectionHelp = "Every command takes these flags. All but --prefix and --cluster-id are etcdctl's.\n\n"

	waitHelp = `Without -n or -w it waits for ever, and says whom for if stderr is a terminal.`

	runHelp = `Run a command under a lock, and stop it if the lock is lost.

Flags go before NAME. No shell reads the arguments; -c gives SCRIPT to $SHELL.
The job gets ETCDLOCK_NAME, ETCDLOCK_HOLDER and ETCDLOCK_TOKEN. The default
--note is the program's name. --kill-after can be up to half of --ttl, and is by
default 2s, or a fifth of --ttl if that is less. --verbose speaks on stdout.
` + waitHelp

	acquireHelp = `Take a lock for one lease, and print its token.

--ttl counts from the end of the wait, and is the length of every renewal.
` + waitHelp

	renewHelp = `Start a lock's lease again.

It exits 76 unless the name, --holder and the token all match, and 70 if the
lease carries another lock too, as a running program's may. Only acquire sets a
lease's length: with a longer --ttl, it renews for the old length and exits 64.`

	releaseHelp = `Free the grant that has this token.

It exits 76 unless the name, --holder and the token all match, as after a second
release. For --force, take the token from status: if the lock has changed hands
since, the new grant is left alone. A record that another program wrote with an
invalid name or holder is refused with 64: remove that with etcdctl del.`

	statusHelp = `Show who holds a lock, and how long its lease has left.

A free lock gives "NAME is free", or JSON with only name, held and shard. Both
answers exit 0. ` + longHelp

	listHelp = `Show the locks that are held, or those whose names begin with PREFIX.

They are sorted by name, and come without the time left. If there are none,
there is no table. ` + longHelp

	longHelp = `Only a lock with a note says since when it is held, by its
holder's clock. JSON has note and since even without --long, which adds key.`

	watchHelp = `Show who holds a lock, now and at each change.

A quick change may be skipped. JSON has name, held, holder and token. An outage,
and its end, each get a line on stderr. It ends when its reader does, such as
head(1), with code 141.`

	checkHelp = `Test whether etcd is fit to keep locks, and print the ID for --cluster-id.

Each finding is a line that starts with ok, warning, unchecked or FAIL. It exits
1 after a FAIL, and 69 without a quorum. It writes only a lock of its own.`
)
