"""Host time per token and launch time beside the vendor's C++, on an emulated chip whose calls sleep.

python -m tools.bench_vendor LLM_SMOKE

LLM_SMOKE is the path of ax-llm's `llm_smoke`, built for the AX650 backend with the structs' ARM layout.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

from tests.support import tiny
from tests.support.emulator import Driver, compile_axllm, read_report
from tests.support.emulator.models import EMBEDDINGS, hollow_model
from tests.support.vocabularies import write_vendor_file
from tools.bench_host import qwen_sized_vocabulary
from tools.modelled import GROUPS

CONFIG = {
    "template_filename_axmodel": "qwen2_p128_l%d_together.axmodel",
    "axmodel_num": 28,
    "filename_post_axmodel": "qwen2_post.axmodel",
    "url_tokenizer_model": "tokenizer.txt",
    "tokenizer_type": "Qwen2_5",
    "post_config_path": "post_config.json",
    "filename_tokens_embed": EMBEDDINGS,
    "tokens_embed_num": 151_936,
    "tokens_embed_size": 1536,
    "b_use_mmap_load_embed": True,
    "system_prompt": "You are a helpful assistant.",  # as llm_smoke has it
}
FIRST_WORD = {"C++": re.compile(rb"ttft: .*\n."), "axllm": re.compile(b".")}  # the C++ logs to stdout too
# The `axllm` command, with the C loop whether or not this install has compiled it.
AXLLM = """
import pathlib, sys, axllm.cli, axllm.device.drivers.library as library
library.COMPILED = pathlib.Path(sys.argv.pop(1))
axllm.cli.main()
"""
ROUNDS, TOKENS = 3, 26  # the driver takes the median of the last 21


def build(folder):
    """One folder in the vendor's layout, which both programs read."""
    vocabulary = qwen_sized_vocabulary()
    words = tiny.write_tokenizer(folder / "words", made=vocabulary)
    model = hollow_model(folder / "model", words, groups=GROUPS, times="newer")
    for path in model.glob("tokenizer*.json"):
        path.unlink()
    write_vendor_file(model / CONFIG["url_tokenizer_model"], vocabulary)
    (model / "config.json").write_text(json.dumps(CONFIG))
    return model


def set_sampling(model, top_k):
    """Greedy, if `top_k` is 0."""
    config = {"enable_top_k_sampling": top_k > 0, "top_k": top_k or 1, "enable_temperature": False, "temperature": 1}
    config |= {"enable_top_p_sampling": False, "top_p": 1}
    config |= {"enable_repetition_penalty": False, "repetition_penalty": 1, "penalty_window": 20}
    (model / CONFIG["post_config_path"]).write_text(json.dumps(config))


class Programs:
    def __init__(self, smoke, model, driver):
        self.smoke, self.model, self.driver = smoke, model, driver
        self.axllm = [sys.executable, "-c", AXLLM, compile_axllm(driver.folder)]

    def run(self, name, tokens, *flags, **settings):
        """The seconds to the first word, and the host's milliseconds per token."""
        if name == "C++":
            command = [self.smoke, self.model, tokens, "--prompt", "Hi"]
        else:
            command = [*self.axllm, "generate", self.model, "Hi", "--max-tokens", tokens, *flags]
        report = self.driver.folder / "report"
        env = os.environ | self.driver.environment(**settings) | {"AXEMU_REPORT": str(report)}
        start, printed = perf_counter(), b""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(list(map(str, command)), env=env, bufsize=0, **pipes) as process:
            while not FIRST_WORD[name].search(printed) and (more := process.stdout.read(1 << 16)):
                printed += more
            launch = perf_counter() - start
            errors = process.communicate()[1]
        counts = read_report(report)
        assert process.returncode == counts["violations"] == 0, errors.decode()
        assert counts["posts"] >= tokens, f"{name} stopped early"
        return launch, counts["token_host_ns"] / 1e6

    def host_ms(self, name):
        return self.run(name, TOKENS, paced=1)[1]

    def launch(self, name, *flags):
        return self.run(name, 2, *flags, paced=1, load_us=100_000)[0]


def compare(title, measures):
    """The programs take turns. The first is the one that the others are compared with."""
    rounds = [[measure() for measure in measures.values()] for _ in range(ROUNDS)]
    medians = list(map(median, zip(*rounds, strict=True)))
    for name, value in zip(measures, medians, strict=True):
        print(f"{title:30}{name:20}{value:.2f}  {value / medians[0]:.2f} times", flush=True)


def main(smoke):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["XDG_CACHE_HOME"] = os.environ["AXLLM_CACHE_DIR"] = str(folder / "empty")
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
        programs = Programs(smoke, build(folder), Driver("chip", folder / "chip"))
        set_sampling(programs.model, top_k=0)
        programs.run("axllm", 1)  # the first start converts the tokenizer
        for title, top_k in (("greedy", 0), ("top-k 40", 40)):
            set_sampling(programs.model, top_k)
            compare(f"host ms per token, {title}", {name: partial(programs.host_ms, name) for name in FIRST_WORD})
        launches = {name: partial(programs.launch, name) for name in FIRST_WORD}
        launches["axllm --skip-check"] = partial(programs.launch, "axllm", "--skip-check")  # the C++ checks nothing
        compare("launch to first token, s", launches)


if __name__ == "__main__":
    main(*sys.argv[1:])
