"""What every protocol asks of the models: a reply, labels, vectors, or a load. A request waits here for its turn."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive

from axllm.api.engine import Engine
from axllm.api.llm import LLM
from axllm.api.stream import Stream
from axllm.base.errors import AxllmError, ContextOverflowError, ModelError
from axllm.base.messages import Message, parse_messages, with_system
from axllm.base.options import ClassifyOptions, Options, with_defaults
from axllm.base.results import Transcript
from axllm.base.tensors import Array
from axllm.scheduler.task import Request as Prepared
from axllm.server.answers import Answer, ApiError, Json, Outcome, Writer, outcome_of, shutting_down, until_client_leaves
from axllm.server.fields import Body, EmbeddingBody, RawPrompt, ReplyBody
from axllm.server.guards import SMALL_BODY, read_json
from axllm.server.models import Models, Served

T = TypeVar("T")
B = TypeVar("B", bound=Body)
R = TypeVar("R", bound=ReplyBody)

MAX_TEXTS = 2048  # to embed in one request, as at OpenAI
MAX_LOGPROBS = 60_000  # in one reply, alternatives included; each takes about 1 KB until the reply has been sent
_COUNTED_CHARACTERS = 32  # for each token of the context; tokenising more would hold up other requests
_PICTURE_THREADS = 8  # their requests take turns picture by picture, so one with many holds up no other


class Embedded(NamedTuple):
    model: str
    vectors: Array
    prompt_tokens: int
    seconds: float


class Service:
    def __init__(self, models: Models) -> None:
        self.models = models
        # One thread each bounds the memory that preparing takes, and a plain chat never queues behind schemas.
        self._light, self._heavy = (ThreadPoolExecutor(1, f"axllm-{lane}") for lane in ("light", "heavy"))
        self._with_pictures = ThreadPoolExecutor(_PICTURE_THREADS, "axllm-pictures")
        self._embedding = ThreadPoolExecutor(models.parallel, "axllm-embed")
        self._hearing = ThreadPoolExecutor(models.parallel, "axllm-transcribe")
        self._classifying = ThreadPoolExecutor(models.parallel, "axllm-classify")

    async def read(self, request: Request, kind: type[B]) -> B:
        return kind.parse(await read_json(request, kind.may_have_pictures and self.models.take_pictures))

    async def answer(self, request: Request, body: ReplyBody, make_writer: Callable[[str], Writer]) -> Response:
        """Bad input raises here, before anything is sent."""
        served, name, asked = self._choose(request, body.model, body.options())
        chat, arrived, stopped = body.chat(), perf_counter(), threading.Event()

        def submit(engine: Engine) -> Stream:
            if stopped.is_set():
                raise shutting_down()
            waited = perf_counter() - arrived
            messages = [] if isinstance(chat, RawPrompt) else _parse_chat(served, engine, chat, body)
            options = _limit_logprobs(engine.options(with_defaults(asked, served.defaults)), engine.layout.limit)
            truncates = asked.get("trim") is True and "trim" not in body.given
            prepared = _prepare(engine, chat if isinstance(chat, RawPrompt) else messages, options, truncates)
            body.refuse_what_matters(engine, messages, prepared)
            return engine.submit(prepared, cancel=stopped, waited=waited)

        async with AsyncExitStack() as held:
            llm = await _wait_for_model(request.receive, held, self.models.use(served.replier, stopped))
            preparing = self._lane(request, chat, served.defaults | asked).submit(submit, llm.engine)
            stream = await _unless_client_leaves(request.receive, asyncio.wrap_future(preparing), preparing.cancel)
            held.callback(stream.cancel)
            return Answer(stream, body.stream, make_writer(name), held.pop_all())

    async def count_tokens(self, request: Request, body: ReplyBody) -> int:
        """Of the prompt that `answer` would run, even if it does not fit."""
        served, _, asked = self._choose(request, body.model, body.options())
        chat = body.chat()
        assert isinstance(chat, list)

        def count(engine: Engine) -> int:
            if len(chat) > engine.layout.limit:  # each takes a token, and some templates take quadratic time
                raise ContextOverflowError(len(chat), engine.layout.limit, exact=False)
            messages = _parse_chat(served, engine, chat, body)
            most = _COUNTED_CHARACTERS * engine.layout.limit
            if sum(len(x.text) + len(x.reasoning) + len(str(x.tool_calls)) for x in messages) > most:
                raise ApiError(400, f"Chats of up to {most:,} characters are counted.", "context_length_exceeded")
            return len(engine.requests.render(messages, engine.options(with_defaults(asked, served.defaults))).ids)

        async with AsyncExitStack() as held:
            llm = await _wait_for_model(request.receive, held, self.models.use(served.replier, threading.Event()))
            counting = self._lane(request, chat, served.defaults | asked).submit(count, llm.engine)
            return await _unless_client_leaves(request.receive, asyncio.wrap_future(counting), counting.cancel)

    def _choose(self, request: Request, model: str | None, options: Json) -> tuple[Served, str, Json]:
        """The model that a body asks for, the name under which it answers, and the body's options."""
        served = self.models.find(model)
        outcome_of(request.scope).model = served.name
        if served.kind != "chat":
            kind = "an embedding" if served.kind == "embedding" else "a speech"
            raise ApiError(400, f"{served.name} is {kind} model, so it cannot reply.", param="model")
        name = self.models.listed_name(model) or served.name
        asked = ({"adapter": name} if name != served.name else {}) | options
        # To the library an adapter may be any folder; a client may only choose among the names offered.
        if asked.get("adapter") not in (None, False, *served.adapters):
            raise ApiError(400, f"adapter must be one of {served.adapters}.", "unknown_adapter", "adapter")
        return served, name, asked

    def _lane(self, request: Request, chat: list[Any] | RawPrompt, options: Json) -> ThreadPoolExecutor:
        """Where to prepare a request. It is heavy if it may have a grammar to compile, or much text to tokenise."""
        if isinstance(chat, list) and any(map(_has_pictures, chat)):
            return self._with_pictures
        is_large = int(request.headers.get("content-length", SMALL_BODY + 1)) > SMALL_BODY
        return self._heavy if is_large or options.get("json_schema") or options.get("tools") else self._light

    async def classify(
        self, request: Request, body: Body, chat: list[Any], labels: list[str], options: Json
    ) -> tuple[str, dict[str, float]]:
        """The name under which the model answers, and each label's probability."""
        served, name, asked = self._choose(request, body.model, options)
        known = ClassifyOptions.__annotations__.keys() - {"enable_thinking"}  # a label is never thought about
        defaults = {option: value for option, value in served.defaults.items() if option in known}
        stopped = threading.Event()

        def classify(llm: LLM) -> dict[str, float]:
            messages = _parse_chat(served, llm.engine, chat, body)
            return llm.classify(messages, labels, cancel=stopped, **defaults | asked)

        async with AsyncExitStack() as held:
            llm = await _wait_for_model(request.receive, held, self.models.use(served.replier, stopped))
            return name, await _unless_stopped(request.receive, self._classifying.submit(classify, llm), stopped)

    async def embed(self, request: Request, body: EmbeddingBody, texts: Sequence[Any]) -> Embedded:
        served, outcome = self.models.find(body.model, "embedding"), outcome_of(request.scope)
        outcome.model = served.name
        if served.kind == "speech":
            raise ApiError(400, f"{served.name} is a speech model, so it gives no vectors.", param="model")
        if self.models.listed_name(body.model) not in (None, served.name):
            raise ApiError(400, f"Adapters do not apply to vectors. Ask for {served.name}.", param="model")
        if len(texts) > MAX_TEXTS:
            raise ApiError(400, f"One request may have {MAX_TEXTS} texts, not {len(texts)}.", param="input")
        options = body.model_dump(include={"dimensions", "truncate", "instruction"})
        stopped = threading.Event()
        async with AsyncExitStack() as held:
            embedder = await _wait_for_model(request.receive, held, self.models.use(served.embedder, stopped))
            began = perf_counter()
            encoding = self._embedding.submit(embedder.encode_with_counts, texts, cancel=stopped, **options)
            vectors, counts = await _unless_stopped(request.receive, encoding, stopped)
        outcome.prompt_tokens = tokens = int(counts.sum())
        return Embedded(served.name, vectors, tokens, perf_counter() - began)

    async def transcribe(
        self, receive: Receive, outcome: Outcome, model: str | None, recording: bytes, options: Json
    ) -> Transcript:
        """`receive` tells when the client has left."""
        served, stopped = self.models.find_speech(model), threading.Event()
        outcome.model = served.name
        async with AsyncExitStack() as held:
            transcriber = await _wait_for_model(receive, held, self.models.use(served.transcriber, stopped))
            hearing = self._hearing.submit(transcriber.transcribe, recording, cancel=stopped, **options)
            heard = await _unless_stopped(receive, hearing, stopped)
        outcome.audio_seconds = heard.duration
        return heard

    async def preload(self, request: Request, served: Served) -> None:
        async with AsyncExitStack() as held:
            await _wait_for_model(request.receive, held, self.models.use(served.main, threading.Event()))

    def close(self) -> None:
        """Once the event loop has ended."""
        self.models.stop()
        for lane in (self._light, self._heavy, self._with_pictures):
            lane.shutdown()
        self.models.close()
        self._embedding.shutdown()
        self._hearing.shutdown()
        self._classifying.shutdown()


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def reply_route(path: str, kind: type[R], make_writer: Callable[[R, str], Writer]) -> Route:
    """A route that writes text is its body's model and its writer, which gets the body and the model's name."""

    async def endpoint(request: Request) -> Response:
        body = await service_of(request).read(request, kind)
        return await service_of(request).answer(request, body, partial(make_writer, body))

    return Route(path, endpoint, methods=["POST"])


async def _wait_for_model(receive: Receive, held: AsyncExitStack, turn: AbstractAsyncContextManager[T]) -> T:
    waiting = asyncio.ensure_future(held.enter_async_context(turn))
    return await _unless_client_leaves(receive, waiting, waiting.cancel)


async def _unless_client_leaves(receive: Receive, work: Awaitable[T], cancel: Callable[[], Any]) -> T:
    """A client that leaves gives up its place at once, if `cancel` can still stop its work."""
    async with until_client_leaves(receive, cancel):
        try:
            return await work
        except asyncio.CancelledError:
            raise ClientDisconnect from None


async def _unless_stopped(receive: Receive, work: Future[T], stopped: threading.Event) -> T:
    """For work that watches `stopped`, and raises when it is set. Until then it keeps its model."""

    def cancel() -> None:
        stopped.set()
        work.cancel()

    try:
        return await _unless_client_leaves(receive, asyncio.wrap_future(work), cancel)
    except AxllmError as error:
        if stopped.is_set():
            raise shutting_down() from error
        raise


def _parse_chat(served: Served, engine: Engine, chat: list[Any], body: Body) -> list[Message]:
    messages = parse_messages(chat, allow_paths=False)  # a client must not make the server open its files
    own = with_system([], body.given.get("system") or None)
    if own and own[0] not in messages:  # some clients send it in both places
        messages = own + messages
    if (vision := engine.model.vision) and vision.problem and any(x.pictures for x in messages):
        raise ModelError(vision.problem)  # its files are at fault, not the request
    return served.with_prompt(messages)


def _has_pictures(message: Any) -> bool:
    """It is not parsed yet. A body's size does not tell: a few bytes can hold millions of pixels."""
    if not isinstance(message, dict):
        return False
    parts = message["content"] if isinstance(message.get("content"), list) else []
    return bool(message.get("images")) or any(isinstance(part, dict) and not part.get("text") for part in parts)


def _prepare(engine: Engine, prompt: list[Message] | RawPrompt, options: Options, truncates: bool) -> Prepared:
    """A protocol's own way to truncate keeps whole a prompt that fits, where `trim` would leave room for the reply."""
    if not isinstance(prompt, RawPrompt):
        return engine.prepare_chat(prompt, options, rather_whole=truncates)
    if truncates:
        with suppress(ContextOverflowError):
            return engine.prepare_text(prompt.text, replace(options, trim=False))
    return engine.prepare_text(prompt.text, options)


def _limit_logprobs(options: Options, context: int) -> Options:
    """Options that keep a reply within MAX_LOGPROBS. One choice may always have all of its own."""
    if options.logprobs is None or options.width == 1:
        return options
    for_each_token = options.width * (1 + options.logprobs)
    count = for_each_token * min(options.max_tokens or context, context)
    if count <= MAX_LOGPROBS:
        return options
    longest = MAX_LOGPROBS // for_each_token
    if options.max_tokens is None and options.min_tokens <= longest:  # the client has left the length to the server
        return replace(options, max_tokens=longest)
    raise ApiError(
        400,
        f"This request could return {count} log-probabilities, and the limit is {MAX_LOGPROBS}. "
        "Lower n, max_tokens or top_logprobs.",
        "too_many_logprobs",
    )
