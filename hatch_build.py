"""Compiles the loop that runs a pass. Where that fails, the package is pure Python, and has a loop of its own."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE, LIBRARY = "axllm/device/drivers/replay.c", "axllm/device/drivers/libreplay.so"


class ReplayHook(BuildHookInterface):
    def initialize(self, version, build_data):
        source, library = Path(self.root, SOURCE), Path(self.root, LIBRARY)  # in place, for an editable install
        library.unlink(missing_ok=True)  # it may be from an older source
        try:
            compiler = shlex.split(os.environ.get("CC") or "cc")
            subprocess.run([*compiler, "-O2", "-shared", "-fPIC", "-o", library, source], check=True)
            # A compiler for another machine succeeds too.
            subprocess.run([sys.executable, "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", library], check=True)
        except (OSError, ValueError, subprocess.CalledProcessError) as error:
            library.unlink(missing_ok=True)
            self.app.display_warning(f"{SOURCE} was not compiled, so passes will run in a Python loop: {error}")
            return
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(tag=f"py3-none-{platform}", pure_python=False)  # it suits any Python on this platform
        build_data["artifacts"].append(f"/{LIBRARY}")
