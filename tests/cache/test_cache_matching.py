"""A stored cache serves the same prompt however it was read, and no model that would compute other rows."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from axllm.api.settings import Settings
from axllm.cache.file import read_entry
from axllm.cache.identity import Identifier, why_foreign
from axllm.cli.commands import cli
from axllm.model.config import HostSteps, LayerKind
from tests.support import ENCODINGS, tiny, user

SYSTEM = "You run the ferry kiosk.\nTickets cost 5.\n"
DATA = Path(__file__).parents[1] / "data"


def from_disk(llm, system=SYSTEM, **options):
    llm.reset()
    return llm.chat([{"role": "system", "content": system}, *user("Hi")], max_tokens=1, **options).stats.cached_on_disk


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("saved_as", ["plain", "bom", "crlf", "blank lines at the end"])
@pytest.mark.parametrize("builder", ["command", "library"])
def test_the_same_file_hits_however_it_is_read(load, checkpoint, saved_as, builder):
    file, tools = Path("s.txt"), [{"name": "light"}]
    file.write_bytes(ENCODINGS[saved_as](SYSTEM))
    llm = load(checkpoint)
    if builder == "command":
        CliRunner().invoke(
            cli, ["cache", "build", str(checkpoint), "--system-file", "s.txt", "--tools", json.dumps(tools)]
        )
    else:
        llm.precompute(file.read_text("utf-8"), tools)
    (path,) = Path("kv").glob("*.safetensors")
    for system in (file.read_text("utf-8"), file.read_bytes().decode(), SYSTEM.strip()):
        assert from_disk(llm, system, tools=tools) == len(read_entry(path).tokens)
        assert CliRunner().invoke(cli, ["cache", "verify", "--system", system], standalone_mode=False).return_value == 0


def test_a_prompt_stays_as_given_unless_a_cache_with_its_salt_holds_it(sim):
    def tokens(system, salt):
        return sim.render([{"role": "system", "content": system}, *user("Hi")], cache_salt=salt)

    with_newline, without = tokens(SYSTEM, None), tokens(SYSTEM.strip(), None)
    assert with_newline != without
    sim.precompute(SYSTEM.strip(), cache_salt="a")
    assert [tokens(SYSTEM, salt) for salt in ("a", "b", None)] == [without, with_newline, with_newline]


def test_a_file_hits_with_a_template_that_trims_it_too(load, tmp_path):
    template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>{% endfor %}"
    llm = load(tiny.write_tokenizer(tiny.write_checkpoint(tmp_path / "model"), template))
    path = llm.precompute("\ufeff" + SYSTEM)
    assert from_disk(llm, SYSTEM.strip()) == len(read_entry(path).tokens)


def test_a_released_cache_with_a_final_newline_still_hits(load):
    """A release wrote tests/data/released/newline.safetensors, for the model beside cache-v1. Never make it again."""
    path = Path(shutil.copy(DATA / "released/newline.safetensors", "kv")).absolute()
    llm = load(DATA / "cache-v1/model")
    for ending in ("\n", ""):
        assert from_disk(llm, "the old ferry and the river" + ending) == len(read_entry(path).tokens)
    assert llm.precompute("the old ferry and the river\n") == path


@pytest.mark.parametrize(
    ("change", "hits"),
    [({"partial_rotary_factor": 0.25}, False), ({"a_future_key": 1}, False), ({"transformers_version": "9"}, True)],
)
def test_a_checkpoints_whole_config_counts(load, tmp_path, change, hits):
    folder = tiny.write_hybrid(tmp_path / "model")
    edit_config(folder, rope_parameters={"rope_theta": 100.0}, partial_rotary_factor=0.5)
    load(folder).precompute(SYSTEM)
    edit_config(folder, **change)
    assert bool(from_disk(load(folder))) == hits


@pytest.mark.parametrize(
    "change",
    [
        {"host_steps": HostSteps(eps=1e-3)},
        {"host_steps": HostSteps(scales_embeddings=True)},
        {"layer_kinds": [LayerKind(), LayerKind(), LayerKind(kv_source=0)]},
    ],
)
def test_so_does_all_that_a_build_leaves_to_the_host(compiled, change):
    model = Settings().locate(compiled)
    ours, theirs = (Identifier(x, "npu").identity(None) for x in (model, replace(model, **change)))
    assert why_foreign(theirs, ours) == "the model's config differs"


def test_the_hash_of_a_config_stays_as_stored_caches_have_it(compiled):
    model = replace(Settings().locate(compiled), host_steps=HostSteps(True, 30.0, {}, 1e-3, 1))
    model.layer_kinds = [LayerKind(window=8), LayerKind(recurrent=True), LayerKind(kv_source=0)]
    assert Identifier(model, "npu").identity(None)["config"] == "9e6ab398acf723f3"
    checkpoint = Settings().locate(DATA / "cache-v1/model")
    assert Identifier(checkpoint, "sim-f32").identity(None)["config"] == "4ef792d47fd81bf5"
