"""Every repository in the vendor's catalogue is either pulled and then found whole, or refused before any download.

Only the files' names are real. The configs are empty, unless the catalogue's entry gives a value.
"""

import json
import re
from collections import Counter
from pathlib import Path

import huggingface_hub
import pytest

from axllm.base.errors import ModelError
from axllm.model import downloads
from axllm.model.folder import describe_any
from tests.support.catalogue import read_catalogue

CATALOGUE = read_catalogue()
RUNNING = [repository for repository in CATALOGUE if not repository.refusal]
REFUSED = [repository for repository in CATALOGUE if repository.refusal]
# In the order of the manual's table.
KINDS = ["text", "pictures", "embeddings", "speech"]
KINDS += ["synthesis", "encoder", "recognition", "family", "layout", "application"]
CONFIG_KEYS = {"template": "template_filename_axmodel", "lora_mode": "lora_mode"}


def each(repositories):
    return pytest.mark.parametrize("repository", repositories, ids=lambda repository: repository.name)


class Hub:
    """Serves one repository, and notes what is fetched."""

    def __init__(self, repository, root):
        self.repository, self.folder, self.fetched = repository, root / repository.name, set()

    def download(self, repo, name, local_dir):
        self.fetched.add(name)
        options = self.repository.options
        config = {key: options[option] for option, key in CONFIG_KEYS.items() if option in options}
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        # No two tokenizers are alike.
        path.write_text(json.dumps(config if name == "config.json" else {"name": name}))
        return str(path)

    def pull(self, chip, build=None):
        return downloads.pull(f"AXERA-TECH/{self.repository.name}", build, lambda: chip, final_norm=False)


@pytest.fixture
def hub(repository, tmp_path, monkeypatch):
    hub = Hub(repository, tmp_path)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo: repository.files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.download)
    return hub


@each(RUNNING)
def test_one_build_is_fetched_and_then_found_whole(repository, hub, tmp_path):
    chip, build = repository.options.get("chip", "ax650"), repository.options.get("build")
    if chip != "ax650":
        with pytest.raises(ModelError, match="another chip"):
            hub.pull("ax650")
    if build:
        with pytest.raises(ModelError, match="several builds"):
            hub.pull(chip)
    assert hub.fetched <= {"config.json"}

    folder = hub.pull(chip, build)
    assert hub.fetched - repository.encoders == repository.fetched
    assert len(hub.fetched & repository.encoders) == bool(repository.encoders)
    if repository.name == "Whisper":  # describing it takes a real config and tokens
        return

    def describe(tokenizer):
        return describe_any(folder, repository.name, tokenizer, build, lambda: chip)

    tokenizer = repository.options.get("tokenizer")
    if tokenizer:
        with pytest.raises(ModelError, match="No tokenizer" if tokenizer == "none" else "several tokenizers"):
            describe(None)
    model = describe(tokenizer and (tmp_path if tokenizer == "none" else folder / tokenizer))
    encoders = [model.vision.encoder] if model.vision and model.vision.encoder else []
    used = [*model.layers, model.post, model.embeddings, *encoders, *(model.audio.encoders if model.audio else [])]
    weights = {name for name in hub.fetched if name.endswith(".axmodel") or "embed_tokens.weight" in name}
    assert {str(path.relative_to(folder)) for path in used} == weights
    assert (model.embeds, model.hears) == (repository.kind == "embeddings", repository.kind == "speech")
    if repository.kind == "pictures":
        assert encoders
        assert not model.vision.problem


@each(REFUSED)
def test_the_rest_is_refused_before_any_download(repository, hub):
    with pytest.raises(ModelError) as refusal:
        hub.pull("ax650")
    assert repository.refusal in str(refusal.value).removeprefix(f"AXERA-TECH/{repository.name}")
    assert not hub.fetched


@each([repository for repository in REFUSED if repository.kind in ("family", "recognition", "synthesis")])
def test_a_copy_under_another_name_is_refused_too(repository, hub):
    for name in repository.files:
        hub.download(repository.name, name, None)
    with pytest.raises(ModelError, match=repository.refusal):
        describe_any(hub.folder.rename(hub.folder.with_name("copy")), "copy", None, None, lambda: "ax650")


def test_the_manual_gives_the_counts():
    manual = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    section = manual.partition("## The vendor's catalogue")[2].partition("\n## ")[0]
    counts = Counter(repository.kind for repository in CATALOGUE)
    assert len({repository.name for repository in CATALOGUE}) == len(CATALOGUE)
    assert dict(zip(KINDS, map(int, re.findall(r"(?m)^\| (\d+) \|", section)), strict=True)) == counts
    assert f"Of {len(CATALOGUE)} " in section
    assert f" {len(RUNNING)} " in section
