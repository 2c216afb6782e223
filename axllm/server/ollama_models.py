"""Ollama's routes about the models and the server. None of them touches the device."""

import asyncio
import hashlib
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from axllm import __version__
from axllm.base.errors import AxllmError
from axllm.chat.loading import load_text
from axllm.chat.template import can_think, find_reply_format
from axllm.server.models import Served
from axllm.server.ollama import timestamp
from axllm.server.protocol import ApiError, Json, Shape, json_response
from axllm.server.service import service_of

# Clients compare this with Ollama's releases to choose the features that they use, so it cannot be our own number.
_API_VERSION = "0.12.11"
_A_CENTURY = 100 * 365 * 24 * 3600
_template_reader = ThreadPoolExecutor(1, "axllm-show")  # one, since each reading loads a tokenizer


class _ShowBody(Shape):
    model: str | None = None
    name: str | None = None  # the field's old name


async def tags(request: Request) -> Response:
    entries = []
    for served in service_of(request).models.all():
        try:
            capabilities = await _read_capabilities(request, served)
        except AxllmError:  # one damaged model must not hide the others; a request for it gets the error
            capabilities = []
        entries += [_entry(served, name) | {"capabilities": capabilities} for name in (served.name, *served.adapters)]
    return json_response({"models": entries})


async def ps(request: Request) -> Response:
    never = timestamp(time.time() + _A_CENTURY)  # no timer unloads a model

    def entry(served: Served) -> Json:
        memory = served.device_memory
        sizes = {"size": memory or served.size, "size_vram": memory, "context_length": served.max_context}
        return _entry(served, served.name) | sizes | {"expires_at": never}

    return json_response({"models": [entry(x) for x in service_of(request).models.all() if x.loaded]})


async def show(request: Request) -> Response:
    service = service_of(request)
    body = _ShowBody.parse(await service.read_body(request))
    served = service.models.find(body.model or body.name)
    capabilities = await _read_capabilities(request, served)
    entry = _entry(served, served.name)
    family = entry["details"]["family"]
    facts = {"general.architecture": family, f"{family}.block_count": len(served.model.layer_kinds)}
    if served.max_context:
        facts[f"{family}.context_length"] = served.max_context
    shared = {key: entry[key] for key in ("details", "modified_at")}
    return json_response(shared | {"model_info": facts, "capabilities": capabilities})


async def version(request: Request) -> Response:
    return json_response({"version": _API_VERSION, "axllm": __version__})


async def refuse_management(request: Request) -> Response:
    raise ApiError(
        403,
        "Clients cannot download, create, copy or delete models on this server. "
        "On its machine, get a model with 'axllm pull', and name it after 'axllm serve'.",
        "models_are_fixed",
    )


def _entry(served: Served, name: str) -> Json:
    model, modified = served.model, served.modified
    family = model.config.get("model_type", str) or model.tokenizer_family.lower() or "unknown"
    details = {"format": "axmodel" if model.compiled else "safetensors", "family": family, "families": [family]}
    tagged = name if ":" in name else f"{name}:latest"  # Open WebUI adds this tag before it looks a name up
    return {
        "name": tagged,
        "model": tagged,
        "modified_at": timestamp(modified),
        "size": served.size,
        # It only has to tell models apart. Reading gigabytes from flash would make clients time out.
        "digest": hashlib.sha256(repr((name, served.size, modified)).encode()).hexdigest(),
        "details": details | dict.fromkeys(("parent_model", "parameter_size", "quantization_level"), ""),
    }


async def _read_capabilities(request: Request, served: Served) -> list[str]:
    trust_remote_code = bool(service_of(request).models.settings.get("trust_remote_code"))
    return await asyncio.get_running_loop().run_in_executor(_template_reader, _capabilities, served, trust_remote_code)


@cache
def _capabilities(served: Served, trust_remote_code: bool) -> list[str]:
    if served.is_embedding:
        return ["embedding"]
    _, template, _ = load_text(served.model, None, trust_remote_code)
    reply_format = find_reply_format(template)
    abilities = {
        "completion": True,
        "vision": "image" in served.input_modalities,
        "tools": reply_format.has_calls,
        "thinking": can_think(template, reply_format),
    }
    return [name for name, has in abilities.items() if has]


ROUTES = [
    Route("/api/tags", tags),
    Route("/api/ps", ps),
    Route("/api/show", show, methods=["POST"]),
    Route("/api/version", version),
    *(
        Route(f"/api/{path}", refuse_management, methods=["POST", "DELETE", "HEAD"])
        for path in ("pull", "push", "create", "copy", "delete", "blobs/{digest}")
    ),
]
