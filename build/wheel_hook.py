"""Builds libpodlink.so into the wheel, and tags the wheel for the systems that can load it."""

import os
import platform
import re
import subprocess
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def platform_tag(library: Path) -> str:
    """The library needs only libc, so the newest glibc version that it names says where it runs."""
    versions = re.findall(rb"\0GLIBC_2\.(\d+)", library.read_bytes())
    if not versions:
        return f"linux_{platform.machine()}"
    return f"manylinux_2_{max(17, *map(int, versions))}_{platform.machine()}"


class LibraryHook(BuildHookInterface):
    def initialize(self, version, build_data):
        if platform.system() != "Linux":
            raise SystemExit(f"podlink: only Linux is supported, not {platform.system()}")
        if version == "editable":
            self._make("make", "out/libpodlink.so")
            return
        self._work = tempfile.TemporaryDirectory()
        library = Path(self._work.name, "libpodlink.so")
        self._make("sh", "build/library.sh", str(library))
        build_data["force_include"][str(library)] = "podlink/libpodlink.so"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{platform_tag(library)}"

    def finalize(self, version, build_data, artifact_path):
        if version != "editable":
            self._work.cleanup()

    def _make(self, *command):
        environment = {**os.environ, "LDFLAGS_GO": "-s -w"}
        if subprocess.run(command, cwd=self.root, env=environment).returncode != 0:
            raise SystemExit("podlink: the library could not be built; the reason is above")
