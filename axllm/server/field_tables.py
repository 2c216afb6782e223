"""Every request field that OpenAI, vLLM, llama.cpp and Ollama document, and what this server does with it.

docs/fields.md shows these tables. A null is ignored. So is a field that is in none of them, unless it misspells one.
"""

from dataclasses import dataclass
from enum import Flag, auto
from typing import Any

from axllm.base.options import OPTIONS
from axllm.server import field_conditions as when
from axllm.server import field_values as to


class Api(Flag):
    CHAT = auto()
    COMPLETIONS = auto()
    RESPONSES = auto()
    EMBEDDINGS = auto()
    OLLAMA_CHAT = auto()
    OLLAMA_GENERATE = auto()
    OLLAMA_EMBED = auto()


_CHOICES = Api.CHAT | Api.COMPLETIONS  # their answers have room for several choices
_OLLAMA = Api.OLLAMA_CHAT | Api.OLLAMA_GENERATE
_VECTORS = Api.EMBEDDINGS | Api.OLLAMA_EMBED
TEXT = _CHOICES | Api.RESPONSES | _OLLAMA
EVERY = TEXT | _VECTORS
_TEMPLATED = TEXT & ~Api.COMPLETIONS  # they can use the chat template
EMPTY: tuple[Any, ...] = (False, "", [], {})


@dataclass(frozen=True)
class Row:
    names: str  # with spaces between; `a.b` is a field of the object `a`, and `a[].b` of each object in the list
    note: str
    apis: Api = TEXT
    convert: to.Convert | None = None  # for an honoured field, unless its route reads it
    neutral: tuple[Any, ...] = EMPTY  # for a refused field, the values that ask for nothing
    only_if: when.Condition | None = None  # for a refused field that does not always change the answer


# The library's options that have rows of their own, since clients write them in other ways too.
_TRANSLATED = ("max_tokens", "seed", "stop", "logit_bias", "n", "thinking_budget", "tools", "tool_choice")

# Where two fields set one option, the later one here counts.
HONOURED = [
    Row("model", "The name of a model or an adapter.", EVERY),
    Row("messages", "The chat.", Api.CHAT | Api.OLLAMA_CHAT),
    Row("prompt", "One prompt.", Api.COMPLETIONS | Api.OLLAMA_GENERATE | Api.OLLAMA_EMBED),
    Row("input", "The chat, or the texts to embed.", Api.RESPONSES | _VECTORS),
    Row("instructions", "The system prompt.", Api.RESPONSES),
    Row("system", "A system message in front of the chat.", _TEMPLATED),
    Row("images raw", "Pictures, and no chat template.", Api.OLLAMA_GENERATE),
    Row(
        "keep_alive",
        "0 in a request without a prompt unloads the model. Otherwise it stays until another needs its room.",
        _OLLAMA | Api.OLLAMA_EMBED,
    ),
    Row("stream", "Send the reply as it is written."),
    Row("stream_options.include_usage", "End the stream with the usage.", _CHOICES),
    Row("include_reasoning", "If false, the answer leaves out the reasoning.", _CHOICES),
    Row("options", "Any of the fields below."),
    Row(
        "max_tokens num_predict n_predict max_output_tokens max_completion_tokens",
        "The reply's length. -1 and -2 leave it to the server, and so does 0 as `num_predict`.",
        convert=to.max_tokens,
    ),
    Row("seed", "-1 is no seed.", convert=to.option("seed", unset=(-1,))),
    Row("stop", "Text that ends the reply.", convert=to.stop),
    Row("logit_bias", "An object of token ids.", convert=to.option("logit_bias", unset=([],))),
    Row("n n_cmpl", "The number of choices.", _CHOICES, to.option("n")),
    Row("repeat_penalty", "Sets `repetition_penalty`.", convert=to.option("repetition_penalty")),
    Row(
        "repeat_last_n",
        "Sets `penalty_window`. 0 turns the penalty off, and -1 is the whole context.",
        convert=to.penalty_window,
    ),
    Row(
        "reasoning_effort reasoning.effort think",
        "`none`, `minimal` and false turn thinking off, and `auto` and `default` leave it as it is. "
        "Any other level turns it on: the models have only a switch.",
        convert=to.effort,
    ),
    Row(
        "thinking_token_budget thinking_budget_tokens thinking_budget",
        "The most tokens in a thought. -1 is no budget.",
        convert=to.option("thinking_budget", unset=(-1,)),
    ),
    Row("include", "Can ask for `message.output_text.logprobs`. The rest is harmless.", Api.RESPONSES, to.include),
    Row("truncation", "`auto` trims a chat that does not fit.", Api.RESPONSES, to.truncation),
    Row("truncate", "Trims what does not fit. On /api/chat it is true unless given.", _OLLAMA, to.option("trim")),
    Row(
        " ".join(name for name in OPTIONS if name not in _TRANSLATED),
        "The library's option of that name.",
        convert=to.same_name,
    ),
    Row("n_probs", "Sets `logprobs`, if above 0.", convert=to.option("logprobs", unset=(0,))),
    Row("top_logprobs", "Sets `logprobs`, unless that is false.", convert=to.option("logprobs")),
    Row("task_id", "The vendor's name for `adapter`.", convert=to.option("adapter")),
    Row(
        " ".join(f"chat_template_kwargs.{name}" for name in when.THINKING_SWITCHES),
        "As `reasoning_effort`.",
        convert=to.effort,
    ),
    Row("tools", "Functions. Any other type is refused.", Api.CHAT | Api.OLLAMA_CHAT, to.function_tools),
    Row("tools", "Functions. Hosted and custom tools are refused.", Api.RESPONSES, to.flat_tools),
    Row("tool_choice", "`auto`, `none`, `required` or one function.", convert=to.tool_choice),
    Row("guided_json structured_outputs.json", "Sets `json_schema`.", convert=to.option("json_schema", EMPTY)),
    Row("response_format", "`text`, `json_object` or `json_schema`.", convert=to.response_format),
    Row("text.format", "As `response_format`.", Api.RESPONSES, to.response_format),
    Row("format", "`json` or a schema.", convert=to.ollama_format),
    Row("encoding_format", "`float` or `base64`.", Api.EMBEDDINGS),
    Row("dimensions truncate instruction", "The argument of that name to `Embedder.encode`.", _VECTORS, to.same_name),
]

HARMLESS = [
    Row("user metadata safety_identifier request_id session_id access_programs", "Labels for a request.", EVERY),
    Row("service_tier priority id_slot", "Requests are served in turn.", EVERY),
    Row("store storage_routing background_options", "No reply is stored."),
    Row(
        "prompt_cache_key prompt_cache_retention prompt_cache_options cache_prompt n_cache_reuse",
        "Prefixes are always cached. Only `cache_salt` keeps clients from sharing them.",
    ),
    Row("prediction speculative draft_num_predict backend_sampling", "They only change the speed."),
    Row("kv_transfer_params ec_transfer_params vllm_xargs", "Only vLLM's own plug-ins read them."),
    Row("add_generation_prompt chat_template reasoning_format", "This route has no chat.", Api.COMPLETIONS),
    Row("mm_processor_kwargs media_io_kwargs", "Only text is embedded.", _VECTORS),
    Row(
        "verbosity text.verbosity reasoning.summary reasoning.generate_summary reasoning.context",
        "Hints for OpenAI's own models, which its SDKs send unasked. Reasoning comes whole, without a summary.",
    ),
    Row("max_tool_calls", "It counts calls of hosted tools, and there are none.", Api.RESPONSES),
    Row(
        "stream_options.include_obfuscation stream_options.continuous_usage_stats stream_interval "
        "sse_ping_interval timings_per_token return_progress reasoning_control",
        "They only change how a stream is cut up, and what it reports on the way.",
    ),
    Row(
        "mirostat_tau mirostat_eta dynatemp_exponent xtc_threshold dry_base dry_allowed_length dry_penalty_last_n "
        "dry_sequence_breakers adaptive_decay guided_decoding_backend "
        "truncation_side routed_experts_prompt_start",
        "Settings of something that is refused.",
    ),
    Row(
        "spaces_between_special_tokens return_token_offsets return_mm_kwargs penalize_newline",
        "They have no effect on these routes in vLLM or Ollama either.",
    ),
    Row("num_ctx num_keep n_keep n_discard shift", "The build fixes the context, and a reply ends where it does."),
    Row(
        "runner num_batch num_gpu main_gpu num_thread numa low_vram f16_kv logits_all vocab_only "
        "use_mmap use_mlock embedding_only",
        "How Ollama loads a model.",
        _OLLAMA | Api.OLLAMA_EMBED,
    ),
    Row("options", "None of them changes a vector.", Api.OLLAMA_EMBED),
]

_NO_SAMPLER = "This sampler is not built in."
_SEND_IDS = "Send token ids to leave them out."
_OWN_FIELD = "Reasoning comes in a field of its own."

REFUSED = [
    Row(
        "previous_response_id previous_response previous_input_messages conversation prompt background "
        "context_management",
        "This server keeps no state: send the whole conversation in `input`.",
        Api.RESPONSES,
    ),
    Row("context messages", "Send the conversation to /api/chat.", Api.OLLAMA_GENERATE),
    Row("prompt", "Send the chat in `messages`, or the prompt to /api/generate.", Api.OLLAMA_CHAT),
    Row("messages", "Send the chat in `input`.", Api.RESPONSES),
    Row("prompt input", "Send the chat in `messages`.", Api.CHAT),
    Row("messages input", "Send the text in `prompt`.", Api.COMPLETIONS),
    Row("system", "This route has no chat. Put the text in the prompt.", Api.COMPLETIONS),
    Row("instructions", "Send them as the system prompt.", TEXT & ~Api.RESPONSES),
    Row("raw", "Send the prompt to /v1/completions.", _TEMPLATED & ~Api.OLLAMA_GENERATE),
    Row("n n_cmpl", "This route's answer holds one choice.", Api.RESPONSES | _OLLAMA, neutral=(1,)),
    Row("tools", "This route cannot return tool calls. Use a chat route.", Api.COMPLETIONS | Api.OLLAMA_GENERATE),
    Row("functions", "Use `tools` and `tool_calls`."),
    Row("function_call", "Use `tool_choice`.", neutral=(*EMPTY, "none", "auto")),
    Row("tools[].defer_loading", "Every tool is in the prompt from the start."),
    Row("web_search_options moderation", "This server has no hosted tools.", neutral=()),
    Row("audio", "The models write only text."),
    Row("width height steps", "The models write only text.", Api.OLLAMA_GENERATE),
    Row("modalities", "The models write only text.", neutral=(*EMPTY, ["text"])),
    Row("reasoning.mode", "The models have one way to think.", neutral=("standard",)),
    Row("reasoning.experimental", "The models have one way to think."),
    Row("image image_data multi_modal_data", "Pictures belong in a message."),
    Row("images", "Pictures belong in a message.", TEXT & ~Api.OLLAMA_GENERATE),
    Row("mm_processor_kwargs media_io_kwargs", "The build fixes how they are read.", only_if=when.PICTURES),
    Row(
        "template documents suffix n_indent prompt_embeds",
        "The prompt is the model's own template, or the text as it is given.",
    ),
    Row("chat_template", "The model's own is always used.", _TEMPLATED),
    Row("chat_template_kwargs", "Leave the others out.", _TEMPLATED, only_if=when.OTHER_VARIABLES),
    Row("add_generation_prompt", "Use `continue_final_message`.", _TEMPLATED, neutral=(True,), only_if=when.NEW_TURN),
    Row("add_special_tokens", "The template adds them.", Api.CHAT | Api.RESPONSES, only_if=when.ADDS_TOKENS),
    Row("add_special_tokens", _SEND_IDS, Api.COMPLETIONS, neutral=(True,), only_if=when.ADDS_TOKENS),
    Row("add_special_tokens", _SEND_IDS, Api.EMBEDDINGS, neutral=(True,)),
    Row("truncate_prompt_tokens", "Use `trim`.", only_if=when.BELOW_PROMPT),
    Row("truncate_prompt_tokens", "Use `truncate`.", _VECTORS),
    Row(
        "grammar guided_regex guided_choice guided_grammar structural_tag structured_outputs.regex "
        "structured_outputs.choice structured_outputs.grammar structured_outputs.json_object "
        "structured_outputs.structural_tag",
        "Use a JSON schema in `response_format`.",
    ),
    Row(
        "guided_whitespace_pattern structured_outputs.whitespace_pattern "
        "structured_outputs.disable_additional_properties grammar_lazy grammar_triggers",
        "The schema alone shapes the answer.",
    ),
    Row("stop_token_ids include_stop_str_in_output", "Use `stop`, whose text is left out of the reply."),
    Row("bad_words allowed_token_ids", "Use `logit_bias`."),
    Row("use_beam_search", "Use `beam_width`."),
    Row("repetition_detection", "Use `runaway_guard`."),
    Row("t_max_predict_ms", "Use `max_tokens`.", only_if=when.POSITIVE),
    Row("lora", "Name one adapter in `model` or `adapter`."),
    Row("mirostat dynatemp_range xtc_probability dry_multiplier logits_processors watermarking", _NO_SAMPLER),
    Row("typical_p typ_p tfs_z", _NO_SAMPLER, neutral=(1,)),
    Row("top_n_sigma adaptive_target", _NO_SAMPLER, only_if=when.POSITIVE),
    Row("min_keep", "At least one token is always kept.", neutral=(0, 1)),
    Row("samplers", "Their order is fixed.", only_if=when.OTHER_ORDER),
    Row("skip_special_tokens", "Special tokens are never in the text.", neutral=(True,)),
    Row("preserved_tokens", "Special tokens are never in the text."),
    Row("parse_tool_calls", "Calls come in a field of their own.", neutral=(True,), only_if=when.TOOLS),
    Row("include_reasoning", _OWN_FIELD, Api.RESPONSES | _OLLAMA, neutral=(True,), only_if=when.THINKS),
    Row("reasoning_format", _OWN_FIELD, _TEMPLATED, neutral=("auto", "deepseek"), only_if=when.THINKS),
    Row("prompt_logprobs", "Only the reply's tokens are scored.", neutral=()),
    Row(
        "echo logprob_token_ids post_sampling_probs return_tokens return_token_ids return_tokens_as_token_ids "
        "return_prompt_text response_fields enable_response_messages _debug_render_only",
        "The answer has no such part.",
    ),
    Row("messages", "Send the texts in `input`.", _VECTORS),
    Row("image images", "Only text is embedded.", _VECTORS),
    Row("adapter task_id lora", "Adapters do not apply to vectors.", _VECTORS),
    Row("normalize use_activation", "Vectors always have length 1.", Api.EMBEDDINGS, neutral=(True,)),
    Row("embd_normalize", "Vectors always have length 1.", Api.EMBEDDINGS, neutral=(2,)),
    Row("embed_dtype", "Vectors are little-endian float32.", Api.EMBEDDINGS, neutral=("float32",)),
    Row("endianness", "Vectors are little-endian float32.", Api.EMBEDDINGS, neutral=("native", "little")),
]
