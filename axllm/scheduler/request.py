"""Everything that one generation needs, already checked."""

from dataclasses import dataclass

from axllm.base.options import Options
from axllm.chat.constraint import Constraint
from axllm.chat.reply_formats import QWEN_JSON, ReplyFormat
from axllm.model.adapters import Adapter
from axllm.runtime.slot import Prompt
from axllm.tokenizer.tokenizer import Tokenizer


@dataclass
class Request:
    prompt: Prompt
    options: Options
    max_tokens: int  # as far as the context allows
    tokenizer: Tokenizer
    stop_ids: list[int]
    adapter: Adapter | None
    chat: bool = False
    in_thought: bool = False  # the template has opened a think block
    constraint: Constraint | None = None
    dropped_messages: int = 0
    setup_time: float = 0.0
    reply_format: ReplyFormat = QWEN_JSON
