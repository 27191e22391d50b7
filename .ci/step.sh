# Sourced by run and full.

# step COMMAND... says how long the script has run and what comes next, and then runs the command.
step() {
	printf '\n== [%ds] %s\n' "$SECONDS" "$*"
	"$@"
}
