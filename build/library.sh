#!/bin/sh
# Builds libpodlink.so at the path given. Make, CMake and the Python package all come through here.
# GO names the go command. GOARCH and CC select another target. LDFLAGS_GO adds flags for Go's linker,
# and LDFLAGS_CC for the C compiler that does the final link.
set -eu

go=${GO:-go}
if ! command -v "$go" >/dev/null; then
  echo "podlink: building needs Go 1.26 or later, but '$go' was not found; see https://go.dev/dl/" >&2
  exit 1
fi
compiler=$("$go" env CC)
if ! command -v "${compiler%% *}" >/dev/null; then
  echo "podlink: building needs a C compiler, but '$compiler' was not found" >&2
  exit 1
fi

mkdir -p "$(dirname "$1")"
target=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
cd "$(dirname "$0")/.."
work=$(mktemp -d "$target.XXXXXX")
trap 'rm -rf "$work"' EXIT

{
  echo '{ global:'
  sh build/exports.sh | sed 's/$/;/'
  echo 'local: *; };'
} >"$work/exports.map"

# Go refuses an overlay inside the module cache, where it keeps a toolchain that it has downloaded.
ln -s "$("$go" env GOROOT)" "$work/go"
sh build/runtime.sh "$work/go" "$work/_runtime" >"$work/overlay.json"

# Go's build cache does not look at headers outside the package, so their checksum goes into a flag.
headers=$(cat include/podlink/*.h | cksum | cut -d' ' -f1)
GOROOT="$work/go" CGO_ENABLED=1 CGO_CFLAGS="${CGO_CFLAGS:--O2 -g} -DPODLINK_HEADERS=$headers" \
  "$work/go/bin/go" build -buildmode=c-shared -trimpath -buildvcs=false \
  -overlay "$work/overlay.json" -o "$work/libpodlink.so" \
  -ldflags "${LDFLAGS_GO:-} -extldflags '${LDFLAGS_CC:-} -Wl,-soname,libpodlink.so.0 \"-Wl,--version-script=$work/exports.map\"'" \
  ./capi
mv -f "$work/libpodlink.so" "$target"
