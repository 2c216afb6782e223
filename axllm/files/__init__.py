"""Reading, writing and recognising files."""

from axllm.files.digests import Stamp, file_digest, file_stamp, sample_digest
from axllm.files.json_text import encode_json, json_line, parse_json, read_json
from axllm.files.paths import user_cache_dir, user_path
from axllm.files.text import MAX_TEXT_BYTES, check_encoding, open_text, read_prompt, read_stdin, read_text, stdin_lines
from axllm.files.writing import atomic_write, naming_full_disk

__all__ = [
    "MAX_TEXT_BYTES",
    "Stamp",
    "atomic_write",
    "check_encoding",
    "encode_json",
    "file_digest",
    "file_stamp",
    "json_line",
    "naming_full_disk",
    "open_text",
    "parse_json",
    "read_json",
    "read_prompt",
    "read_stdin",
    "read_text",
    "sample_digest",
    "stdin_lines",
    "user_cache_dir",
    "user_path",
]
