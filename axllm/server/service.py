"""The inner requests that every protocol is translated onto."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from axllm.api.embedder import Embedder
from axllm.api.llm import LLM
from axllm.api.pictures import check_pictures, with_pictures
from axllm.api.stream import Stream
from axllm.base.errors import AxllmError, ContextOverflowError, ModelError
from axllm.base.messages import Message, parse_messages, with_system
from axllm.base.options import Options, with_defaults
from axllm.base.pictures import Picture
from axllm.base.tensors import Array
from axllm.server.answers import Answer, Traffic, Writer, outcome_of, until_client_leaves
from axllm.server.bodies import SMALL_BODY, BodyReader
from axllm.server.field_conditions import Situation
from axllm.server.field_tables import Api
from axllm.server.fields import read_options, refuse_what_matters
from axllm.server.models import Models, Opened, Served
from axllm.server.protocol import ApiError, Json, shutting_down

T = TypeVar("T")

MAX_TEXTS = 2048  # to embed in one request, as at OpenAI
MAX_LOGPROBS = 60_000  # in one reply, alternatives included; each takes about 1 KB until the reply has been sent
_PICTURE_THREADS = 8  # their requests take turns picture by picture, so one with many holds up no other


@dataclass
class Ask:
    """A request for a reply. Its route has checked the body's shape, and found its `messages` or raw `prompt`."""

    body: Json
    api: Api
    streaming: bool
    messages: Any = None
    prompt: Any = None
    options: Json = field(init=False)

    def __post_init__(self) -> None:
        self.options = read_options(self.body, self.api)


class Embedded(NamedTuple):
    model: str
    vectors: Array
    prompt_tokens: int
    seconds: float


class Service:
    def __init__(
        self, models: Models, defaults: Json, system: str | None, pictures: Sequence[Picture], max_queue: int
    ) -> None:
        self.models = models
        self.traffic = Traffic(models.parallel, max_queue)
        self._defaults, self._system, self._pictures = defaults, system, pictures
        self._bodies = BodyReader()
        # One thread each bounds the memory that preparing takes, and a plain chat never queues behind schemas.
        self._light, self._heavy = (ThreadPoolExecutor(1, f"axllm-{lane}") for lane in ("light", "heavy"))
        self._with_pictures = ThreadPoolExecutor(_PICTURE_THREADS, "axllm-pictures")
        self._embedding = ThreadPoolExecutor(models.parallel, "axllm-embed")
        models.check = self._check_flags

    def _check_flags(self, llm: LLM) -> None:
        llm.engine.check(self._defaults)
        check_pictures(llm, self._pictures)

    async def read_body(self, request: Request, with_pictures: bool = False) -> Any:
        return await self._bodies.read(request, with_pictures and self.models.take_pictures)

    async def answer(self, request: Request, ask: Ask, make_writer: Callable[[str], Writer]) -> Response:
        """Bad input raises here, before anything is sent."""
        wanted = ask.body.get("model") or ""
        served = self.models.find(wanted)
        outcome_of(request.scope).model = served.name
        if served.is_embedding:
            raise ApiError(400, f"{served.name} is an embedding model, so it cannot reply.", param="model")
        name = self.models.listed_name(wanted) or served.name
        given = ({"adapter": name} if name != served.name else {}) | ask.options
        # To the library an adapter may be any folder; a client may only choose among the names offered.
        if given.get("adapter") not in (None, False, *served.adapters):
            raise ApiError(400, f"adapter must be one of {served.adapters}.", "unknown_adapter", "adapter")
        arrived = perf_counter()
        async with AsyncExitStack() as held:
            llm = await self._wait_for_model(request, held, served, LLM)
            stream = await self._prepare_in_turn(request, llm, ask, with_defaults(given, self._defaults), arrived)
            held.enter_context(self.traffic.stopped_by(stream.cancel))
            return Answer(stream, ask.streaming, make_writer(name), self.traffic, held.pop_all())

    async def _wait_for_model(self, request: Request, held: AsyncExitStack, served: Served, kind: type[Opened]) -> Any:
        """The request's place and its model are added to `held`."""
        held.enter_context(self.traffic.place())
        waiting = asyncio.ensure_future(held.enter_async_context(self.models.use(served, kind)))
        return await _unless_client_leaves(request, waiting, waiting.cancel)

    async def _prepare_in_turn(self, request: Request, llm: LLM, ask: Ask, options: Json, arrived: float) -> Stream:
        def prepare() -> Stream:
            self.traffic.check_running()
            return self._prepare(llm, ask, options, waited=perf_counter() - arrived)

        if _has_pictures(ask.messages):
            preparing = self._with_pictures.submit(prepare)
        else:
            preparing = (self._heavy if _is_heavy(request, options) else self._light).submit(prepare)
        return await _unless_client_leaves(request, asyncio.wrap_future(preparing), preparing.cancel)

    def _prepare(self, llm: LLM, ask: Ask, given: Json, waited: float) -> Stream:
        engine, messages = llm.engine, self._messages(ask)
        if (vision := engine.model.vision) and vision.problem and any(message.pictures for message in messages):
            raise ModelError(vision.problem)  # its files are at fault, not the request
        options = engine.options(given)
        refuse_what_matters(ask.body, ask.api, Situation(engine, options, messages, ask.prompt))
        given = given | _limit_logprobs(options, llm.max_context)

        def start(asked: Json) -> Stream:
            if messages:
                return engine.submit(engine.prepare_chat(messages, engine.options(asked)), waited=waited)
            return engine.submit(engine.prepare_text(ask.prompt, engine.options(asked)), waited=waited)

        # The protocols' own ways to truncate keep whatever fits. Only `trim` also makes room for the reply.
        if ask.options.get("trim") and "trim" not in ask.body:
            with suppress(ContextOverflowError):
                return start(given | {"trim": False})
        return start(given)

    def _messages(self, ask: Ask) -> list[Message]:
        """The whole chat, or nothing for a raw prompt."""
        if ask.prompt is not None:
            return []
        messages = parse_messages(ask.messages, allow_paths=False)  # a client must not make the server open its files
        own = with_system([], ask.body.get("system") or None)
        if own and own[0] not in messages:  # some clients send it in both places
            messages = own + messages
        return with_system(with_pictures(messages, self._pictures), self._system)

    async def embed(self, request: Request, model: str | None, texts: Sequence[Any], **options: Any) -> Embedded:
        served, outcome = self.models.find(model, embedding=True), outcome_of(request.scope)
        outcome.model = served.name
        if self.models.listed_name(model) not in (None, served.name):
            raise ApiError(400, f"Adapters do not apply to vectors. Ask for {served.name}.", param="model")
        if len(texts) > MAX_TEXTS:
            raise ApiError(400, f"One request may have {MAX_TEXTS} texts, not {len(texts)}.", param="input")
        stopped = threading.Event()

        def cancel() -> None:
            stopped.set()
            encoding.cancel()

        async with AsyncExitStack() as held:
            embedder = await self._wait_for_model(request, held, served, Embedder)
            held.enter_context(self.traffic.stopped_by(stopped.set))
            began = perf_counter()
            encoding = self._embedding.submit(embedder.encode_with_counts, texts, cancel=stopped, **options)
            try:
                vectors, counts = await _unless_client_leaves(request, asyncio.wrap_future(encoding), cancel)
            except AxllmError as error:
                if stopped.is_set():
                    raise shutting_down() from error
                raise
        outcome.prompt_tokens = tokens = int(counts.sum())
        return Embedded(served.name, vectors, tokens, perf_counter() - began)

    async def preload(self, request: Request, name: str | None) -> None:
        served = self.models.find(name)
        async with AsyncExitStack() as held:
            await self._wait_for_model(request, held, served, served.kind)

    async def unload(self, name: str | None) -> None:
        """Unless it is in use."""
        await self.models.unload_if_idle(self.models.find(name))

    def stop(self) -> None:
        """Refuse new requests, and end the others within one pass or one file of a load."""
        self.models.stop()
        self.traffic.stop()

    def close(self) -> None:
        """Once the event loop has ended."""
        self.stop()
        self._light.shutdown()
        self._heavy.shutdown()
        self._with_pictures.shutdown()
        self.models.close()
        self._embedding.shutdown()


def service_of(request: Request) -> Service:
    return request.app.state.service


async def _unless_client_leaves(request: Request, work: Awaitable[T], cancel: Callable[[], Any]) -> T:
    """A client that leaves gives up its place at once, if `cancel` can still stop its work."""
    async with until_client_leaves(request.receive, cancel):
        try:
            return await work
        except asyncio.CancelledError:
            raise ClientDisconnect from None


def _has_pictures(messages: Any) -> bool:
    """The messages are not checked yet. A body's size does not tell: a few bytes can hold millions of pixels."""
    for message in messages if isinstance(messages, list) else []:
        if isinstance(message, dict):
            parts = message["content"] if isinstance(message.get("content"), list) else []
            if message.get("images") or any(isinstance(part, dict) and not part.get("text") for part in parts):
                return True
    return False


def _is_heavy(request: Request, options: Json) -> bool:
    """Whether it has a grammar to compile, or much text to tokenise. The options are not checked yet."""
    tools = options["tools"] if isinstance(options.get("tools"), list) else []
    has_grammar = (
        options.get("json_schema") is not None
        or options.get("tool_choice") not in (None, "auto", "none")
        or any(map(_is_strict, tools))
    )
    return has_grammar or int(request.headers.get("content-length", SMALL_BODY + 1)) > SMALL_BODY


def _is_strict(tool: Any) -> bool:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    return isinstance(function, dict) and bool(function.get("strict"))


def _limit_logprobs(options: Options, context: int) -> Json:
    """The options that keep a reply within MAX_LOGPROBS. One choice may always have all of its own."""
    if options.logprobs is None or options.width == 1:
        return {}
    for_each_token = options.width * (1 + options.logprobs)
    count = for_each_token * min(options.max_tokens or context, context)
    if count <= MAX_LOGPROBS:
        return {}
    if options.max_tokens is None:  # the client has left the length to the server
        return {"max_tokens": MAX_LOGPROBS // for_each_token}
    raise ApiError(
        400,
        f"This request could return {count} log-probabilities, and the limit is {MAX_LOGPROBS}. "
        "Lower n, max_tokens or top_logprobs.",
        "too_many_logprobs",
    )
