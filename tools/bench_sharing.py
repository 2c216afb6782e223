"""What sharing passes gains over the first release, modelled from published call times. Needs the git history.

python -m tools.bench_sharing [TABLE...]
"""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.emulator.models import TIMES, hollow_model
from tools.bench_host import qwen_sized_tokenizer
from tools.modelled import GROUPS

ROOT = Path(__file__).parent.parent
RELEASE = "89b9b51"  # it serves one request after the other
SIZES = {  # of the models that the call times are for
    "newer": {"hidden": 1024, "width": 1024},
    "older": {"hidden": 1536, "width": 256},
    "small chip": {"hidden": 2048, "width": 512},
}


def unpack_release(folder):
    folder.mkdir()
    archive = subprocess.run(["git", "archive", RELEASE, "axllm"], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return folder


def measure(checkout, model):
    """Seconds by workload, for the axllm package in this folder."""
    command = [sys.executable, "-m", "tools.sharing_workloads", model]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"}
    return json.loads(subprocess.run(command, cwd=checkout, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def report(table, before, now):
    for name, seconds in now.items():
        if name in before:
            comparison = f"{before[name] / seconds:.2f}x as fast as the release's {before[name]:.2f} s"
        else:
            comparison = f"{seconds / now['short alone']:.2f}x its time alone"
        print(f"{table}: {name:26}{seconds:8.2f} s  {comparison}", flush=True)


def main():
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as pool:
        folder = Path(name)
        release, words = unpack_release(folder / "release"), qwen_sized_tokenizer(folder / "words")
        for table in sys.argv[1:] or TIMES:
            model = hollow_model(folder / table, words, groups=GROUPS, times=table, **SIZES[table])
            report(table, *pool.map(measure, (release, ROOT), (model, model)))


if __name__ == "__main__":
    main()
