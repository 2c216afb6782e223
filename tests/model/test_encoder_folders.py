"""Finding the image encoder and its settings in the published layouts, on disk and on the hub."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest

from axllm import ModelError
from axllm.api.settings import Settings
from axllm.model import downloads as hub
from tests.support import assert_close, tiny
from tests.support.emulator.models import EMBEDDINGS

IDS = tiny.prompt(20)


@pytest.fixture
def publish(compiled, tmp_path):
    """A repository with the tiny build in `build`, and empty files for the encoders."""

    def write(name, prefix, encoders, config=None, build=""):
        root = tmp_path / "remote" / name
        (root / build).mkdir(parents=True, exist_ok=True)
        for path in (*compiled.glob("*.axmodel"), compiled / EMBEDDINGS):
            shutil.copy(path, root / build / path.name.replace("qwen2", prefix))
        tiny.write_tokenizer(root)
        for encoder in encoders:
            (root / encoder).parent.mkdir(parents=True, exist_ok=True)
            (root / encoder).touch()
        text = config and json.dumps({"template_filename_axmodel": f"{prefix}_p16_l%d_together.axmodel"} | config)
        (root / "config.json").write_text(text or "")
        return root

    return write


@pytest.fixture
def pull(tmp_path, monkeypatch):
    def files(repo):
        root = tmp_path / "remote" / repo.split("/")[1]
        return [str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()]

    def download(repo, name, local_dir):
        (local_dir / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copyfile(tmp_path / "remote" / repo.split("/")[1] / name, local_dir / name)

    monkeypatch.setattr(huggingface_hub, "list_repo_files", files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    Path("models").mkdir()
    return lambda root: hub.pull(f"maker/{root.name}", None, lambda: "ax650")


def vision_of(folder, **settings):
    return Settings(**settings).locate(folder).vision


@pytest.mark.parametrize(
    ("family", "vlm_types"),
    [
        ("Qwen2.5-VL", [1, "Qwen2_5VL", "qwen2.5-vl"]),
        ("Qwen3-VL", [2, "2", "Qwen3VL"]),
        ("Qwen3.5", [11, "Qwen3_5VL"]),
        ("InternVL3", [3, "INTERNVL3"]),
        ("SmolVLM2", [5, "SmolVLM2"]),
        ("SmolVLM", ["SmolVLM"]),
        ("FastVLM", [4]),
        ("PaddleOCR-VL", [6]),
        ("Gemma 4", [7, "Gemma4VL"]),
        ("MiniCPM-V 4.6", [8, "MiniCPMV46VL"]),
        ("vlm_type '12'", [12]),
    ],
)
def test_vlm_type_by_number_or_name(publish, family, vlm_types):
    for vlm_type in vlm_types:
        config = {"vlm_type": vlm_type, "filename_image_encoder_axmodel": "eyes.axmodel"}
        vision = vision_of(publish("m", "llama", ["eyes.axmodel", "a_vision.axmodel"], config))
        assert (vision.family, vision.encoder.name, vision.problem) == (family, "eyes.axmodel", None)


# Repository, layer prefix, the layers' folder, family, and the encoders with the expected one first.
OLDER = [
    ("Qwen2.5-VL-3B", "qwen2_5_vl", "b", "Qwen2.5-VL", ["b/3B_vision_nchw448", "b/3B_vision_nhwc"]),
    ("Qwen3-VL-2B", "qwen3_vl_text", "b", "Qwen3-VL", ["b/2B_vision", "b/2B_vision_640x640", "b/2B_vision_u8"]),
    ("InternVL3-2B", "qwen2", "b", "InternVL3", ["b/internvl3_2b_vit_slim", "c-AX630C/internvl3_vit"]),
    ("InternVL3_5-1B", "qwen3", "b", "InternVL3", ["vit-models/internvl_vit_model_1x448x448x3"]),
    ("renamed", "qwen3", "b", "InternVL3", ["vit-models/internvl_vit_model_1x448x448x3"]),
    ("SmolVLM2-500M", "llama", "b", "SmolVLM2", ["vit/vision_model_1x3x512x512_NHwC_U8", "vit/vision_model"]),
    ("SmolVLM-256M", "llama", "", "SmolVLM", ["vision_nhwc"]),
]


@pytest.mark.parametrize(("name", "prefix", "build", "family", "encoders"), OLDER, ids=range(len(OLDER)))
def test_older_repositories_without_a_config(card, publish, pull, name, prefix, build, family, encoders):
    files = [f"{encoder}.axmodel" for encoder in encoders]
    root = publish(name, prefix, files, build=build)
    downloaded = pull(root)
    assert [file for file in files if (downloaded / file).exists()] == files[:1]
    for folder in (root, downloaded):
        vision = vision_of(folder)
        assert (vision.family, vision.encoder) == (family, folder / files[0])


def test_choosing_among_encoders(card, publish, pull):
    config = {"vlm_type": 2, "filename_image_encoder_axmodedl": "q_vision_u8.axmodel"}
    files = ["q_vision.axmodel", "q_vision_u8.axmodel", "q_vision_640x640.axmodel"]
    root = publish("q", "qwen3_vl_text", files, config | {"vision_width": 384, "vision_height": 384})
    assert (vision_of(root).encoder.name, vision_of(root).size) == (files[1], (384, 384))
    assert vision_of(root, encoder="q_vision").encoder.name == files[0]
    with pytest.raises(ModelError, match="Several image encoders match"):
        vision_of(root, encoder="vision")
    with pytest.raises(ModelError, match=r"No image encoder matches.*q_vision_640x640"):
        vision_of(root, encoder="1024")

    folder = pull(root)
    assert [path.name for path in folder.glob("*vision*")] == [files[1]]
    chosen = vision_of("maker/q", encoder="640")  # fetches what is missing
    assert (chosen.encoder.resolve(), chosen.size) == ((folder / files[2]).resolve(), None)


def test_an_encoder_for_this_chip_is_preferred(card, publish):
    root = publish("m", "qwen3_vl_text", ["vision_ax630c.axmodel", "vision_ax650_slim.axmodel"])
    assert vision_of(root).encoder.name == "vision_ax650_slim.axmodel"


def test_qwen3_5_may_be_declared_as_qwen3_vl(publish):
    config = {"vlm_type": "Qwen3VL", "tokenizer_type": "Qwen3_5VL", "layer_types": ["full_attention"] * 3}
    assert vision_of(publish("m", "qwen3_5_text", ["qwen3_5_vision.axmodel"], config)).family == "Qwen3.5"


def test_the_vendors_settings(publish):
    config = {"vlm_type": 1, "vision_width": 448, "vision_height": 308, "vision_patch_size": 14}
    config |= {"vision_fps": 3, "vision_tokens_per_second": 2}
    vision = vision_of(publish("m", "qwen2_5_vl", ["x_vision.axmodel"], config))
    assert vision.size == (448, 308)
    assert vision.tokens_per_second == 2


@pytest.mark.parametrize(
    ("name", "family", "settings", "size"),
    [
        ("qwen3-vl-2B-Int4-ax650", "Qwen3-VL", {"vision_config.width": 384, "vision_config.height": 320}, (384, 320)),
        ("qwen3-vl-2B-Int4-axcl", "Qwen3-VL", {"vision_config": {"width": 384, "height": 320}}, (384, 320)),
        ("smolvlm-256M-ax650", "SmolVLM", {"img_token_id": 49190}, None),
        ("internvl2.5-1B-364-ax650", "InternVL2.5", {"img_token_id": 151667}, None),
    ],
)
def test_m5stack_packages(publish, name, family, settings, size):
    root = publish(name, "llama", ["eyes.axmodel"])
    key = "filename_image_encoder_axmodel" if family == "Qwen3-VL" else "filename_vpm_resampler_axmodedl"
    (root.parent / "models").mkdir()
    (root.parent / f"models/mode_{name}.json").write_text(json.dumps({"mode_param": settings | {key: "eyes.axmodel"}}))
    vision = vision_of(root)
    assert (vision.family, vision.encoder.name, vision.size) == (family, "eyes.axmodel", size)


@pytest.mark.parametrize(
    ("model_type", "family"),
    [("idefics3", "SmolVLM"), ("smolvlm", "SmolVLM2"), ("qwen3_vl", "Qwen3-VL"), ("llava", "model_type 'llava'")],
)
def test_checkpoints(checkpoint, tmp_path, model_type, family):
    folder = shutil.copytree(checkpoint, tmp_path / "m")
    text = json.loads((folder / "config.json").read_text())
    config = {"model_type": model_type, "text_config": text, "vision_config": {"patch_size": 16}}
    (folder / "config.json").write_text(json.dumps(config))
    vision = vision_of(folder)
    assert (vision.family, vision.size, vision.config.values) == (family, None, config)


def test_a_text_model_has_none(checkpoint, compiled, publish):
    assert vision_of(checkpoint) is vision_of(compiled) is None
    assert vision_of(publish("m", "qwen3", [], {"vlm_type": "None"})) is None


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ({"vlm_type": 2, "filename_image_encoder_axmodel": "gone.axmodel"}, "gone.axmodel is missing"),
        ({"vlm_type": 2, "filename_image_encoder_axmodel": 7}, "holds no image encoder"),
        ({"vlm_type": 2, "vision_width": "wide"}, "must be of type int"),
        ({"vlm_type": 2, "vision_width": 0}, "cannot be 0"),
        ({"vlm_type": [], "filename_image_encoder_axmodel": "gone.axmodel"}, "is missing"),
    ],
)
def test_text_works_whatever_is_wrong_with_vision(card, load, publish, cold, config, problem):
    root = publish("m", "qwen3", [], config)
    assert problem in vision_of(root).problem
    assert_close(load(root, skip_check=True).logits(IDS), cold(IDS))


def test_an_encoder_that_we_cannot_use_is_not_downloaded(card, publish, pull):
    config = {"vlm_type": "LocateAnythingVL", "filename_image_encoder_axmodel": "image_encoder_512x512.axmodel"}
    folder = pull(publish("m", "qwen2", ["image_encoder_512x512.axmodel"], config))
    assert not list(folder.glob("image_encoder*"))
    assert vision_of(folder).family == "LocateAnything"
