// Package defect builds the campaign's worker, with or without a seeded defect in the library. The library has no
// switch for them: each is a patch of its source, which only the compiler sees, through `go build -overlay`.
package defect

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

const library = "github.com/etcdlock/etcdlock"

// An edit replaces text that must occur exactly once in a file of the library.
type edit struct{ file, old, new string }

// BuildWorker compiles the worker into a new folder under dir, and returns its path. It must run inside the testbed
// module. It fails if the library has changed so that the defect's patch no longer applies.
func BuildWorker(ctx context.Context, dir string, d Defect, race bool) (string, error) {
	dir, err := os.MkdirTemp(dir, string(d))
	if err != nil {
		return "", err
	}
	overlay, err := Overlay(ctx, dir, d)
	if err != nil {
		return "", fmt.Errorf("building the %s worker: %w", cmp.Or(d, "plain"), err)
	}
	program := filepath.Join(dir, "worker")
	_, err = goCommand(ctx, "build", "-overlay", overlay, fmt.Sprint("-race=", race), "-o", program,
		library+"/testbed/campaign/worker")
	return program, err
}

// Overlay writes a defect's patched files into dir, and returns the path to give to the go command's -overlay. It must
// run inside the testbed module.
func Overlay(ctx context.Context, dir string, d Defect) (string, error) {
	return writeOverlay(ctx, dir, patches[d].edits)
}

// Common returns the defects that real processes show in a short run.
func Common() []Defect {
	return slices.DeleteFunc(All(), func(d Defect) bool { return !patches[d].common })
}

// All returns every defect. The simulation catches each.
func All() []Defect { return slices.Sorted(maps.Keys(patches)) }

func writeOverlay(ctx context.Context, dir string, edits []edit) (string, error) {
	root, err := goCommand(ctx, "list", "-m", "-f", "{{.Dir}}", library)
	if err != nil {
		return "", fmt.Errorf("finding the library, which takes testbed/ as the working folder: %w", err)
	}
	var overlay struct{ Replace map[string]string }
	overlay.Replace = map[string]string{}
	for _, e := range edits {
		original, patched := filepath.Join(root, e.file), filepath.Join(dir, strings.ReplaceAll(e.file, "/", "_"))
		source, err := os.ReadFile(cmp.Or(overlay.Replace[original], original))
		if err != nil {
			return "", err
		}
		if n := bytes.Count(source, []byte(e.old)); n != 1 {
			return "", fmt.Errorf("%s has %q %d times, not once: bring the patch in campaign/defect up to date", e.file, e.old, n)
		}
		if err := os.WriteFile(patched, bytes.Replace(source, []byte(e.old), []byte(e.new), 1), 0o644); err != nil {
			return "", err
		}
		overlay.Replace[original] = patched
	}
	data, err := json.Marshal(overlay)
	if err != nil {
		return "", err
	}
	path := filepath.Join(dir, "overlay.json")
	return path, os.WriteFile(path, data, 0o644)
}

func goCommand(ctx context.Context, args ...string) (string, error) {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, "go", args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("go %s: %w\n%s", args[0], err, &stderr)
	}
	return strings.TrimSpace(string(out)), nil
}
