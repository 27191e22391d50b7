package supervise

import (
	"bytes"
	"errors"
	"os"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

const clockThroughSleep = unix.CLOCK_BOOTTIME

// ownExecutable works after an upgrade has replaced the file, and gives the guard a name that "killall etcdlock"
// does not match.
func ownExecutable() (string, error) { return "/proc/self/exe", nil }

// jobAttr has the kernel kill at least the command itself, should the wrapper and the guard both be killed.
func jobAttr() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
}

// adoptOrphans keeps all that the job starts among the guard's descendants, where survivors finds it. It also lets
// the guard reap it: in a container without an init nobody else would, and the group would never be empty.
func adoptOrphans() { _ = unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) }

// survivors searches the guard's living descendants. Those that have called setsid count only if daemons do.
func survivors(group int, daemons bool) (left remains) {
	err := unix.Waitid(unix.P_ALL, 0, new(unix.Siginfo), unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, nil)
	if errors.Is(err, unix.ECHILD) {
		return left
	}
	entries, err := os.ReadDir("/proc")
	if self, _ := os.Readlink("/proc/self"); err != nil || self != strconv.Itoa(os.Getpid()) {
		return remains{inGroup: true} // these would be the numbers of another pid namespace
	}
	children := map[int][]process{}
	for _, entry := range entries {
		if p, ok := readProcess(entry.Name()); ok {
			children[p.parent] = append(children[p.parent], p)
		}
	}
	// The search misses a child that is forked meanwhile. With daemons counted, the guard's having no child is exact.
	left.unseen = daemons
	session, _ := unix.Getsid(0)
	for queue := children[os.Getpid()]; len(queue) > 0; queue = queue[1:] {
		p := queue[0]
		queue = append(queue, children[p.pid]...)
		delete(children, p.pid)
		switch {
		case p.dead || p.session != session && !daemons:
			continue
		case p.group == group:
			left.inGroup = true
		default:
			left.strays = append(left.strays, p.pid)
		}
		left.starting = left.starting || p.starting
	}
	return left
}

type process struct {
	pid, parent, group, session int
	dead, starting              bool
}

func readProcess(name string) (p process, ok bool) {
	pid, err := strconv.Atoi(name)
	if err != nil {
		return p, false
	}
	stat, _ := os.ReadFile("/proc/" + name + "/stat")
	// See proc_pid_stat(5). These fields follow the command's name, which may itself have spaces and brackets.
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	if len(fields) < 18 {
		return p, false
	}
	number := func(i int) int { n, _ := strconv.Atoi(fields[i]); return n }
	// A process shows as a zombie once its first thread has exited, though others may be running.
	dead := fields[0] == "Z" && number(17) <= 1
	// It is the process's own CPU time that counts, in ticks of 10 ms, since a busy machine may keep it waiting.
	starting := (fields[0] == "R" || fields[0] == "D") && number(11)+number(12) < 10
	return process{pid: pid, parent: number(1), group: number(2), session: number(3), dead: dead, starting: starting}, true
}
