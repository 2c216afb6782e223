"""The project's own rules: imports point one way, modules stay small, and the docs' examples run."""

import ast
import os
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import click
import pytest
from PIL import Image

import axllm
from axllm.api.settings import Settings
from axllm.base.options import OPTION_NAMES
from axllm.cli.commands import cli
from tests.support import ROOT, tiny
from tests.support.emulator.models import compile_model
from tests.support.scenes import scene
from tests.support.vision_builds import vision_build

ORDER = [
    "cli",
    "server",
    "api",
    "vision",
    "speech",
    "scheduler",
    "cache",
    "chat",
    "grammar",
    "tokenizer",
    "runtime",
    "sim",
    "device",
    "model",
    "base",
]
ENGINE_INTERFACE = {
    *("options", "check", "check_pictures", "prepare_chat", "prepare_text", "submit", "start"),
    *("model", "tokenizer", "template", "stop_ids", "vocab", "defaults", "adapters", "parallel", "load_time"),
    *("backend", "device", "device_memory", "layout", "input_modalities"),
    *("requests", "call", "store", "using_store", "why_miss", "tracing", "close"),
}
PAGES = [ROOT / "README.md", ROOT / "README.zh.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES_WITH_EXAMPLES = [page for page in PAGES if re.search(r"```(python|sh)\n", page.read_text("utf-8"))]


def imported_by(path):
    """Dotted names, also of what a function imports late."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    assert {path.parent.name for path in (ROOT / "axllm").glob("*/__init__.py")} == set(ORDER)
    upward = [
        (str(path.relative_to(ROOT)), name)
        for level, package in enumerate(ORDER)
        for path in (ROOT / "axllm" / package).rglob("*.py")
        for name in imported_by(path)
        if name.startswith("axllm.") and name.split(".")[1] in ORDER[:level]
    ]
    assert upward == []


def test_no_test_file_is_imported():
    for path in [*(ROOT / "tests").rglob("*.py"), *(ROOT / "tools").glob("*.py")]:
        assert not [name for name in imported_by(path) if name.startswith("tests.") and ".test_" in name], path


def test_modules_are_few_and_short():
    lengths = {path: len(path.read_text("utf-8").splitlines()) for path in (ROOT / "axllm").rglob("*.py")}
    assert len(lengths) <= 170
    assert [path for path, lines in lengths.items() if lines > 500] == []


def reaches_inside(source):
    """The expressions that take another object's private attribute, or more of the Engine than its interface."""

    def is_engine(node):
        return re.fullmatch(r"(.*\._?)?engine", ast.unparse(node))

    found = []
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.Attribute):
            continue
        private = node.attr.startswith("_") and not node.attr.endswith("__")
        foreign = ast.unparse(node.value) not in ("self", "cls", "super()")
        beyond_interface = is_engine(node.value) and node.attr not in ENGINE_INTERFACE
        if (private and foreign) or beyond_interface:
            found.append(ast.unparse(node))
    return found


def test_front_doors_keep_to_the_inner_interface():
    sample = "llm._stream; engine.runner.stack; llm.engine.cache; self._engine.disk; self._engine.layout"
    assert len(reaches_inside(sample)) == 4
    examine_the_inside = {"doctor.py", "doctor_checks.py"}
    for package in ("cli", "server"):
        for path in (ROOT / "axllm" / package).rglob("*.py"):
            if path.name not in examine_the_inside:
                assert not reaches_inside(path.read_text("utf-8")), path


def test_everything_public_is_documented():
    api, commands = ((ROOT / "docs" / name).read_text("utf-8") for name in ("api.md", "cli.md"))
    names = {*axllm.__all__, *OPTION_NAMES, *(field.name for field in fields(Settings) + fields(axllm.Stats))}
    for kind in (axllm.LLM, axllm.Stream, axllm.Conversation):
        names |= {name for name in dir(kind) if not name.startswith("_")}
    assert not [name for name in names if not re.search(rf"[`.]{name}\b", api)]
    for command in [*cli.commands.values(), *cli.commands["cache"].commands.values()]:
        own = [x.opts[-1] for x in command.params if isinstance(x, click.Option) and x.name not in names]
        assert not [word for word in (command.name, *own) if word not in commands]


def test_the_manual_is_short():
    assert sum(len(page.read_text("utf-8").splitlines()) for page in (ROOT / "docs").iterdir()) <= 3100


def test_the_package_offers_only_its_public_names():
    assert [name for name in dir(axllm) if not name.startswith("_")] == sorted(axllm.__all__)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_lead_to_a_file_and_a_heading():
    for page in PAGES:
        for name, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            assert not anchor or anchor in anchors_of(target), (page.name, name, anchor)


def test_the_files_that_pages_name_exist():
    ours = "|".join(["axllm", "tests", "tools", "examples", *ORDER])
    missing = [
        (page.name, name)
        for page in PAGES
        for name in re.findall(rf"[` ]((?:{ours})/[\w/]+\.py)\b", page.read_text("utf-8"))
        if not (ROOT / name).exists() and not (ROOT / "axllm" / name).exists()
    ]
    assert missing == []


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples(page, card, checkpoint):
    """Blocks marked `python` or `sh` run in order, with a small model standing in. `console` blocks are not run."""
    text = page.read_text("utf-8")
    fills_the_context = page.name in ("boards.md", "first-board.md")  # by running the doctor
    groups = "128:511:0,256" if fills_the_context else "128:2559:0,512,1024"
    compile_model(checkpoint, "models/Qwen3-0.6B", groups, rank=4)
    tiny.write_checkpoint("models/SmolLM2")
    if "Qwen3-Embedding-0.6B" in text:
        compile_model(checkpoint, "models/Qwen3-Embedding-0.6B", "128:2559:0,512,1024", norm_output="output_norm")
    tiny.write_adapter("adapters/polite", 1)
    Path("kiosk.txt").write_text("You sell ferry tickets.")
    text = re.sub(r"HuggingFaceTB/SmolLM2-\d+M-Instruct", "models/SmolLM2", text)
    if "SmolVLM" in text:
        vision_build(checkpoint, Path("models/SmolVLM"), "SmolVLM")
    Image.fromarray(scene()).save("door.jpg")
    text = text.replace("HuggingFaceTB/SmolVLM-256M-Instruct", "models/SmolVLM")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, command in (("python", [sys.executable, "-c"]), ("sh", ["sh", "-ec"])):
        if blocks := re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL):
            done = subprocess.run(
                [*command, "".join(blocks)], env=env, input="", capture_output=True, text=True, errors="replace"
            )
            assert done.returncode == 0, done.stderr
