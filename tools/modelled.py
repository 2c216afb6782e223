"""A clock for modelled figures: this process's CPU time, plus what the emulated card's calls and copies would take.

Nothing waits for it, so a benchmark is quick, and other programs on the machine hardly disturb it.
A small copy costs 0.1 ms. With AXEMU=copy_us=1000 in the environment, it costs 1 ms.
"""

import os
import sys
import time

from tests.support.emulator import Driver

GROUPS = "128:2047:0,128,256,384,512,640,768,896,1024"


def modelled_card(folder):
    """Install an emulated card, and make `perf_counter` read its clock: axllm plans its passes by that too."""
    driver = Driver("card", folder)
    os.environ["AXLLM_DRIVER_DIR"] = os.environ["AXLLM_CACHE_DIR"] = str(driver.folder)

    def clock():
        return time.process_time() + driver["modelled_ns"] / 1e9

    importers = [module for name, module in sys.modules.items() if name.startswith("axllm.")]
    for module in (time, *importers):
        if hasattr(module, "perf_counter"):
            module.perf_counter = clock
    return driver
