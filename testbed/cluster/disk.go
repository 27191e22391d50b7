package cluster

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A slow disk is a seccomp filter, which makes each of a member's fdatasync calls wait for the word of a supervisor:
// see seccomp_unotify(2). It needs Linux 5.5, and no privilege. Unlike under strace, etcd stays a direct child, and its
// other system calls and its signals cost nothing. The supervisor is this program again, in a process of its own, so
// that busy clients here do not lengthen the delay.

// supervisorEnv makes this program a supervisor, and names the file that holds the delay.
const supervisorEnv = "ETCDLOCK_TESTBED_DISK"

// listenerFD is the first of exec.Cmd.ExtraFiles.
const listenerFD = 3

func init() {
	if path, ok := os.LookupEnv(supervisorEnv); ok {
		signal.Ignore(os.Interrupt, syscall.SIGTERM, syscall.SIGHUP) // Ctrl-C reaches etcd too, which syncs as it stops
		fmt.Fprintln(os.Stderr, "slow disk:", supervise(path))
		os.Exit(1)
	}
}

// SlowDisk adds delay to each later fdatasync of the given members, or of all if none is given. That is how etcd
// commits both its log and its database. The delay replaces any earlier one and outlasts restarts, and zero ends it.
// It needs Config.Slowable.
func (c *Cluster) SlowDisk(delay time.Duration, members ...int) error {
	if !c.cfg.Slowable {
		return errors.New("the cluster was started without Config.Slowable")
	}
	var err error
	for _, i := range members {
		err = errors.Join(err, c.members[i].setDelay(delay))
	}
	if len(members) == 0 {
		for _, m := range c.members {
			err = errors.Join(err, m.setDelay(delay))
		}
	}
	return err
}

func (m *member) delayPath() string { return filepath.Join(m.dir, "disk-delay") }

// setDelay writes in place, so that the supervisor never finds the file empty.
func (m *member) setDelay(delay time.Duration) error {
	file, err := os.OpenFile(m.delayPath(), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	return errors.Join(binary.Write(file, binary.NativeEndian, delay), file.Close())
}

// superviseDisk puts the filter on the calling thread, whose children inherit it, and starts the supervisor.
func (m *member) superviseDisk() error {
	listener, err := filterFdatasync()
	if err != nil {
		return fmt.Errorf("install a seccomp filter for the slow disk: %w", err)
	}
	defer listener.Close()
	cmd := exec.Command("/proc/self/exe")
	cmd.Env, cmd.ExtraFiles, cmd.Stderr = []string{supervisorEnv + "=" + m.delayPath()}, []*os.File{listener}, os.Stderr
	m.supervisor, err = StartProcess(cmd)
	return err
}

func filterFdatasync() (listener *os.File, err error) {
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}, // the call's number
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.SYS_FDATASYNC, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_USER_NOTIF},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return nil, err
	}
	// Without SPEC_ALLOW, kernels before 5.16 slow the whole process with mitigations.
	const flags = unix.SECCOMP_FILTER_FLAG_NEW_LISTENER | unix.SECCOMP_FILTER_FLAG_SPEC_ALLOW
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		return nil, errno
	}
	return os.NewFile(fd, "seccomp listener"), nil
}

// The kernel's seccomp_notif and seccomp_notif_resp.
type (
	notification struct {
		id uint64
		_  [72]byte
	}
	response struct {
		id    uint64
		_     [12]byte
		flags uint32
	}
)

// supervise lets each call go on after the delay. Calls wait side by side, as on a network disk.
func supervise(delayPath string) error {
	file, err := os.Open(delayPath)
	if err != nil {
		return err
	}
	for {
		var call notification
		err := ioctl(unix.SECCOMP_IOCTL_NOTIF_RECV, &call)
		if errors.Is(err, unix.ENOENT) { // a signal interrupted the call, which will be made again
			continue
		}
		if err != nil {
			return err
		}
		var delay [8]byte
		if _, err := file.ReadAt(delay[:], 0); err != nil {
			return err
		}
		go func() {
			// time.Sleep can be a millisecond late.
			left := unix.NsecToTimespec(int64(binary.NativeEndian.Uint64(delay[:])))
			for errors.Is(unix.Nanosleep(&left, &left), unix.EINTR) {
			}
			// This fails only if the call was interrupted meanwhile.
			_ = ioctl(unix.SECCOMP_IOCTL_NOTIF_SEND, &response{id: call.id, flags: unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE})
		}()
	}
}

func ioctl[T notification | response](request uintptr, arg *T) error {
	for {
		switch _, _, errno := syscall.Syscall(unix.SYS_IOCTL, listenerFD, request, uintptr(unsafe.Pointer(arg))); errno {
		case 0:
			return nil
		case unix.EINTR:
		default:
			return errno
		}
	}
}
