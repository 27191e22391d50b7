package defect

import (
	"strings"
	"testing"

	_ "github.com/etcdlock/etcdlock" // so that a change to the library ends a cached pass
)

func TestPatchesApplyToTheLibrary(t *testing.T) {
	for d := range patches {
		if _, err := writeOverlay(t.Context(), t.TempDir(), patches[d]); err != nil {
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
