package cluster

import (
	"context"
	"crypto/sha256"
	"embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"
)

// A Version is a release of etcd that this package can build.
type Version string

// The releases that the library is tested against.
const (
	V35 Version = "v3.5.36"
	V36 Version = "v3.6.17"
	V37 Version = "v3.7.4"
)

// Versions returns every Version, oldest first.
func Versions() []Version { return []Version{V35, V36, V37} }

// A Program is one of etcd's executables, named by its Go package.
type Program string

// The programs that Build knows.
const (
	Etcd    Program = "go.etcd.io/etcd/server/v3"
	Etcdutl Program = "go.etcd.io/etcd/etcdutl/v3"
)

// CacheEnv names the environment variable that moves the built programs out of the user's cache folder.
const CacheEnv = "ETCDLOCK_TESTBED_CACHE"

const buildTimeout = 20 * time.Minute

// pins holds a go.mod and a go.sum for each Version: one module cannot require three releases of etcd. To add one, run
// this in an empty folder and copy both files here:
//
//	go mod init etcdservers
//	go get -tool go.etcd.io/etcd/server/v3@VERSION go.etcd.io/etcd/etcdutl/v3@VERSION
//
//go:embed pins
var pins embed.FS

// Build returns the path of a program, which it compiles unless the cache has it. That takes about a minute when Go's
// own caches are cold. Any number of goroutines and processes may ask at once.
func Build(ctx context.Context, program Program, version Version) (string, error) {
	mod, modErr := pins.ReadFile("pins/" + string(version) + ".mod")
	sum, sumErr := pins.ReadFile("pins/" + string(version) + ".sum")
	if modErr != nil || sumErr != nil {
		return "", fmt.Errorf("unknown etcd version %q: want one of %v", version, Versions())
	}
	cache, err := cacheDir()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cache, fmt.Sprintf("%s-%.4x", version, sha256.Sum256(append(mod, sum...))))
	path := filepath.Join(dir, "etcd")
	if program != Etcd {
		path = filepath.Join(dir, filepath.Base(filepath.Dir(string(program))))
	}
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}

	ctx, cancel := context.WithTimeout(ctx, buildTimeout)
	defer cancel()
	lock, err := lockDir(ctx, dir)
	if err != nil {
		return "", err
	}
	defer lock.Close()
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}
	err = errors.Join(
		os.WriteFile(filepath.Join(dir, "go.mod"), mod, 0o644),
		os.WriteFile(filepath.Join(dir, "go.sum"), sum, 0o644),
	)
	if err != nil {
		return "", err
	}
	// The rename keeps a half-written file from those who look without the lock.
	cmd := exec.CommandContext(ctx, "go", "build", "-mod=readonly", "-race=false", "-o", path+".new", string(program))
	cmd.Dir = dir
	cmd.Env = append(os.Environ(), "GOWORK=off")
	if out, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build %s@%s: %w\n%s", program, version, err, out)
	}
	return path, os.Rename(path+".new", path)
}

func cacheDir() (string, error) {
	if dir := os.Getenv(CacheEnv); dir != "" {
		return filepath.Abs(dir)
	}
	dir, err := os.UserCacheDir()
	if err != nil {
		return "", fmt.Errorf("%w: set %s", err, CacheEnv)
	}
	return filepath.Join(dir, "etcdlock-testbed"), nil
}

// lockDir creates dir and locks it until the returned file is closed or this process dies.
func lockDir(ctx context.Context, dir string) (*os.File, error) {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	f, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	err = poll(ctx, func(context.Context) error { return syscall.Flock(int(f.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) })
	if err != nil {
		f.Close()
		return nil, fmt.Errorf("wait for another build in %s: %w", dir, err)
	}
	return f, nil
}
