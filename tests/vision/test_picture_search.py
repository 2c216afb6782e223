"""Qwen3-VL-Embedding against transformers, whose vectors tools/record_picture_models.py recorded."""

import base64
import json
from pathlib import Path

import numpy as np
import openai
import pytest
from PIL import Image

from axllm import LLM, ContextOverflowError, Embedder, InputError, ModelError
from tests.support import ROOT, axllm
from tests.support.emulator.models import compile_model
from tests.support.picture_models import INPUTS, INSTRUCTION, PHOTOS, write_picture_embedder
from tests.support.servers import serving

RECORDED = json.loads((ROOT / "tests/data/picture_models.json").read_text())["search"]
DOCUMENTS, QUERIES = (np.array([one["vector"] for one in RECORDED[name]]) for name in ("documents", "queries"))


def assert_near(vectors, expected):
    np.testing.assert_allclose(vectors, expected, atol=0.01, rtol=0)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_picture_embedder(tmp_path_factory.mktemp("search") / "tiny")


@pytest.fixture(scope="module")
def build(source):
    folder = source.with_name("Qwen3-VL-Embedding-2B")
    return compile_model(source, folder, prefix="qwen3_vl_text", norm_output="output_norm")


@pytest.fixture(scope="module")
def photo(source):
    Image.fromarray(PHOTOS[0]).save(source.with_name("photo.png"))
    return source.with_name("photo.png")


@pytest.fixture
def embedder(source):
    with Embedder(source, max_context=128) as embedder:
        yield embedder


@pytest.mark.parametrize("driver", [None, "chip", "card"])
def test_ids_and_vectors_are_those_of_transformers(driver, use_driver, source, build):
    if driver:
        use_driver(driver)
    with Embedder(build if driver else source) as embedder:
        assert [embedder.render(given) for given in INPUTS] == [one["prompt"] for one in RECORDED["documents"]]
        assert_near(embedder.encode(INPUTS), DOCUMENTS)
        assert_near(embedder.encode(INPUTS, instruction=INSTRUCTION), QUERIES)
    assert np.abs(DOCUMENTS[1] - DOCUMENTS[2]).max() > 0.03  # equal ids, so only the picture tells them apart


def test_a_picture_is_known_by_its_type_and_a_string_is_text(embedder, photo):
    forms = [photo, Image.fromarray(PHOTOS[0]), PHOTOS[0], {"image": str(photo)}, {"image": photo.read_bytes()}]
    assert_near([embedder.encode(form) for form in forms], [DOCUMENTS[1]] * len(forms))
    assert embedder.render(str(photo)[-40:]) == embedder.render({"text": str(photo)[-40:]})
    assert_near(embedder.encode(INPUTS[0]["text"]), DOCUMENTS[0])
    mark = "<|vision_start|><|image_pad|><|vision_end|>"
    placeholder = embedder.engine.tokenizer.controls["<|image_pad|>"]
    assert embedder.render({"image": photo, "text": mark}).count(placeholder) == 12


def test_many_pictures_keep_their_order_and_report_progress(embedder):
    seen = []
    vectors = embedder.encode(np.stack(PHOTOS * 9), progress=lambda *counts: seen.append(counts))
    assert_near(vectors, np.tile(DOCUMENTS[1:3], (9, 1)))
    assert seen[-1] == (18, 18)


def test_truncating_cuts_text_and_never_a_picture(embedder, photo):
    long = {"image": photo, "text": "7" * 200}
    with pytest.raises(ContextOverflowError):
        embedder.encode(long)
    ids = embedder.render(long, truncate=True)
    assert (len(ids), ids[-6:]) == (128, RECORDED["documents"][1]["prompt"][-6:])
    with pytest.raises(ContextOverflowError, match="fewer pictures"):
        embedder.encode({"image": [photo] * 9}, truncate=True)


def test_refusals(embedder, source, checkpoint, photo):
    for bad in ({}, {"image": photo, "caption": "a"}, {"text": 7}, Path("missing.png")):
        with pytest.raises(InputError, match="input at index 1"):
            embedder.encode(["a", bad])
    with Embedder(checkpoint) as for_text, pytest.raises(InputError, match="embeds only text"):
        for_text.encode(photo)
    with pytest.raises(ModelError, match="is an embedding model"):
        LLM(source)


def test_the_command_finds_pictures_beside_its_input(source, photo):
    table = photo.with_name("photos.csv")
    table.write_text("Image;Text\nphoto.png;\nphoto.png;is it red?\n")
    axllm("embed", source, table, "-o", "out.npy")
    assert_near(np.load("out.npy"), DOCUMENTS[[1, 3]])
    table.write_text("image\nphoto.png\n")
    axllm("embed", source, table, "-o", "out.npy")
    assert_near(np.load("out.npy"), DOCUMENTS[[1]])


def test_the_server_takes_objects_and_messages_but_opens_no_file(source, photo):
    url = "data:image/png;base64," + base64.b64encode(photo.read_bytes()).decode()

    def chat(url):
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "is it red?"}]
        system, opened = {"role": "system", "content": INSTRUCTION}, {"role": "assistant", "content": ""}
        return [system, {"role": "user", "content": content}, opened]

    with serving(source, source.parent) as server:

        def embed(**body):
            return [item["embedding"] for item in server.client.post("/embeddings", cast_to=object, body=body)["data"]]

        assert_near(
            embed(input=[INPUTS[0], {"image": url}, {"image": url, "text": "is it red?"}]), DOCUMENTS[[0, 1, 3]]
        )
        assert_near(embed(messages=chat(url), continue_final_message=True, add_special_tokens=True), QUERIES[[3]])
        for body in (
            {"input": {"image": str(photo)}},
            {"messages": chat(str(photo))},
            {"messages": chat(url) * 2},
            {"messages": chat(url), "input": "a"},
        ):
            with pytest.raises(openai.BadRequestError):
                embed(**body)
