"""A model's default that undoes the sampling which a request asks for is named in a warning."""

import json

import pytest

from axllm.decoding.greedy_defaults import greedy_defaults
from axllm.decoding.option_checks import check_options
from tests import tiny
from tests.support import user
from tests.test_guards import serving


def test_the_warning_names_the_default_once(load, tmp_path, caplog):
    folder = tiny.write_tokenizer(tiny.write_checkpoint(tmp_path / "model"))
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1}))
    llm = load(folder)

    def replies(**options):
        return {tuple(llm.chat(user("Hi"), max_tokens=4, seed=seed, **options).token_ids) for seed in range(3)}

    assert len(replies(temperature=50, top_k=0)) > 1
    assert "top_k" not in caplog.text
    assert len(replies(temperature=50)) == 1
    assert caplog.text.count("top_k=1") == 1


def test_a_servers_flag_is_a_default_too(checkpoint):
    with serving(checkpoint, "--top-k", "1") as server:
        assert server.fetch("/v1/completions", {"prompt": "a", "max_tokens": 1, "temperature": 1.5}).status == 200
    assert "top_k=1" in server.log


@pytest.mark.parametrize(
    ("given", "defaults", "named"),
    [
        ({"top_p": 0.9}, {"top_k": 1}, ["top_k=1"]),
        ({"temperature": 1}, {"top_k": 1, "top_p": 0.001, "temperature": 0.01}, ["top_k=1", "top_p=0.001"]),
        ({"top_k": 40}, {"temperature": 1e-6}, ["temperature=1e-06"]),
        ({"n": 3}, {"temperature": 0}, ["temperature=0"]),
        ({"top_k": 40}, {"temperature": 0}, []),
        ({"temperature": 0, "top_p": 0.9}, {"top_k": 1}, []),
        ({"top_p": 1, "temperature": None}, {"top_k": 1}, []),
        ({"beam_width": 3}, {"temperature": 0}, []),
    ],
)
def test_which_defaults_undo_a_request(given, defaults, named):
    assert greedy_defaults(given, check_options(given, defaults)) == named
