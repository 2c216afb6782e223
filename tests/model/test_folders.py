"""The layouts that people have, and the ways in which they are broken."""

import json
import random
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

from axllm import AxllmError, InputError, ModelError
from axllm.api.engine import Engine
from axllm.api.settings import Settings
from axllm.base.tensors import BF16
from axllm.device.drivers import chip as chip_driver
from axllm.model.axmodel import Tensor, Tensors
from tests.support import ENCODINGS, assert_close, tiny, user
from tests.support.emulator.models import EMBEDDINGS, compile_model
from tests.support.folders import IDS, SAMPLER, VENDOR, current_repository, write_json


def compiler_output(source, root):
    return compile_model(source, root, "16:255", tokenizer=False), {"tokenizer": source}


def compiler_output_without_embeddings(source, root):
    (compile_model(source, root, tokenizer=False) / EMBEDDINGS).unlink()
    return root, {"tokenizer": source}


def python_example(source, root):
    folder = compile_model(source, root / "Tiny_axmodel", tokenizer=False)
    table = np.fromfile(folder / EMBEDDINGS, BF16).reshape(tiny.VOCAB, -1)
    np.save(folder / "model.embed_tokens.weight.npy", table.astype(np.float32))
    (folder / EMBEDDINGS).unlink()
    shutil.copytree(source, root / "Tiny", ignore=shutil.ignore_patterns("*.safetensors"))
    write_json(root / "Tiny/model.safetensors.index.json", {"weight_map": {"x": "model-00001-of-00002.safetensors"}})
    return root, {}


def older_repository(source, root):
    folder = compile_model(source, root / "tiny-ax650", tokenizer=False)
    table = np.fromfile(folder / EMBEDDINGS, BF16).astype(np.float32)
    table.tofile(folder / "qwen2.model.embed_tokens.weight.float32.bin")
    (folder / EMBEDDINGS).unlink()
    (folder / "qwen2_p16_l0_together.axmodel.onnx").touch()
    (folder / "vision_encoder.axmodel").touch()
    compile_model(source, root / "tiny-AX620E", "16:100:0", tokenizer=False)
    (tiny.write_tokenizer(root / "tiny_tokenizer", None) / "chat_template.jinja").write_text(tiny.TEMPLATE)
    (root / "config.json").touch()
    (root / "run_tiny.sh").write_text(
        "./main --axmodel_num 3 \\\n --template_filename_axmodel qwen2_p16_l%d_together.axmodel"
    )
    (root / "run_other.sh").write_text('./main --template_filename_axmodel "other_l%d.axmodel" --axmodel_num 2')
    (root / "tp4").mkdir()
    (root / "tp4/qwen2_p16_l0_together.tar").touch()
    write_json(root / "post_config.json", SAMPLER)
    return root, {}


def config_that_points_outside(source, root):
    current_repository(source, root / "files")
    paths = ("url_tokenizer_model", "template_filename_axmodel", "filename_post_axmodel", "filename_tokens_embed")
    write_json(root / "entry/config.json", VENDOR | {key: f"../files/{VENDOR[key]}" for key in paths})
    return root / "entry", {}


def m5stack_package(source, root):
    folder = compile_model(source, root / "data/tiny-ax630c", prefix="qwen3", tokenizer=False)
    tiny.write_tokenizer(folder / "tokenizer")
    given = {key: VENDOR[key] for key in ("template_filename_axmodel", "axmodel_num", "filename_post_axmodel")}
    given |= {"tokenizer_type": 2, "filename_tokenizer_model": "http://localhost:8080"}
    write_json(root / "data/models/mode_tiny-ax630c.json", {"mode_param": given})
    return folder, {}


LAYOUTS = [
    compiler_output,
    compiler_output_without_embeddings,
    python_example,
    older_repository,
    current_repository,
    config_that_points_outside,
    m5stack_package,
]


@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_chats(driver, load, checkpoint, cold, layout, linked, tmp_path):
    root = tmp_path / "我的 modèles"
    folder, settings = layout(checkpoint, root)
    for number, path in enumerate([x for x in root.rglob("*") if x.is_file()] if linked else ()):
        path.symlink_to(path.rename(tmp_path / f"blob{number}"))  # as in the hub's cache
    llm = load(folder, **settings)
    assert llm.max_context == 255
    assert_close(llm.logits(IDS), cold(IDS))
    assert llm.chat(user("Hello"), max_tokens=2).token_ids


def test_folders_inside_a_repository_and_names_under_models(card, load, checkpoint):
    older_repository(checkpoint, Path("models/old"))
    python_example(checkpoint, Path("models/example"))
    current_repository(checkpoint, Path("models/new"))
    names = ["old", "old/tiny-AX620E", "example/Tiny", "example/Tiny_axmodel", "new/short-context"]
    assert [load(name).max_context for name in names] == [255, 100, 255, 255, 100]
    with pytest.raises(ModelError, match="No model 'nothing'"):
        load("nothing")


def test_builds_and_tokenizers_are_chosen_by_chip_or_asked_for(chip, load, checkpoint, tmp_path, monkeypatch):
    root, _ = older_repository(checkpoint, tmp_path / "model")
    compile_model(checkpoint, root / "tiny-AX620E", "16:100:0", tokenizer=False, chip="ax630c", cores=2)
    (tmp_path / "chip_type").write_text("AX630C_CHIP\n")
    monkeypatch.setattr(chip_driver, "PROC", tmp_path)
    assert load(root).max_context == 100
    compile_model(checkpoint, root / "tiny-int4-ax630c", "16:50:0", tokenizer=False, chip="ax630c", cores=2)
    with pytest.raises(ModelError, match=r"tiny-AX620E, tiny-int4-ax630c\. .*--build"):
        load(root)
    assert load(root, build="int4").max_context == 50
    tiny.write_tokenizer(root / "other_tokenizer")
    with pytest.raises(ModelError, match=r"other_tokenizer, tiny_tokenizer\. .*--tokenizer"):
        load(root, build="int4")
    load(root, build="int4", tokenizer="other_tokenizer")


@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
def test_the_vendors_settings_are_honoured(card, load, checkpoint, tmp_path, encode):
    root, _ = current_repository(checkpoint, tmp_path / "model")
    switches = ["enable_temperature", "enable_repetition_penalty", "enable_top_p_sampling", "enable_top_k_sampling"]
    config = VENDOR | {"system_prompt": "你好", "enable_thinking": False, "devices": [1]}
    for name, value in (("config.json", config), ("post_config.json", SAMPLER | dict.fromkeys(switches, True))):
        (root / name).write_bytes(encode(json.dumps(value, indent=1, ensure_ascii=False)))
    engine = (llm := load(root)).engine
    sampling = {"temperature": 0.9, "top_p": 0.8, "repetition_penalty": 1.2, "penalty_window": 20}
    assert (engine.defaults, engine.runner.stack.device) == (sampling | {"enable_thinking": False}, "card 1")
    text = tiny.tokenizer().decode(llm.render(user("a")), skip_special_tokens=False)
    assert text.startswith("<|im_start|>system\n你好<|im_end|>")
    assert text.endswith("<think>\n\n</think>\n\n")


def test_a_larger_siblings_tokenizer_folder_will_do(card, load, compiled, tmp_path):
    sibling = tiny.write_checkpoint(tmp_path / "sibling", hidden_size=128, num_hidden_layers=5)
    assert load(compiled, tokenizer=sibling).generate("Hello", max_tokens=1).token_ids


def test_sampling_defaults(card, load, checkpoint, tmp_path):
    assert load(current_repository(checkpoint, tmp_path / "a")[0]).engine.defaults == {"temperature": 0}
    write_json(tmp_path / "a/post_config.json", {"frequency_penalty": 0.5, "presence_penalty": 0})
    assert load(tmp_path / "a").engine.defaults == {"temperature": 0, "frequency_penalty": 0.5}
    folder = tiny.write_checkpoint(tmp_path / "b")
    write_json(folder / "generation_config.json", {"do_sample": True, "temperature": 0.6, "top_k": 20})
    assert load(folder).engine.defaults == {"temperature": 0.6, "top_k": 20}


def other_tokenizer(folder):
    made = tiny.tokenizer()
    made.model = type(made.model)({f"t{number}": number for number in range(5000)}, [])
    tiny.write_tokenizer(folder, made=made)


def cut_onnx(path):
    path.write_bytes(b"\x08\x08\x12\x07Pulsar2\x3a\x80\x80\x04" + bytes(1000))


LAYER = "qwen2_p16_l1_together.axmodel"
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:abc\nsize 1\n"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: (x / LAYER).unlink(), r"layer 1 of 3 is missing.*l1_together.*Download"),
        (lambda x: (x / LAYER.replace("l1_", "l2_")).unlink(), "layer 2 of 3 is missing"),
        (lambda x: (x / LAYER).write_bytes((x / LAYER).read_bytes()[:300]), "l1_together.axmodel is truncated"),
        (lambda x: cut_onnx(x / LAYER), "l1_together.axmodel is truncated"),
        (lambda x: (x / LAYER).write_text(LFS), "Git LFS pointer.*git lfs pull"),
        (lambda x: (x / "tokenizer.json").write_text(LFS), "Git LFS pointer"),
        (lambda x: (x / "qwen2_post.axmodel").unlink(), "post model.*missing"),
        (lambda x: (x / EMBEDDINGS).unlink(), "embedding file.*missing"),
        (lambda x: (x / EMBEDDINGS).write_bytes(bytes(128 * 400)), "embedding file.*448 rows of 64"),
        (lambda x: (x / "tokenizer.json").unlink(), "No tokenizer.*--tokenizer"),
        (other_tokenizer, "another model's.*--tokenizer"),
        (lambda x: (x / "config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda x: (x / "config.json").write_text("[" * 100_000), "nested deeper"),
        (lambda x: [y.rename(y.with_suffix(".tar")) for y in list(x.glob("*.axmodel"))], "tensor-parallel"),
        (
            lambda x: write_json(x / "config.json", {"axmodel_num": 3, "full_attention_interval": 4}),
            "has linear attention",
        ),
        (lambda x: write_json(x / "config.json", {"axmodel_num": 3, "num_kv_shared_layers": 2}), "another layer's K"),
        (lambda x: write_json(x / "config.json", {"model_type": "minicpmv", "version": 2.0}), "MiniCPM-V 2.0"),
        (lambda x: write_json(x / "config.json", {"tokenizer_type": "Gemma3"}), "sliding_window"),
    ],
)
def test_broken_folders_name_the_cause(driver, load, compiled, tmp_path, damage, message):
    damage(shutil.copytree(compiled, tmp_path / "model"))
    with pytest.raises(AxllmError, match=message):
        load(tmp_path / "model")


def test_a_lost_last_layer_is_seen_from_the_run_script(card, load, checkpoint, tmp_path):
    root, _ = older_repository(checkpoint, tmp_path / "model")
    (root / "tiny-ax650/qwen2_p16_l2_together.axmodel").unlink()
    with pytest.raises(ModelError, match="layer 2 of 3 is missing"):
        load(root)
    (root / "run_tiny.sh").write_text("./main --axmodel_num 2")  # a stray script does not outvote the config
    with pytest.raises(ModelError, match="layer 2 of 3 is missing"):
        load(root, tokenizer=checkpoint)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: Tensors([*x.inputs, Tensor("per_layer_input", (1, 1, 8), BF16)], x.outputs), "per_layer_input"),
        (lambda x: Tensors(x.inputs, x.outputs[2:]), "no 'K_cache_out'"),
        (lambda x: Tensors([x.inputs[0]._replace(shape=(1, 4, 9)), *x.inputs[1:]], x.outputs), "two builds are mixed"),
        (lambda x: Tensors(x.inputs, [t._replace(dtype=np.dtype("f2")) for t in x.outputs]), "fp16"),
    ],
)
def test_every_layer_is_checked(driver, load, checkpoint, tmp_path, change, message):
    folder = compile_model(
        checkpoint, tmp_path / "model", edit=lambda n, groups: [*map(change, groups)] if n == 2 else groups
    )
    with pytest.raises(ModelError, match=f"Layer 2.*{message}"):
        load(folder)


def test_mrope_and_numbered_tensor_names(chip, load, checkpoint, cold, tmp_path):
    assert_close(load(compile_model(checkpoint, tmp_path / "model", mrope=True)).logits(IDS), cold(IDS))


def test_a_top_k_build_is_greedy_only(driver, load, checkpoint, compiled, tmp_path, caplog):
    llm = load(compile_model(checkpoint, tmp_path / "model", top_k=20))
    assert "greedy" not in caplog.text
    options = {"max_tokens": 5, "speculate": False, "top_p": 1, "top_k": 1}
    assert llm.generate(IDS[:16], **options).token_ids == load(compiled).generate(IDS[:16], **options).token_ids
    for given in (
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_p": 0.9},
        {"logprobs": True},
        {"json_schema": {}},
        {"n": 2},
    ):
        with pytest.raises(InputError, match="greedy only"):
            llm.generate(IDS, **given)


def test_fuzzed_configs_give_only_clear_errors(card, checkpoint, tmp_path):
    root, choose, refused = current_repository(checkpoint, tmp_path / "model")[0], random.Random(0), 0
    source = tiny.write_checkpoint(tmp_path / "source", "gemma3_text")
    junk = [
        None,
        True,
        -1,
        0,
        1.5,
        10**30,
        float("nan"),
        "",
        "%s%n",
        "../..",
        "\0",
        "x" * 5000,
        [],
        [[]],
        [-1],
        {},
        {"a": 1},
    ]
    extra = [
        "sliding_window",
        "layer_types",
        "lora_mode",
        "text_config",
        "eos_token_id",
        "rope_parameters",
        "do_sample",
    ]
    extra += ["thinking_mode", "enable_temperature", "enable_top_p_sampling", "enable_repetition_penalty", "model_type"]
    for path in [
        root / "config.json",
        root / "post_config.json",
        source / "config.json",
        source / "tokenizer_config.json",
    ]:
        good = json.loads(path.read_text())
        for _ in range(120):
            write_json(path, good | {choose.choice([*good, *extra]): choose.choice(junk) for _ in range(2)})
            try:
                Engine(path.parent, Settings(skip_check=True)).close()
            except AxllmError:
                refused += 1
        write_json(path, good)
    assert refused > 100


@pytest.fixture
def hub(checkpoint, tmp_path, monkeypatch):
    """A hub with a compiled model and its checkpoint. Returns the files fetched; add 'broken' to fail one."""
    remotes, fetched = {"maker/tiny": older_repository(checkpoint, tmp_path / "remote")[0], "lab/tiny": checkpoint}, []

    def download(repo, name, local_dir):
        if "broken" in fetched and "_l2_" in name:
            raise ConnectionError("the line dropped")
        assert huggingface_hub.utils.are_progress_bars_disabled()  # the library prints nothing
        fetched.append(name)
        local_dir = local_dir or tmp_path / "hub cache"
        (local_dir / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copyfile(remotes[repo] / name, local_dir / name)

    def names(repo):
        return [str(path.relative_to(remotes[repo])) for path in remotes[repo].rglob("*") if path.is_file()]

    monkeypatch.setattr(huggingface_hub, "list_repo_files", names)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    Path("models").mkdir()
    return fetched


def test_a_hub_id_fetches_one_build_resumes_and_then_needs_no_network(card, load, hub, monkeypatch):
    hub.append("broken")
    with pytest.raises(ModelError, match="the line dropped"):
        load("maker/tiny")
    hub.remove("broken")
    llm = load("maker/tiny", progress=lambda done, total: None)
    assert llm.engine.layout.layers == 3  # not the two that came first
    assert not [name for name in hub if "AX620E" in name or "onnx" in name or "vision" in name]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", None)
    assert load("maker/tiny").max_context == load("tiny").max_context == 255


@pytest.mark.parametrize("order", [1, -1])
def test_repositories_of_one_name_stay_apart(card, load, hub, order):
    expected = [("maker/tiny", "native"), ("lab/tiny", "sim")][::order]
    assert [(name, load(name).backend) for name, _ in expected * 2] == expected * 2
    assert load("tiny").backend == expected[0][1]


def test_a_download_never_writes_into_another_models_folder(card, load, hub, checkpoint):
    config = current_repository(checkpoint, Path("models/tiny"))[0] / "config.json"
    load("tiny", tokenizer="lab/tiny")
    assert (load("lab/tiny").backend, json.loads(config.read_text())) == ("sim", VENDOR)
