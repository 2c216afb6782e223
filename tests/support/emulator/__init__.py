"""An emulated driver with the vendor's C interfaces. It is unforgiving, counts everything, and can fail."""

import ctypes
import os
import subprocess
from pathlib import Path

import numpy as np

from axllm.device.drivers import library

HERE = Path(__file__).parent.absolute()
C_FILES = sorted(library.COMPILED.parent.rglob("*.c"))
OWNED = ("buffers", "models", "handles", "started")  # what closing a device must release
LIVE = (*OWNED, "runtime")  # and a process, before it ends
TRAFFIC = ("to_device", "to_host", "copies", "synced", "requests", "waits")
COUNTS = (*TRAFFIC, "loads", "decodes", "prefills", "posts", "encodes", "run_ns", "modelled_ns")
MASK_FAULTS = (
    "plain_masks",  # a row sees everything before the last column that it is shown
    "causal_chunks",  # cache rows can be hidden, but a chunk's row sees all the chunk's earlier rows
)
OFFSET_FAULTS = {  # for an output that is bound at a row of a cache; each with a value that shows it
    "ignore_offsets": 1,
    "round_offsets": 4096,  # down to a multiple of this
    "short_offsets": 1024,  # only the remainder of a division by this counts
    "refuse_offsets": 1,
    "overrun_rows": 16,  # so many bytes after the row are cleared
}
STREAM_FAULTS = (
    "no_streams",  # a stream can be made but takes no call, as has been seen on a card
    "reverse_streams",  # queued calls run last to first
    "early_waits",  # a wait returns while the last call is still queued
)
FAULTS = ("paced", "drop_flush", "drop_invalidate", "drop_copies", "no_chaining", "fail_signal", "no_host_memory")
FAULTS += (*MASK_FAULTS, *OFFSET_FAULTS, *STREAM_FAULTS)
DEFAULTS = {
    "capacity": 8 << 30,
    "cards": 2,
    "violations": 0,
    "copy_us": 100,  # what a small copy costs on the modelled clock; 1,000 has been reported too
    "load_us": 0,  # how long loading a file sleeps
    "npu_mode": 0,  # 1 to 3: another program has split the NPU
    "reports_bf16": 0,  # 0: bf16 is type 0, as in the SDKs that boards ship with; 1: as in the newest
    "exact_usage": 0,  # 0: a model's memory figure counts its weights once per group
    "old_engine": 0,  # 1: the chip's 2.6.3sp, which frees the outputs that a model last ran with as it unloads it
}


class Driver:
    """Compiles the 'chip' or 'card' driver into a folder. Its counters and settings are items."""

    def __init__(self, kind, folder, compiled=False):
        """`compiled` says that another process has filled the folder."""
        self._is_compiled = compiled
        self.kind, self.folder = kind, Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.execute = "AX_ENGINE_RunGroupIOSync" if kind == "chip" else "axclrtEngineExecute"
        name = "libax_sys.so" if kind == "chip" else "libaxcl_rt.so"
        sources = [HERE / "core.c", HERE / "axmodel.c", HERE / f"{kind}.c", f'-DCOMPUTE_PY="{HERE / "compute.py"}"']
        siblings = ["libspdlog.so.1.14", "libaxcl_logger.so"] if kind == "card" else []
        needs = [f"-L{self.folder}", "-Wl,--no-as-needed"]
        for sibling in siblings:  # each needs those before it, and none has an RPATH
            self._compile(sibling, "-xc", os.devnull, *needs)
            ctypes.CDLL(str(self.folder / sibling))
            needs.append(f"-l:{sibling}")
        self._compile(name, *sources, *needs, "-Wall", "-Wl,-Bsymbolic", "-fvisibility=hidden", "-pthread", "-ldl")
        if kind == "chip":  # without an RPATH, like the vendor's: it loads only after libax_sys
            self._compile("libax_engine.so", "-xc", os.devnull, *needs, "-lax_sys")
        self._library = ctypes.CDLL(str(self.folder / name))
        self._library.emu_field.restype = ctypes.POINTER(ctypes.c_int64)

    def _compile(self, name, *arguments):
        if self._is_compiled:
            return
        command = [os.environ.get("CC", "cc"), "-O2", "-shared", "-fPIC", f"-Wl,-soname,{name}"]
        subprocess.run([*command, "-o", self.folder / name, *arguments], check=True)

    def __getitem__(self, name):
        return self._library.emu_field(name.encode())[0]

    def __setitem__(self, name, value):
        self._library.emu_field(name.encode())[0] = value

    def live(self):
        """What has not been released."""
        return {name: self[name] for name in OWNED if self[name]}

    def zero_counts(self):
        for name in COUNTS:
            self[name] = 0
        self["peak_bytes"] = self["bytes"]

    def reset(self):
        self.zero_counts()
        for name, value in (dict.fromkeys(FAULTS, 0) | DEFAULTS).items():
            self[name] = value
        self.fail("")
        self.script([])

    def fail(self, call, after=0):
        self._library.emu_fail(call.encode(), ctypes.c_long(after))

    def script(self, tokens):
        """Hollow models answer position p with tokens[p + 1]."""
        tokens = np.array(tokens, np.int32)
        self._library.emu_script(ctypes.c_void_p(tokens.ctypes.data), ctypes.c_long(len(tokens)))

    def environment(self, **settings):
        """For another process. A setting that is a call's name fails it after so many successes."""
        return {
            "AXLLM_DRIVER_DIR": str(self.folder),
            "LD_LIBRARY_PATH": str(self.folder),  # where axengine looks
            "AXEMU": ",".join(f"{name}={value}" for name, value in settings.items()),
        }


def compile_axllm(folder):
    """What an install makes of the package's C files. Set `library.COMPILED` to the result."""
    path = Path(folder) / library.COMPILED.name
    flags = ["-O3", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, "-o", path, *C_FILES, "-lm"], check=True)
    return path


def read_report(path):
    """The counters that a process left at exit, if AXEMU_REPORT named this file."""
    return {name: int(value) for name, value in map(str.split, Path(path).read_text().splitlines())}
