// Package compat tests today's command beside that of the released commit, which the file released names. It needs
// the repository's history. The script .ci/api compares the API with the same commit's.
package compat
