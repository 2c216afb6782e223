"""The table of request fields: against the clients' own lists, and against the page that shows it."""

import json
import re

import ollama
import pytest
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from axllm.base.messages import parse_messages
from axllm.base.options import OPTION_NAMES, check_options
from axllm.server.field_conditions import Situation
from axllm.server.field_tables import EMPTY, EVERY, HARMLESS, HONOURED, REFUSED, TEXT, Api
from axllm.server.fields import read_options, refuse_what_matters
from axllm.server.protocol import ApiError
from axllm.tokenizer.conversion import start_texts_with
from tests.support import ROOT, tiny, user
from tests.support.scenes import scene

SCHEMA = {"enum": ["on", "off"]}
ROUTES = {
    Api.CHAT: "/v1/chat/completions",
    Api.COMPLETIONS: "/v1/completions",
    Api.RESPONSES: "/v1/responses",
    Api.EMBEDDINGS: "/v1/embeddings",
    Api.OLLAMA_CHAT: "/api/chat",
    Api.OLLAMA_GENERATE: "/api/generate",
    Api.OLLAMA_EMBED: "/api/embed",
}


def names(api, rows=HONOURED + HARMLESS + REFUSED):
    return [name for row in rows if api in row.apis for name in row.names.split()]


@pytest.mark.parametrize(
    ("api", "documented"),
    [
        (Api.CHAT, chat_create_params.CompletionCreateParamsStreaming.__annotations__),
        (Api.COMPLETIONS, completion_create_params.CompletionCreateParamsStreaming.__annotations__),
        (Api.RESPONSES, response_create_params.ResponseCreateParamsStreaming.__annotations__),
        (Api.EMBEDDINGS, embedding_create_params.EmbeddingCreateParams.__annotations__),
        (Api.OLLAMA_CHAT, ollama._types.ChatRequest.model_fields | ollama.Options.model_fields),
        (Api.OLLAMA_GENERATE, ollama._types.GenerateRequest.model_fields | ollama.Options.model_fields),
        (Api.OLLAMA_EMBED, ollama._types.EmbedRequest.model_fields),
    ],
    ids=ROUTES.values(),
)
def test_every_field_of_the_real_clients_is_in_the_table_once(api, documented):
    assert len(documented) > 4
    assert not documented.keys() - {name.partition(".")[0] for name in names(api)}
    assert len(names(api)) == len(set(names(api)))


def test_every_option_of_the_library_can_be_given():
    assert not OPTION_NAMES - set(names(Api.CHAT, HONOURED))


def markdown(rows, with_neutral=False):
    def where(apis):
        special = {TEXT: "", EVERY: "all"}
        return special.get(apis, ", ".join(route for api, route in ROUTES.items() if api in apis))

    def passes(row):
        takes_empty = row.neutral[:4] == EMPTY
        shown = [f"`{json.dumps(value)}`" for value in row.neutral if not takes_empty or value not in EMPTY]
        others = [f"or anything unless {row.only_if.words}"] if row.only_if else []
        return ", ".join(["empty"] * takes_empty + shown + others)

    lines = []
    for row in rows:
        cells = [", ".join(f"`{name}`" for name in row.names.split()), where(row.apis), row.note]
        lines.append(f"| {' | '.join(cells + [passes(row)] * with_neutral)} |\n")
    return "".join(lines)


def test_the_docs_show_the_table():
    shown = re.findall(r"^\| Fields .*\n.*\n((?:\|.*\n)+)", (ROOT / "docs/fields.md").read_text("utf-8"), re.M)
    assert shown == [markdown(HONOURED), markdown(HARMLESS), markdown(REFUSED, with_neutral=True)]


@pytest.mark.parametrize(
    ("api", "body", "options"),
    [
        (Api.CHAT, {"max_tokens": 9, "max_completion_tokens": 3, "stop": "", "unheard_of": 1}, {"max_tokens": 3}),
        (Api.CHAT, {"n_predict": -1, "seed": -1, "logit_bias": [], "n_probs": 0, "temperature": None}, {}),
        (Api.CHAT, {"reasoning_effort": "none"}, {"enable_thinking": False}),
        (Api.CHAT, {"reasoning_effort": "high", "enable_thinking": False}, {"enable_thinking": False}),
        (Api.CHAT, {"chat_template_kwargs": {"thinking": True}}, {"enable_thinking": True}),
        (Api.CHAT, {"reasoning_effort": "default", "think": "", "thinking_budget": -1, "reasoning": False}, {}),
        (Api.CHAT, {"options": {"num_predict": 7, "seed": 1}, "seed": 2}, {"max_tokens": 7, "seed": 2}),
        (Api.CHAT, {"format": SCHEMA, "structured_outputs": False, "cache_prompt": True}, {"json_schema": SCHEMA}),
        (Api.CHAT, {"thinking_token_budget": 0, "seed": 0}, {"thinking_budget": 0, "seed": 0}),
        (Api.CHAT, {"logprobs": True, "top_logprobs": 3}, {"logprobs": 3}),
        (Api.CHAT, {"logprobs": False, "top_logprobs": 3}, {"logprobs": False}),
        (Api.CHAT, {"structured_outputs": {"json": SCHEMA, "regex": None}}, {"json_schema": SCHEMA}),
        (Api.COMPLETIONS, {"repeat_penalty": 2, "repeat_last_n": 8}, {"repetition_penalty": 2, "penalty_window": 8}),
        (Api.RESPONSES, {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}}, {"json_schema": SCHEMA}),
        (Api.RESPONSES, {"truncation": "auto", "max_output_tokens": 5}, {"trim": True, "max_tokens": 5}),
        (Api.OLLAMA_CHAT, {"options": {"repeat_penalty": 2, "repeat_last_n": 0}}, {"repetition_penalty": 1}),
        (Api.OLLAMA_CHAT, {"options": {"num_predict": 7, "num_ctx": 8192}, "format": ""}, {"max_tokens": 7}),
        (Api.OLLAMA_GENERATE, {"think": "low", "format": SCHEMA}, {"enable_thinking": True, "json_schema": SCHEMA}),
    ],
)
def test_honoured_fields_become_options(api, body, options):
    assert read_options(body, api) == options
    check_options(options, {})


def situation(llm, messages=(), **options):
    return Situation(llm.engine, check_options(options, {}), list(messages), None if messages else "the old ferry")


def test_the_defaults_of_vllm_llama_cpp_and_sillytavern_ask_for_nothing(sim):
    vllm = json.loads(
        '{"use_beam_search": false, "stop_token_ids": [], "include_stop_str_in_output": false, "bad_words": [],'
        '"skip_special_tokens": true, "spaces_between_special_tokens": true, "echo": false, "priority": 0,'
        '"add_generation_prompt": true, "add_special_tokens": false, "include_reasoning": true, "documents": null}'
    )
    llama_cpp = json.loads(
        '{"dynatemp_range": 0.0, "dynatemp_exponent": 1.0, "top_n_sigma": -1.0, "xtc_probability": 0.0,'
        '"xtc_threshold": 0.1, "typical_p": 1.0, "dry_multiplier": 0.0, "dry_base": 1.75, "mirostat": 0, "lora": [],'
        '"mirostat_tau": 5.0, "min_keep": 0, "grammar": "", "cache_prompt": true, "reasoning_format": "auto",'
        '"samplers": ["dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"], "t_max_predict_ms": 0}'
    )
    silly_tavern = json.loads(
        '{"include_reasoning": false, "adaptive_target": -0.01, "adaptive_decay": 0.9, "top_n_sigma": 0,'
        '"samplers": ["top_k", "tfs_z", "typical_p", "top_p", "min_p", "temperature"]}'
    )
    for body in (vllm, llama_cpp, silly_tavern, {"modalities": ["text"], "store": True, "samplers": "edskypmxt"}):
        for api in (Api.CHAT, Api.COMPLETIONS):
            assert read_options(body, api) == {}
            refuse_what_matters(body, api, situation(sim))


def test_some_fields_are_refused_only_where_they_would_change_the_answer(sim, load, tmp_path):
    template = tiny.TEMPLATE + "{{ persona }}{{ '<think>' if enable_thinking }}"
    folder = tiny.write_tokenizer(tiny.write_checkpoint(tmp_path / "thinker"), template)
    tokenizer = tiny.tokenizer()
    start_texts_with(tokenizer, ["<|im_start|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    with_picture = parse_messages([{"role": "user", "content": "Who?", "images": [scene()]}])
    plain, rich = situation(sim), situation(load(folder), with_picture, tools=[{"name": "f"}])
    fields = {
        "chat_template_kwargs": {"enable_thinking": True, "persona": "pirate"},
        "reasoning_format": "none",
        "add_special_tokens": True,
        "parse_tool_calls": False,
        "mm_processor_kwargs": {"max_pixels": 9},
    }
    for length in (-1, 13):
        refuse_what_matters(fields | {"truncate_prompt_tokens": length}, Api.CHAT, plain)
    with pytest.raises(ApiError, match="the prompt is longer"):
        refuse_what_matters({"truncate_prompt_tokens": 2}, Api.COMPLETIONS, plain)
    fields |= {
        "add_generation_prompt": False,
        "top_n_sigma": 0.5,
        "samplers": ["temperature", "top_k", "top_p", "min_p"],
    }
    for name, value in fields.items():
        for body in ({name: value}, {"options": {name: value}}):
            with pytest.raises(ApiError, match=f"'{name}' is not supported if"):
                refuse_what_matters(body, Api.CHAT, rich)


@pytest.mark.parametrize(
    ("api", "body", "param"),
    [
        (Api.CHAT, {"web_search_options": {}}, "web_search_options"),
        (Api.CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (Api.CHAT, {"structured_outputs": {"regex": "a+"}}, "structured_outputs.regex"),
        (Api.CHAT, {"instructions": "Be brief."}, "instructions"),
        (Api.OLLAMA_CHAT, {"prompt": "Hello"}, "prompt"),
        (Api.OLLAMA_GENERATE, {"messages": user("Hello")}, "messages"),
        (Api.RESPONSES, {"instructions": "Be brief.", "messages": user("Hello")}, "messages"),
        (Api.CHAT, {"tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
        (Api.COMPLETIONS, {"prompt_logprobs": 0}, "prompt_logprobs"),
        (Api.EMBEDDINGS, {"add_special_tokens": False}, "add_special_tokens"),
        (Api.RESPONSES, {"tools": [{"type": "custom", "name": "f"}]}, "tools"),
        (Api.EMBEDDINGS, {"normalize": False}, "normalize"),
        (Api.OLLAMA_CHAT, {"options": {"mirostat": 2}}, "mirostat"),
        (Api.OLLAMA_CHAT, {"options": {"n": 2}}, "n"),
        (Api.OLLAMA_GENERATE, {"tools": [{"name": "f"}]}, "tools"),
        (Api.OLLAMA_GENERATE, {"suffix": "}"}, "suffix"),
    ],
)
def test_refused_fields_are_named(api, body, param):
    with pytest.raises(ApiError, match=re.escape(param)) as caught:
        read_options(body, api)
    error = caught.value.body["error"]
    assert (caught.value.status, error["code"], error["param"]) == (400, "unsupported_parameter", param)


@pytest.mark.parametrize("api", ROUTES, ids=ROUTES.values())
def test_a_value_of_any_type_gives_options_or_a_400(api, sim):
    values = [True, -1, 1.5, "x", [], [1], [[]], [{"type": []}], {}, {"type": {}}, {"type": "json_schema"}]
    for name in names(api):
        outer, _, inner = name.replace("[]", "").partition(".")
        for value in values + [{inner: value} for value in values]:
            try:
                options = read_options({outer: value}, api)
                refuse_what_matters({outer: value}, api, situation(sim))
            except ApiError as error:
                assert error.status == 400
            else:
                assert options.keys() <= OPTION_NAMES | {"dimensions", "truncate", "instruction"}
