"""Paths in the user's home."""

import os
from pathlib import Path


def user_path(name: str | os.PathLike[str]) -> Path:
    """An absolute path. A `~` that is nobody's home stays as it is, where pathlib would raise."""
    return Path(os.path.expanduser(name)).absolute()


def user_cache_dir() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("axllm")
