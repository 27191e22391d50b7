// Package compat tests today's command and library beside those of the released commits, which the file named released
// lists, oldest first. It needs the repository's history. The script .ci/api compares the API with the same commits'.
package compat
