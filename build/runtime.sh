#!/bin/sh
# Usage: runtime.sh GOROOT FOLDER. Writes changed copies of a few files of the Go runtime to FOLDER,
# and prints the overlay that makes `go build` use them.
#
# The runtime assumes that the process's signals and threads are its own, and has no settings for
# that. With these changes it shares them with a host, and a call costs no more.
set -eu

source=$1/src/runtime
copies=$2

# change FILE LINE OLD NEW replaces OLD in the one line that matches LINE.
change() {
  [ -f "$copies/$1" ] || cat "$source/$1" >"$copies/$1"
  if [ "$(grep -e "$2" "$copies/$1" | grep -c -e "$3")" != 1 ]; then
    echo "podlink: $source/$1 differs from Go 1.26 at '$2'; build with Go 1.26" >&2
    exit 1
  fi
  sed -i "/$2/s/$3/$4/" "$copies/$1"
}

mkdir -p "$copies"

# The runtime would unblock these on its own threads and on each that calls it. 34 is SIGRTMIN.
for signal in SIGSTKFLT: SIGCHLD: SIGPROF: 'signal 34'; do
  change sigtab_linux_generic.go "\"$signal" ' + _SigUnblock' ''
done

# It would take SIGURG to interrupt loops that call nothing. The engine's are short.
change sigtab_linux_generic.go '"SIGURG:' _SigNotify '_SigNotify + _SigDefault'
change signal_unix.go '^const preemptMSupported' true false

# A host's handler runs on the signal stack or, without SA_ONSTACK, on the goroutine of the call that
# it interrupts. Both get room for one, which takes no memory until it is used.
room='256 * 1024'
change os_linux.go 'gsignal = malg' '32 \* 1024' "$room"
change proc.go 'gp := malg(4096)' 4096 "$room"
change stack.go 'if debug.gcshrinkstackoff' '> 0' '> 0 || gp.lockedm != 0 \&\& gp.lockedm.ptr().isextra'

# The scheduler would end the process if a thread did not start. Now it waits for one of its own to
# become idle, as one soon does: there are enough for every processor and callback (engine/cores).
change proc.go 'nmp := mget()' mget idleThreadOrClaim
cat >>"$copies/proc.go" <<'GO'

//go:cgo_import_static podlink_claim_thread
//go:linkname podlink_claim_thread podlink_claim_thread
var podlink_claim_thread byte

// idleThreadOrClaim returns nil only if a new thread is sure to start. It needs sched.lock.
func idleThreadOrClaim() *m {
	for {
		if mp := mget(); mp != nil || asmcgocall(unsafe.Pointer(&podlink_claim_thread), nil) != 0 {
			return mp
		}
		unlock(&sched.lock)
		usleep(500)
		lock(&sched.lock)
	}
}
GO

separator='{"Replace": {'
for copy in "$copies"/*.go; do
  printf '%s"%s": "%s"' "$separator" "$source/${copy##*/}" "$copy"
  separator=', '
done
echo '}}'
