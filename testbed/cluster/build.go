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

// A Version is a release of etcd that this package can provide.
type Version string

// The current releases: the latest patch of each minor version that etcd maintains.
const (
	V35 Version = "v3.5.36"
	V36 Version = "v3.6.17"
	V37 Version = "v3.7.4"
)

// Older releases that are still widely run. They check nested transactions for neither permissions nor quota.
const (
	Old34 Version = "v3.4.23" // Debian 12's package, so it needs that system's apt-get, and has no Etcdutl
	Old35 Version = "v3.5.21"
	Old36 Version = "v3.6.5"
)

// Versions returns the current releases, oldest first.
func Versions() []Version { return []Version{V35, V36, V37} }

// OlderVersions returns the older releases, oldest first.
func OlderVersions() []Version { return []Version{Old34, Old35, Old36} }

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

// pins holds a go.mod and a go.sum for each Version that is compiled: one module cannot require several releases of
// etcd. To add one, run this in an empty folder and copy both files here:
//
//	go mod init etcdservers
//	go get -tool go.etcd.io/etcd/server/v3@VERSION go.etcd.io/etcd/etcdutl/v3@VERSION
//
//go:embed pins
var pins embed.FS

// Build returns the path of a program, which it compiles or fetches unless the cache has it. That takes about a minute
// when Go's own caches are cold. Any number of goroutines and processes may ask at once.
func Build(ctx context.Context, program Program, version Version) (string, error) {
	name := "etcd"
	if program != Etcd {
		name = filepath.Base(filepath.Dir(string(program)))
	}
	if version == Old34 {
		if program != Etcd {
			return "", fmt.Errorf("etcd %s has no %s", version, name)
		}
		return cached(ctx, string(version)+"-debian", name, func(ctx context.Context, path string) error {
			return fetchFromDebian(ctx, version, path)
		})
	}

	mod, modErr := pins.ReadFile("pins/" + string(version) + ".mod")
	sum, sumErr := pins.ReadFile("pins/" + string(version) + ".sum")
	if modErr != nil || sumErr != nil {
		return "", fmt.Errorf("unknown etcd version %q: want one of %v or %v", version, Versions(), OlderVersions())
	}
	folder := fmt.Sprintf("%s-%.4x", version, sha256.Sum256(append(mod, sum...)))
	return cached(ctx, folder, name, func(ctx context.Context, path string) error {
		dir := filepath.Dir(path)
		err := errors.Join(
			os.WriteFile(filepath.Join(dir, "go.mod"), mod, 0o644),
			os.WriteFile(filepath.Join(dir, "go.sum"), sum, 0o644),
		)
		if err != nil {
			return err
		}
		return runIn(ctx, dir, "go", "build", "-mod=readonly", "-race=false", "-o", path, string(program))
	})
}

// cached returns the path of a file in a folder of the cache. If the file is missing, create is given a path to write.
func cached(ctx context.Context, folder, name string, create func(ctx context.Context, path string) error) (string, error) {
	cache, err := cacheDir()
	if err != nil {
		return "", err
	}
	path := filepath.Join(cache, folder, name)
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}

	ctx, cancel := context.WithTimeout(ctx, buildTimeout)
	defer cancel()
	lock, err := lockDir(ctx, filepath.Dir(path))
	if err != nil {
		return "", err
	}
	defer lock.Close()
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}
	// The rename keeps a half-written file from those who look without the lock.
	if err := create(ctx, path+".new"); err != nil {
		return "", fmt.Errorf("make %s: %w", path, err)
	}
	return path, os.Rename(path+".new", path)
}

func runIn(ctx context.Context, dir, program string, args ...string) error {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir = dir
	cmd.Env = append(os.Environ(), "GOWORK=off")
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%v: %w\n%s", cmd, err, out)
	}
	return nil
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
