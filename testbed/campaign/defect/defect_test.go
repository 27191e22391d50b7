package defect

import (
	"strings"
	"testing"

	_ "github.com/etcdlock/etcdlock" // so that a change to the library ends a cached pass
)

func TestPatchesApplyToTheLibraryAndCompile(t *testing.T) {
	for _, d := range All() {
		overlay, err := Overlay(t.Context(), t.TempDir(), d)
		if err == nil {
			_, err = goCommand(t.Context(), "build", "-overlay", overlay, library)
		}
		if err != nil {
			t.Errorf("%s: %v", d, err)
		}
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
