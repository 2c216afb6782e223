"""Request fields: against the clients' own lists, and against the page that describes them."""

import json
import re

import ollama
import pytest
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from axllm.base.messages import parse_messages
from axllm.base.options import OPTION_NAMES
from axllm.server.answers import ApiError
from axllm.server.fields import ReplyBody
from axllm.server.ollama import ChatBody as OllamaChat
from axllm.server.ollama import EmbedBody, GenerateBody
from axllm.server.openai import ChatBody, CompletionBody, EmbeddingsBody, error_body
from axllm.server.responses import ResponsesBody
from axllm.tokenizer.conversion import start_texts_with
from tests.support import ROOT, tiny, user
from tests.support.scenes import scene

SCHEMA = {"enum": ["on", "off"]}
BODIES = [ChatBody, CompletionBody, ResponsesBody, EmbeddingsBody, OllamaChat, GenerateBody, EmbedBody]
# What the clients document, and cannot change an answer here.
HARMLESS = """
    user metadata safety_identifier access_programs service_tier store storage_routing background_options prediction
    prompt_cache_key prompt_cache_retention prompt_cache_options verbosity max_tool_calls options
    mirostat_tau mirostat_eta penalize_newline num_ctx num_keep num_batch num_gpu main_gpu num_thread numa low_vram
    f16_kv logits_all vocab_only use_mmap use_mlock embedding_only
"""
SOMETIMES_REFUSED = """
    top_n_sigma adaptive_target t_max_predict_ms samplers truncate_prompt_tokens mm_processor_kwargs media_io_kwargs
    parse_tool_calls reasoning_format include_reasoning add_generation_prompt add_special_tokens chat_template
"""


def refused(api):
    return api.refusals().keys()


def read_options(body, api):
    parsed = api.parse(body)
    return parsed.options() if isinstance(parsed, ReplyBody) else {}


@pytest.mark.parametrize(
    ("api", "documented"),
    [
        (ChatBody, chat_create_params.CompletionCreateParamsStreaming.__annotations__),
        (CompletionBody, completion_create_params.CompletionCreateParamsStreaming.__annotations__),
        (ResponsesBody, response_create_params.ResponseCreateParamsStreaming.__annotations__),
        (EmbeddingsBody, embedding_create_params.EmbeddingCreateParams.__annotations__),
        (OllamaChat, ollama._types.ChatRequest.model_fields | ollama.Options.model_fields),
        (GenerateBody, ollama._types.GenerateRequest.model_fields | ollama.Options.model_fields),
        (EmbedBody, ollama._types.EmbedRequest.model_fields),
    ],
)
def test_no_field_of_the_real_clients_is_overlooked(api, documented):
    assert len(documented) > 4
    assert not documented.keys() - api.field_names() - refused(api) - set(HARMLESS.split())


def test_every_option_of_the_library_can_be_given():
    for name in OPTION_NAMES:
        assert read_options({name: True}, ChatBody) == {name: True}


@pytest.mark.parametrize("api", BODIES)
def test_the_docs_name_every_field_that_is_taken_or_refused(api):
    page = (ROOT / "docs/fields.md").read_text("utf-8")
    names = (api.field_names() | refused(api) | set(SOMETIMES_REFUSED.split())) - OPTION_NAMES
    assert not {name.partition(".")[0] for name in names} - set(re.findall(r"`(\w+)", page))


@pytest.mark.parametrize(
    ("api", "body", "options"),
    [
        (ChatBody, {"max_tokens": 9, "max_completion_tokens": 3, "stop": "", "unheard_of": 1}, {"max_tokens": 3}),
        (ChatBody, {"n_predict": -1, "seed": -1, "logit_bias": [], "n_probs": 0, "temperature": None}, {}),
        (ChatBody, {"max_tokens": 9, "num_predict": 3}, {"max_tokens": 3}),
        (ChatBody, {"max_tokens": 9, "n_predict": -1, "options": {"num_predict": 3}}, {"max_tokens": 9}),
        (ChatBody, {"repetition_penalty": 2, "repeat_last_n": 0}, {"repetition_penalty": 2}),
        (ChatBody, {"reasoning_effort": "none"}, {"enable_thinking": False}),
        (ChatBody, {"reasoning_effort": "high", "enable_thinking": False}, {"enable_thinking": False}),
        (ChatBody, {"chat_template_kwargs": {"thinking": True}}, {"enable_thinking": True}),
        (ChatBody, {"reasoning_effort": "default", "think": "", "thinking_budget": -1, "reasoning": False}, {}),
        (ChatBody, {"options": {"num_predict": 7, "seed": 1}, "seed": 2}, {"max_tokens": 7, "seed": 2}),
        (ChatBody, {"format": SCHEMA, "structured_outputs": False, "cache_prompt": True}, {"json_schema": SCHEMA}),
        (ChatBody, {"thinking_token_budget": 0, "seed": 0}, {"thinking_budget": 0, "seed": 0}),
        (ChatBody, {"logprobs": True, "top_logprobs": 3}, {"logprobs": 3}),
        (ChatBody, {"logprobs": False, "top_logprobs": 3}, {"logprobs": False}),
        (ChatBody, {"structured_outputs": {"json": SCHEMA, "regex": None}}, {"json_schema": SCHEMA}),
        (CompletionBody, {"repeat_penalty": 2, "repeat_last_n": 8}, {"repetition_penalty": 2, "penalty_window": 8}),
        (ResponsesBody, {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}}, {"json_schema": SCHEMA}),
        (ResponsesBody, {"truncation": "auto", "max_output_tokens": 5}, {"trim": True, "max_tokens": 5}),
        (OllamaChat, {"options": {"repeat_penalty": 2, "repeat_last_n": 0}}, {"repetition_penalty": 1}),
        (OllamaChat, {"options": {"num_predict": 7, "num_ctx": 8192}, "format": ""}, {"max_tokens": 7}),
        (GenerateBody, {"think": "low", "format": SCHEMA}, {"enable_thinking": True, "json_schema": SCHEMA}),
    ],
)
def test_honoured_fields_become_options(api, body, options, sim):
    defaults = {"trim": True, "continue_final_message": True} if api is OllamaChat else {}
    assert read_options(body, api) == defaults | options
    sim.engine.options(options)


def situation(llm, messages=(), **options):
    engine, options = llm.engine, llm.engine.options(options)
    request = engine.prepare_chat(messages, options) if messages else engine.prepare_text("the old ferry", options)
    return engine, messages, request


def refuse_what_matters(body, api, situation):
    api.parse(body).refuse_what_matters(*situation)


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
        for api in (ChatBody, CompletionBody):
            assert read_options(body, api) == {}
            refuse_what_matters(body, api, situation(sim))


def test_some_fields_are_refused_only_where_they_would_change_the_answer(sim, load, tmp_path):
    template = tiny.TEMPLATE + "{{ persona }}{{ '<think>' if enable_thinking }}"
    folder = tiny.write_tokenizer(tiny.write_checkpoint(tmp_path / "thinker"), template)
    tokenizer = tiny.tokenizer()
    start_texts_with(tokenizer, ["<|im_start|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    with_picture = parse_messages([{"role": "user", "content": "Who?", "images": [scene()]}])
    engine, _, request = situation(load(folder), parse_messages(user("Who?")), tools=[{"name": "f"}])
    plain, rich = situation(sim), (engine, with_picture, request)
    fields = {
        "chat_template_kwargs": {"enable_thinking": True, "persona": "pirate"},
        "reasoning_format": "none",
        "add_special_tokens": True,
        "parse_tool_calls": False,
        "mm_processor_kwargs": {"max_pixels": 9},
    }
    for length in (-1, 13):
        refuse_what_matters(fields | {"truncate_prompt_tokens": length}, ChatBody, plain)
    with pytest.raises(ApiError, match="the prompt is longer"):
        refuse_what_matters({"truncate_prompt_tokens": 2}, CompletionBody, plain)
    fields |= {
        "add_generation_prompt": False,
        "top_n_sigma": 0.5,
        "samplers": ["temperature", "top_k", "top_p", "min_p"],
    }
    for name, value in fields.items():
        for body in ({name: value}, {"options": {name: value}}):
            with pytest.raises(ApiError, match=f"'{name}.*' is not supported if"):
                refuse_what_matters(body, ChatBody, rich)


@pytest.mark.parametrize(
    ("api", "body", "param"),
    [
        (ChatBody, {"web_search_options": {}}, "web_search_options"),
        (ChatBody, {"modalities": ["text", "audio"]}, "modalities"),
        (ChatBody, {"structured_outputs": {"regex": "a+"}}, "structured_outputs.regex"),
        (ChatBody, {"instructions": "Be brief."}, "instructions"),
        (OllamaChat, {"prompt": "Hello"}, "prompt"),
        (GenerateBody, {"messages": user("Hello")}, "messages"),
        (ResponsesBody, {"instructions": "Be brief.", "messages": user("Hello")}, "messages"),
        (ChatBody, {"tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
        (CompletionBody, {"prompt_logprobs": 0}, "prompt_logprobs"),
        (EmbeddingsBody, {"add_special_tokens": False}, "add_special_tokens"),
        (ResponsesBody, {"tools": [{"type": "custom", "name": "f"}]}, "tools"),
        (EmbeddingsBody, {"normalize": False}, "normalize"),
        (OllamaChat, {"options": {"mirostat": 2}}, "mirostat"),
        (OllamaChat, {"options": {"n": 2}}, "n"),
        (GenerateBody, {"tools": [{"name": "f"}]}, "tools"),
        (GenerateBody, {"suffix": "}"}, "suffix"),
    ],
)
def test_refused_fields_are_named(api, body, param):
    with pytest.raises(ApiError, match=re.escape(param)) as caught:
        read_options(body, api)
    error = error_body(caught.value)["error"]
    assert (caught.value.status, error["code"], error["param"]) == (400, "unsupported_parameter", param)


@pytest.mark.parametrize("api", BODIES)
def test_a_value_of_any_type_gives_options_or_a_400(api, sim):
    values = [True, -1, 1.5, "x", [], [1], [[]], [{"type": []}], {}, {"type": {}}, {"type": "json_schema"}]
    plain = situation(sim, parse_messages(user("Hello")))
    for name in api.field_names() | refused(api) | {"given", *SOMETIMES_REFUSED.split()}:
        outer, _, inner = name.partition(".")
        for value in values + [{inner: value} for value in values]:
            try:
                options = read_options({outer: value}, api)
                if issubclass(api, ReplyBody):
                    refuse_what_matters({outer: value}, api, plain)
            except ApiError as error:
                assert error.status == 400
            else:
                assert options.keys() <= OPTION_NAMES


def test_a_refused_name_is_taken_once_it_is_an_option(monkeypatch):
    body = {"messages": user("Hi"), "typical_p": 0.5}
    with pytest.raises(ApiError, match="not built in"):
        ChatBody.parse(body)
    monkeypatch.setattr("axllm.server.fields.OPTION_NAMES", OPTION_NAMES | {"typical_p"})

    class LaterBody(ChatBody):  # a class remembers its refusals
        pass

    assert LaterBody.parse(body).options()["typical_p"] == 0.5
