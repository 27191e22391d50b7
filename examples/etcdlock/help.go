package main

// These texts are the reference for each command. docs/cli.md does not repeat them.
const (
	rootHelp = `Run commands under locks in etcd.

` + timeHelp

	timeHelp = `A TIME is seconds (30, 0.5) or has a unit (500ms, 2m).`

	waitHelp = `Without -n or -w it waits for ever. -w bounds only the wait, and the first attempt always gets its
answer. It rides out an outage that begins during the wait, and says why on stderr if that lasts.
If stderr is a terminal, it says whom it waits for.

` + timeHelp

	runHelp = `Run a command under a lock, and stop it if the lock is lost.

Flags go before NAME. The arguments after it, stdin, stdout, stderr and any other open descriptors
are the job's. No shell reads the arguments: -c gives SCRIPT to $SHELL, and a file without #! goes
to /bin/sh. --verbose speaks on stdout. The default --note is the program's name, without arguments.

The job gets ETCDLOCK_NAME, ETCDLOCK_HOLDER and ETCDLOCK_TOKEN. etcdlock never reads these, so a
nested run of the same name would wait for ever.

` + waitHelp

	acquireHelp = `Take a lock for one lease, and print its token.

--ttl counts from the end of the wait, and is the length of every renewal. --verbose speaks on stderr.

` + waitHelp

	renewHelp = `Start a lock's lease again.

It exits 76 unless the name, --holder and the token all match. Only acquire sets a lease's length:
with a longer --ttl, it renews for the old length and exits 64.`

	releaseHelp = `Free the grant that has this token.

It exits 76 unless the name, --holder and the token all match, as after a second release.

For --force, take the token from status. If the lock has changed hands since, the new grant is left
alone, and the code is 76. A record that another program wrote with an invalid name or holder is
refused with 64: remove that with etcdctl del.`

	statusHelp = `Show who holds a lock, and how long its lease has left.

A free lock gives "NAME is free", or JSON with only name, held and shard. Both answers exit 0.

` + longHelp

	listHelp = `Show the locks that are held, or those whose names begin with PREFIX.

They are sorted by name, and come without the time left. If there are none, there is no table.

` + longHelp

	longHelp = `Only a lock with a note says since when it is held, which is by its holder's clock. JSON has note
and since even without --long, which adds key.`

	watchHelp = `Show who holds a lock, now and at each change.

A quick change may be skipped. JSON has name, held, holder and token. An outage, and its end, each
get a line on stderr. It ends when its reader does, such as head(1), with code 141.`

	checkHelp = `Test whether etcd is fit to keep locks, and print the ID for --cluster-id.

Each finding is a line that starts with ok, warning, unchecked or FAIL. It exits 1 after a FAIL, and
69 without a quorum. It writes only a lock of its own, under etcdlock-check/.`
)
