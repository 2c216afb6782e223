"""OpenAI's /v1/embeddings."""

import base64
from collections.abc import Iterator
from typing import Any, Literal

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from axllm.base.files import encode_json
from axllm.server.field_tables import Api
from axllm.server.fields import read_options
from axllm.server.protocol import ApiError, Shape
from axllm.server.service import Embedded, service_of


class _Body(Shape):
    model: str | None = None
    input: Any = None
    encoding_format: Literal["float", "base64"] | None = None


async def _embed(request: Request) -> Response:
    service = service_of(request)
    given = await service.read_body(request)
    body = _Body.parse(given)
    options = read_options(given, Api.EMBEDDINGS)
    embedded = await service.embed(request, body.model, _texts(body.input), **options)
    return StreamingResponse(_write(embedded, body.encoding_format == "base64"), media_type="application/json")


def _texts(given: Any) -> list[Any]:
    """One text or several, each a string or a list of token ids."""
    several = isinstance(given, list) and given and isinstance(given[0], str | list)
    texts = given if several else [given]
    if not all(isinstance(text, str | list) and text for text in texts):
        raise ApiError(400, "input must be text, token ids, or a list of either, and none empty.", param="input")
    return texts


def _write(embedded: Embedded, as_base64: bool) -> Iterator[bytes]:
    """A vector at a time: all at once, their text would take tens of megabytes, and hold up other requests."""
    yield b'{"object": "list", "data": ['
    for index, vector in enumerate(embedded.vectors):
        numbers = base64.b64encode(vector.astype("<f4").tobytes()).decode() if as_base64 else vector.tolist()
        item = encode_json({"object": "embedding", "index": index, "embedding": numbers})
        yield b", " + item if index else item
    usage = {"prompt_tokens": embedded.prompt_tokens, "total_tokens": embedded.prompt_tokens}
    rest = encode_json({"model": embedded.model, "usage": usage, "timings": {"total_time": embedded.seconds}})
    yield b"], " + rest.removeprefix(b"{")


ROUTES = [Route("/v1/embeddings", _embed, methods=["POST"])]
