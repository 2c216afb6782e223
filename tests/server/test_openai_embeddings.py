"""/v1/embeddings through the real openai package, against vectors recorded from transformers."""

import json

import numpy as np
import openai
import pytest

from axllm import Embedder
from tests.support import ROOT
from tests.support.embedding_models import INSTRUCTION, TEXTS, write_embedding_checkpoint
from tests.support.servers import serving

RECORDED = json.loads((ROOT / "tests/data/vectors.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_embedding_checkpoint(tmp_path_factory.mktemp("embeddings") / "small")


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, folder.parent, "--max-context", "511") as started:
        yield started


def embed(server, texts, **given):
    answer = server.client.embeddings.create(model="any", input=texts, **given)
    assert [item.index for item in answer.data] == list(range(len(answer.data)))
    return np.array([item.embedding for item in answer.data]), answer.usage


@pytest.mark.parametrize("given", [{}, {"encoding_format": "float"}], ids=["base64, the client's default", "float"])
def test_vectors_match_transformers(server, given):
    vectors, _ = embed(server, list(TEXTS), **given)
    np.testing.assert_allclose(vectors, RECORDED["qwen3"], atol=0.02)


def test_texts_and_token_ids_alone_or_in_lists(server, folder):
    with Embedder(folder) as embedder:
        ids, expected = embedder.tokenize("red green"), embedder.encode("red green")
        query = embedder.encode("red green", instruction=INSTRUCTION)
    for given, count in (("red green", 1), (ids, 1), (["red green"] * 2, 2), ([ids] * 3, 3)):
        vectors, usage = embed(server, given)
        np.testing.assert_allclose(vectors, [expected] * count, atol=0.01)
        assert usage.prompt_tokens == usage.total_tokens == count * (len(ids) + 1)  # with the end token
    (short,), _ = embed(server, "red green", dimensions=8)
    np.testing.assert_allclose(short, expected[:8] / np.linalg.norm(expected[:8]), atol=0.02)
    np.testing.assert_allclose(embed(server, ids, extra_body={"instruction": INSTRUCTION})[0], [query], atol=0.01)


@pytest.mark.parametrize(
    ("texts", "given", "cause"),
    [
        ([], {}, "none empty"),
        (["red", ""], {}, "none empty"),
        (["red"] * 2049, {}, "not 2049"),
        ([10**6], {}, "1000000"),
        ("x" * 600, {}, "601 tokens"),
        ("red", {"dimensions": 0}, "dimensions"),
        ("red", {"encoding_format": "int8"}, "encoding_format"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_named(server, texts, given, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        embed(server, texts, **given)


def test_the_list_of_models_says_which_embed(server):
    (model,) = server.client.models.list().data
    assert (model.type, server.client.models.retrieve("small").id) == ("embedding", "small")


def test_a_compiled_chat_model_embeds_only_without_its_norm_and_when_told_to(compiled, drivers, tmp_path):
    env = drivers["card"].environment()
    with serving(compiled, tmp_path, env=env) as server:
        response, text = server.fetch({"input": "red"}, "/v1/embeddings")
        assert (response.status, "--no-final-norm" in text) == (500, True)
    with serving(compiled, tmp_path, "--no-final-norm", env=env) as server:
        assert server.client.embeddings.create(model="tiny", input="red").data[0].embedding
        assert server.fetch({"prompt": "red", "max_tokens": 1}, "/v1/completions")[0].status == 200
