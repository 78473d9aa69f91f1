#!/bin/sh
# Prints the functions that the public headers declare, one a line.
set -eu
awk '
  /^PODLINK_API/ { declaration = ""; open = 1 }
  open { declaration = declaration " " $0 }
  open && /\(/ { sub(/ *\(.*/, "", declaration); sub(/.*[ *]/, "", declaration); print declaration; open = 0 }
' "$(dirname "$0")"/../include/podlink/*.h | LC_ALL=C sort
