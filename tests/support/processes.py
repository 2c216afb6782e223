"""Python in a process of its own, on the emulated driver."""

import os
import subprocess
import sys

from tests.support.emulator import LIVE, read_report


def run_python(driver, code, *arguments, **settings):
    """Returns what the process printed. It must find the driver by AXLLM_DRIVER_DIR alone, and release it all."""
    env = os.environ | driver.environment(**settings) | {"LD_LIBRARY_PATH": "", "AXEMU_REPORT": "report"}
    done = subprocess.run([sys.executable, "-c", code, *arguments], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = read_report("report")
    assert not any(report[name] for name in (*LIVE, "violations"))
    return done
