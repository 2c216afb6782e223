"""Send seeded malformed and costly requests to a server that this starts, with a vocabulary of Qwen's size.

python -m tools.fuzz_server [COUNT [FIRST_SEED]]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.support import tiny
from tests.support.fuzz import fuzz
from tools.bench_host import qwen_sized_tokenizer


def main(count=2000, first=0):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        checkpoint = tiny.write_checkpoint(folder / "chat", vocab_size=151_936)
        qwen_sized_tokenizer(checkpoint)
        findings = fuzz(checkpoint, folder, range(first, first + count))
    for (route, status), times in sorted(findings.statuses.items()):
        print(f"{route:26} {status} {times:5}")
    slowest = sorted(findings.seconds.items(), key=lambda item: -item[1])[:5]
    print("Slowest:", ", ".join(f"seed {seed} {seconds:.1f} s" for seed, seconds in slowest))
    for name, waits in findings.waits.items():
        median, most = np.percentile(waits, [50, 100])
        print(f"Meanwhile, {name}: median {median:.3f} s, longest {most:.2f} s, of {len(waits)}")
    print(f"Peak memory: {findings.peak_memory >> 20} MiB. Exit status after SIGTERM: {findings.exit_status}.")
    for fault in findings.faults:
        print("Fault:", *fault)
    if crashed := "Traceback" in findings.log:
        print(findings.log[findings.log.index("Traceback") :][:5000])
    return bool(findings.faults or findings.exit_status or crashed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
