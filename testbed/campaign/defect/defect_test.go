package defect

import (
	"cmp"
	"encoding/json"
	"go/ast"
	"go/build"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	_ "github.com/etcdlock/etcdlock" // so that a change to the library ends a cached pass
)

// The type checker stands in for the compiler, which takes seconds over each patch.
func TestPatchesApplyToTheLibraryAndCompile(t *testing.T) {
	list, err := goCommand(t.Context(), "list", "-deps", "-export", "-f", "{{.ImportPath}} {{.Export}}", library)
	must(t, err)
	exports := map[string]string{}
	for line := range strings.SplitSeq(list, "\n") {
		path, file, _ := strings.Cut(line, " ")
		exports[path] = file
	}
	fset := token.NewFileSet()
	checker := types.Config{
		Importer: importer.ForCompiler(fset, "gc", func(path string) (io.ReadCloser, error) { return os.Open(exports[path]) }),
	}
	for _, d := range All() {
		t.Run(string(d), func(t *testing.T) {
			path, err := Overlay(t.Context(), t.TempDir(), d)
			must(t, err)
			data, err := os.ReadFile(path)
			must(t, err)
			var overlay struct{ Replace map[string]string }
			must(t, json.Unmarshal(data, &overlay))
			for original := range overlay.Replace {
				pkg, err := build.ImportDir(filepath.Dir(original), 0)
				must(t, err)
				files := make([]*ast.File, len(pkg.GoFiles))
				for i, name := range pkg.GoFiles {
					name = filepath.Join(pkg.Dir, name)
					files[i], err = parser.ParseFile(fset, cmp.Or(overlay.Replace[name], name), nil, 0)
					must(t, err)
				}
				_, err = checker.Check(pkg.Name, fset, files, nil)
				must(t, err)
			}
		})
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestPatchThatDoesNotMatchOnceIsAnError(t *testing.T) {
	for _, old := range []string{"no such text", "func "} {
		_, err := writeOverlay(t.Context(), t.TempDir(), []edit{{"errors.go", old, ""}})
		if err == nil || !strings.Contains(err.Error(), "not once") {
			t.Errorf("replacing %q: got %v; want a complaint about the patch", old, err)
		}
	}
}
