"""./run installs before axllm starts. A stand-in for pip records its calls and makes a hidden package importable."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

PIP = """#!/bin/sh
echo "$4" >> pip-calls
case $4 in *"]") [ ! -e no-extras ] || exit 1 ;; esac
case $4 in *serve*) touch serve-installed ;; esac
case $4 in *vision*) touch vision-installed ;; esac
"""
AXLLM = """
import os, sys

class HideExtras:
    def find_spec(self, name, *rest):
        extra = {"starlette": "serve", "PIL": "vision"}.get(name)
        if extra and not os.path.exists(f"{extra}-installed"):
            raise ModuleNotFoundError(f"No module named '{name}'")

sys.meta_path.insert(0, HideExtras())
import axllm.cli
axllm.cli.main()
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    clone = tmp_path / "my clone"
    (clone / ".venv/bin").mkdir(parents=True)
    (clone / "kvcache").mkdir()
    for name in ("run", "pyproject.toml"):
        shutil.copy(ROOT / name, clone)
    launcher = f'#!/bin/sh\nexec {shlex.join([sys.executable, "-c", AXLLM])} "$@"\n'
    python = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n'
    for name, text in (("pip", PIP), ("axllm", launcher), ("python", python)):
        (clone / ".venv/bin" / name).write_text(text)
        (clone / ".venv/bin" / name).chmod(0o755)
    for name in ("AXLLM_VENV", "AXLLM_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    return lambda *words: subprocess.run([clone / "run", *words], input="Hi", capture_output=True, text=True)


def installed():
    return [line.rpartition("/")[2] for line in Path("pip-calls").read_text().splitlines()]


COMMON = "my clone[serve,vision,audio]"
WITH_SCHEMA = ("-", "--json-schema", '{"const": 1}')


def test_what_a_request_can_need_is_installed_once_beforehand(run, checkpoint):
    shutil.copytree(checkpoint, "my clone/models/tiny")  # found although the clone is not the working directory
    for _ in range(2):
        done = run("generate", "tiny", *WITH_SCHEMA)
        assert done.stdout == "1\n", done.stderr
    assert installed() == [COMMON]


def test_python_uses_the_clones_models_and_the_users_caches_from_elsewhere(run, checkpoint):
    shutil.copytree(checkpoint, "my clone/models/tiny")
    done = run("python", "-c", "from axllm import LLM; print(LLM('tiny').precompute('You sell ferry tickets.'))")
    assert Path(done.stdout.strip()).parent == Path("user-cache/axllm/kvcache").absolute(), done.stderr
    assert installed() == [COMMON]


@pytest.mark.parametrize(
    ("flags", "extra"), [(["--plot", "a.png"], "plot"), (["--weights", "s8"], "fast"), (["--weights=s8"], "fast")]
)
def test_a_flag_gets_its_extra(run, flags, extra):
    run("bench", *flags, "--help")
    assert installed() == [COMMON, f"my clone[{extra}]"]


def test_after_setup_all_no_command_needs_the_network(run):
    run("setup", "all")
    assert run("serve", "--help").returncode == 0
    assert installed() == ["my clone[all]"]


def test_a_request_that_misses_an_extra_installs_nothing(run, checkpoint):
    Path("no-extras").touch()
    done = run("serve", checkpoint)
    assert done.returncode == 1
    assert f"{shlex.quote(sys.executable)} -m pip install starlette" in done.stderr
    assert installed() == [COMMON, "my clone"]
    Path("no-extras").unlink()
    assert run("generate", checkpoint, *WITH_SCHEMA).stdout == "1\n"
    assert installed()[2:] == [COMMON]
