//go:build linux || darwin

package supervise

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"
)

// daemon(3) and "setsid cmd &" let the command exit before its child has left the group. So what a command leaves
// behind gets TERM only when none of it has been seen starting for settleTime, or after maxSettleTime.
const (
	settleTime    = 100 * time.Millisecond
	maxSettleTime = 5 * time.Second
)

// remains is what a search finds of a job.
type remains struct {
	inGroup  bool  // something lives in the job's own group
	strays   []int // what lives in other groups
	unseen   bool  // something is left that the search may have missed
	starting bool  // something is ready to run, and has hardly run yet
}

// job is the guard's state. Its times are on sharedClock.
//
// One goroutine both reaps and signals, and it looks for the group's end after each reaping. A group's number is not
// reused while a member is left, so no signal goes to a stranger who has since been given it.
type job struct {
	spec      *Job
	terminal  *terminal
	deadline  time.Duration // nothing may run after this
	endedAt   time.Duration // set once the command has exited, or has to
	settledAt time.Duration // until then, what it left behind may be about to become a daemon
	killAt    time.Duration // set once TERM is due
	group     int           // the command's pid, once it has started
	exited    bool          // the command has, though what it started may not have
	cutShort  bool          // the job was signalled, or has to stop
	groupGone bool
	result    Result
}

func newJob() *job {
	adoptOrphans()
	return &job{terminal: openTerminal()}
}

// step takes an order, which may be empty, and does what is due. It reports whether the job is over.
func (j *job) step(o order) (over bool) {
	j.deadline = max(j.deadline, o.Deadline)
	if o.Start != nil {
		j.spec = o.Start
	}
	shutdown := slices.Contains(shutdownSignals, os.Signal(o.Signal))
	if j.group == 0 {
		switch {
		case o.Stop:
			return true
		case shutdown:
			j.result.Code = KilledBy(o.Signal)
			return true
		case j.spec == nil || sharedClock() >= j.termAt(): // a grant that was slow to arrive waits for a renewal
			return false
		}
		return !j.start()
	}

	j.reap()
	now := sharedClock()
	mustStop := o.Stop || now >= j.termAt()
	j.cutShort = j.cutShort || mustStop || slices.Contains(endingSignals, os.Signal(o.Signal))
	if j.endedAt == 0 && (mustStop || j.exited) {
		j.endedAt, j.settledAt, j.result.Expired = now, now+settleTime, now >= j.termAt()
	}
	if j.killAt == 0 && (mustStop || j.exited && j.settled(now)) {
		j.killAt = min(sharedClock()+j.spec.KillAfter, j.deadline)
		left := j.survivors()
		j.result.Leftovers = !j.cutShort && (len(left.strays) > 0 || left.inGroup && !j.groupGone)
		if sharedClock() < j.deadline {
			j.signalAll(syscall.SIGTERM, syscall.SIGCONT) // a stopped process could not act on TERM
		}
	}
	killing := j.killAt != 0 && sharedClock() >= j.killAt
	switch {
	case killing:
		j.signalAll(syscall.SIGKILL)
	case o.Signal == syscall.SIGCONT:
		j.terminal.resume(j.group)
		j.signal(syscall.SIGCONT)
	case shutdown:
		j.terminal.forwarded = o.Signal
		j.signal(o.Signal, syscall.SIGCONT)
	case o.Signal != 0:
		j.signal(o.Signal)
	}

	if !j.exited {
		return false
	}
	// A zombie that its parent never reaps keeps the group in being. A search can tell it from the living, but can miss
	// a child that is forked meanwhile, so it counts only after KILL.
	left := j.survivors()
	if len(left.strays) > 0 || left.unseen || !j.groupGone && (left.inGroup || !killing) {
		return false
	}
	j.terminal.finish(j.result.Code)
	return true
}

// survivors spares other sessions, as daemons, only after a clean exit that nothing here asked for. Otherwise they may be
// the work itself, as under su -c. A time limit inside the job shows only in its exit code.
func (j *job) survivors() remains { return survivors(j.group, j.cutShort || j.result.Code != 0) }

func (j *job) settled(now time.Duration) bool {
	if survivors(j.group, false).starting {
		j.settledAt = min(now+settleTime, j.endedAt+maxSettleTime)
	}
	return now >= j.settledAt
}

func (j *job) termAt() time.Duration { return j.deadline - j.spec.KillAfter }

// untilNextStep is short even when nothing is due, because Go's timers do not count the time that a machine sleeps.
func (j *job) untilNextStep() time.Duration {
	if j.endedAt != 0 {
		return 10 * time.Millisecond
	}
	return min(j.termAt()-sharedClock(), 100*time.Millisecond)
}

func (j *job) start() bool {
	err := j.spawn()
	if err == nil {
		j.result.Started = true
		return true
	}
	j.result.Code = exitCannotRun
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		j.result.Code = exitNotFound
	}
	j.result.Problem = fmt.Sprintf("cannot run %q: %v", j.spec.Command[0], err)
	j.terminal.finish(j.result.Code)
	return false
}

// spawn starts the command as execvp(3) would, at the head of a new process group.
func (j *job) spawn() (err error) {
	for name, value := range j.spec.Env {
		if err := os.Setenv(name, value); err != nil {
			return err
		}
	}
	argv := j.spec.Command
	path, err := lookPath(argv[0])
	if err != nil {
		return err
	}
	attr := &syscall.ProcAttr{Env: os.Environ(), Files: []uintptr{0, 1, 2}, Sys: jobAttr()}
	j.terminal.offer(attr.Sys)
	j.group, err = syscall.ForkExec(path, argv, attr)
	if errors.Is(err, syscall.ENOEXEC) && isText(path) { // a script without "#!"
		j.group, err = syscall.ForkExec("/bin/sh", append([]string{"sh", "--", path}, argv[1:]...), attr)
	}
	return err
}

// lookPath follows the shell where exec.LookPath does not: there is a default for PATH, "." counts if it is in PATH,
// and a file that lacks only the permission is an error of its own.
func lookPath(name string) (string, error) {
	if strings.Contains(name, "/") {
		return name, nil
	}
	err := exec.ErrNotFound
	for dir := range strings.SplitSeq(cmp.Or(os.Getenv("PATH"), "/bin:/usr/bin"), ":") {
		path := cmp.Or(dir, ".") + "/" + name
		if info, _ := os.Stat(path); info != nil && !info.IsDir() {
			if _, denied := exec.LookPath(path); denied == nil {
				return path, nil
			}
			err = syscall.EACCES
		}
	}
	return "", err
}

func isText(path string) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	head := make([]byte, 128)
	n, _ := file.Read(head)
	return !bytes.Contains(head[:n], []byte{0})
}

func (j *job) reap() {
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, syscall.WNOHANG|syscall.WUNTRACED, nil)
		if err != nil || pid == 0 {
			break
		}
		switch {
		case pid != j.group || j.exited: // an adopted orphan
		case status.Exited():
			j.exited, j.result.Code = true, status.ExitStatus()
		case status.Signaled():
			j.exited, j.result.Code = true, KilledBy(status.Signal())
		case j.killAt == 0 && j.terminal.stopped(j.group, status.StopSignal()):
			j.signal(syscall.SIGCONT)
		}
	}
	j.groupGone = j.groupGone || j.exited && groupIsEmpty(j.group)
}

func (j *job) signal(signals ...syscall.Signal) {
	if !j.groupGone {
		kill(-j.group, signals...)
	}
}

// signalAll also reaches what has moved to another group, as timeout(1) and an interactive shell's commands do.
func (j *job) signalAll(signals ...syscall.Signal) {
	j.signal(signals...)
	for _, pid := range j.survivors().strays {
		kill(pid, signals...)
	}
}

// kill ignores errors: the target is gone already, or is another user's and can only be waited for.
func kill(target int, signals ...syscall.Signal) {
	for _, sig := range signals {
		_ = syscall.Kill(target, sig)
	}
}

func groupIsEmpty(group int) bool { return errors.Is(syscall.Kill(-group, 0), syscall.ESRCH) }
