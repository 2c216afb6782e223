import gc
import json
import os
import signal
import sys
from functools import cache
from pathlib import Path

# Before numpy and huggingface_hub read them. The tests move the user's cache, but downloads should stay.
os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface").expanduser()))
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # else each of hundreds of processes compiles the package again
os.environ["OPENBLAS_NUM_THREADS"] = os.environ["NUMBA_NUM_THREADS"] = "1"  # more would spin on a busy machine

import pytest

from axllm import LLM
from axllm.model.locate import locate
from axllm.runtime.costs import Costs
from tests.support import SMOL, slow, tiny
from tests.support.emulator import Driver, compile_axllm
from tests.support.emulator.models import SMALL, compile_model, scripted_model

# A shell's background job starts with Ctrl-C ignored, and its children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # else every full collection walks all that the test files imported


class SteadyCosts(Costs):
    def record(self, shape, seconds):
        super().record(shape, 0.06 if shape and shape.rows > 1 else 0.04)


@pytest.fixture(scope="session", autouse=True)
def steady_pass_times():
    """Passes are planned from measured times, so a busy machine would otherwise change which ones a test sees."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("axllm.runtime.runner.Costs", SteadyCosts)
        yield


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    if "smol" in request.fixturenames:  # packing a real vocabulary is slow, so these tests share the result
        packed = tmp_path_factory.getbasetemp() / "packed"
        packed.mkdir(exist_ok=True)
        (tmp_path / "user-cache/axllm").mkdir(parents=True)
        (tmp_path / "user-cache/axllm/tokenizers").symlink_to(packed)
    (tmp_path / "kv").mkdir()
    monkeypatch.setenv("AXLLM_CACHE_DIR", str(tmp_path / "kv"))
    monkeypatch.setenv("AXLLM_DRIVER_DIR", str(tmp_path / "no-driver"))
    for name in ("AXLLM_DEVICES", "AXLLM_API_KEY", "AXLLM_MODELS_DIR"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def reference():
    return json.loads((Path(__file__).parent / "data/reference.json").read_text())


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("checkpoint") / "tiny")


@pytest.fixture(scope="session")
def compiled(checkpoint, tmp_path_factory):
    return compile_model(checkpoint, tmp_path_factory.mktemp("compiled") / "tiny")


@pytest.fixture(scope="session")
def shared_build(tmp_path_factory):
    """Compiles a checkpoint once for all tests, so none may change the result."""

    @cache
    def build(source, groups, rank):
        return compile_model(source, tmp_path_factory.mktemp("shared") / "build", groups, rank=rank)

    return lambda source, groups=SMALL, rank=0: build(Path(source).absolute(), groups, rank)


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    """The real SmolLM2-135M-Instruct, downloaded once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.getbasetemp())  # else it would land in the checkout's ./models
        return locate(SMOL, None, None, lambda: None).folder


@pytest.fixture(scope="session")
def whisper_tiny(tmp_path_factory):
    """The real whisper-tiny, downloaded once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.getbasetemp())
        return locate("openai/whisper-tiny", None, None, lambda: None).folder


@pytest.fixture(scope="session")
def drivers(tmp_path_factory):
    """By kind, "chip" or "card". Each is compiled when a test first asks for it."""

    class Drivers(dict):
        def __missing__(self, kind):
            return self.setdefault(kind, Driver(kind, tmp_path_factory.mktemp(kind)))

    return Drivers()


@pytest.fixture(scope="session")
def compiled_c(tmp_path_factory):
    return compile_axllm(tmp_path_factory.mktemp("replay"))


@pytest.fixture
def c_loop(compiled_c, monkeypatch):
    """Passes run in C, whether or not this install has compiled it."""
    monkeypatch.setattr("axllm.device.drivers.library.COMPILED", compiled_c)


@pytest.fixture(params=["C", "Python"])
def loop(request, c_loop, tmp_path, monkeypatch):
    """Each way to run a pass's calls in turn."""
    if request.param == "Python":
        monkeypatch.setattr("axllm.device.drivers.library.COMPILED", tmp_path / "not compiled")
    return request.param


@pytest.fixture
def use_driver(drivers, monkeypatch, isolated, c_loop):
    """Every test on a driver also checks that it broke no rule and released everything."""
    used = set()

    def use(kind):
        used.add(drivers[kind])
        drivers[kind].reset()
        monkeypatch.setenv("AXLLM_DRIVER_DIR", str(drivers[kind].folder))
        return drivers[kind]

    yield use
    for driver in used:
        assert (driver.live(), driver["violations"]) == ({}, 0)


@pytest.fixture(params=["chip", "card"])
def driver(request, use_driver):
    return use_driver(request.param)


@pytest.fixture(params=["chip", "card", "axengine"])
def device(request, use_driver, monkeypatch):
    """Each way to run compiled files in turn."""
    if request.param == "axengine":
        from tests.support import fake_axengine

        monkeypatch.setitem(sys.modules, "axengine", fake_axengine)
    else:
        use_driver(request.param)


@pytest.fixture
def card(use_driver):
    return use_driver("card")


@pytest.fixture
def chip(use_driver):
    return use_driver("chip")


@pytest.fixture
def load(use_driver):
    """LLM(...), closed after the test."""
    opened = []
    yield lambda *arguments, **settings: opened.append(LLM(*arguments, **settings)) or opened[-1]
    for llm in opened:
        llm.close()


# axengine shares the simulator's stack, and the `device` fixture always tries what is its own.
@pytest.fixture(params=["sim", "chip", "card", pytest.param("axengine", marks=slow)])
def backend(request, use_driver, load, checkpoint, shared_build, monkeypatch):
    """Opens a checkpoint on each backend in turn, compiling it where that is needed."""
    if request.param == "axengine":
        from tests.support import fake_axengine

        monkeypatch.setitem(sys.modules, "axengine", fake_axengine)
    elif request.param != "sim":
        use_driver(request.param)

    def open_(source=checkpoint, groups=SMALL, rank=0, **settings):
        if request.param == "sim":
            return load(source, groups=groups, **settings)
        return load(shared_build(source, groups, rank), **settings)

    return open_


@pytest.fixture
def sim(load, checkpoint):
    return load(checkpoint, groups=SMALL)


@pytest.fixture
def scripted(use_driver, load, checkpoint, tmp_path_factory):
    """Opens a model that writes these replies, on the emulated card. `write_script` says how to give them."""
    use_driver("card")

    def open_(replies, source=checkpoint, groups=SMALL, **settings):
        return load(scripted_model(source, tmp_path_factory.mktemp("scripted") / "tiny", replies, groups), **settings)

    return open_


@pytest.fixture(scope="session")
def cold(checkpoint, tmp_path_factory):
    """Logits without any cache or chunk boundary."""
    with LLM(checkpoint, groups="512:512:0", cache_dir=tmp_path_factory.mktemp("empty")) as llm:
        yield lambda ids, **options: llm.reset() or llm.logits(ids, **options)
