"""Compiles the package's C files. Where that fails, the package is pure Python, and does their work more slowly."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARY = "axllm/libaxllm.so"  # in the source tree, where an editable install finds it too


class CompileHook(BuildHookInterface):
    def initialize(self, version, build_data):
        sources, library = sorted(Path(self.root, "axllm").rglob("*.c")), Path(self.root, LIBRARY)
        library.unlink(missing_ok=True)  # it may be from older sources
        try:
            compiler = shlex.split(os.environ.get("CC") or "cc")
            subprocess.run([*compiler, "-O3", "-shared", "-fPIC", "-o", library, *sources, "-lm"], check=True)
            # A compiler for another machine succeeds too.
            subprocess.run([sys.executable, "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", library], check=True)
        except (OSError, ValueError, subprocess.CalledProcessError) as error:
            library.unlink(missing_ok=True)
            self.app.display_warning(f"The C files were not compiled, so passes will run in a Python loop: {error}")
            return
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(tag=f"py3-none-{platform}", pure_python=False)  # it suits any Python on this platform
        build_data["artifacts"].append(f"/{LIBRARY}")
