"""Speech to text for Home Assistant, in its Wyoming protocol: lines of JSON over TCP, some with bytes after them."""

import asyncio
import io
import ipaddress
import logging
import socket
import wave
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from time import perf_counter

from pydantic import BaseModel, Field, ValidationError
from starlette.requests import ClientDisconnect
from starlette.types import Message
from wyoming.asr import Transcript
from wyoming.error import Error
from wyoming.event import Event, async_read_event, async_write_event
from wyoming.info import AsrModel, AsrProgram, Attribution, Info
from wyoming.ping import Pong

from axllm import __version__
from axllm.base.errors import InputError
from axllm.server import metrics
from axllm.server.answers import ApiError, Outcome
from axllm.server.service import Service
from axllm.speech.audio import MAX_CHANNELS, MAX_RATE, MIN_RATE

MAX_CONNECTIONS = 32
MAX_EVENT = 1 << 20  # bytes, of an event's data or of its audio
MAX_RECORDING, MAX_RECORDINGS = 16 << 20, 64 << 20  # bytes, of one and of all in progress
PATIENCE = 60.0  # seconds for a client to send its next event, or to read ours
_LAST_WORDS = 15.0  # seconds for which a client may go on sending after an error

log = logging.getLogger(__name__)


class _Asked(BaseModel):
    """The data of a `transcribe` event."""

    name: str | None = None
    language: str | None = None
    transcript_names: list[str] | None = None
    transcript_terms: list[str] | None = None

    def options(self) -> dict[str, str | None]:
        words = [*(self.transcript_terms or []), *(self.transcript_names or [])]  # a long prompt keeps its end
        return {"language": self.language, "prompt": ", ".join(words)}


class _Format(BaseModel):
    """The data of an `audio-chunk` event."""

    rate: int = Field(ge=MIN_RATE, le=MAX_RATE)
    width: int = Field(ge=1, le=4)
    channels: int = Field(ge=1, le=MAX_CHANNELS)


class _Reader(asyncio.StreamReader):
    """The `wyoming` package alone would read as many bytes as a client announces."""

    def __init__(self) -> None:
        super().__init__()
        self.left = asyncio.Event()

    async def readexactly(self, n: int) -> bytes:
        if n > MAX_EVENT:
            raise ApiError(413, f"An event is larger than the limit of {MAX_EVENT >> 20} MiB.", "request_too_large")
        return await super().readexactly(n)

    def feed_eof(self) -> None:
        super().feed_eof()
        self.left.set()

    def set_exception(self, exc: Exception) -> None:
        super().set_exception(exc)
        self.left.set()

    async def until_closed(self) -> Message:
        """In the words of an HTTP request's `receive`."""
        await self.left.wait()
        return {"type": "http.disconnect"}


class Listener:
    """The protocol has no key, so addresses are all that can keep a client out."""

    def __init__(self, bound: socket.socket, allowed: Sequence[str], has_key: bool) -> None:
        try:
            self._allowed = [ipaddress.ip_network(given, strict=False) for given in allowed]
        except ValueError as error:
            raise InputError(f"--wyoming-allow takes an address, or a network such as 10.0.0.0/24: {error}.") from error
        if has_key and not allowed and not ipaddress.ip_address(bound.getsockname()[0]).is_loopback:
            raise InputError(
                "Wyoming has no API key, so --wyoming would let the whole network use the speech model. "
                "Name Home Assistant's address with --wyoming-allow ADDRESS."
            )
        self._socket = bound
        self._clients: set[_Client] = set()

    @asynccontextmanager
    async def serving(self, service: Service) -> AsyncIterator[None]:
        """Stop the models before the block ends, since it waits for the transcriptions in progress."""

        async def connected(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            assert isinstance(reader, _Reader)
            client = _Client(service, reader, writer, self._clients)
            await client.serve(self._refusal(client.address))

        def protocol() -> asyncio.Protocol:
            return asyncio.StreamReaderProtocol(_Reader(), connected)

        loop = asyncio.get_running_loop()
        server = await loop.create_server(protocol, sock=self._socket, backlog=MAX_CONNECTIONS)
        try:
            yield
        finally:
            server.close()
            await asyncio.gather(*(client.hang_up() for client in self._clients))

    def _refusal(self, address: str | None) -> ApiError | None:
        if self._allowed and not (address and any(ipaddress.ip_address(address) in x for x in self._allowed)):
            message = f"{address} is not allowed. Start the server with --wyoming-allow to allow it."
            return ApiError(403, message, "address_not_allowed")
        if len(self._clients) >= MAX_CONNECTIONS:
            return ApiError(429, f"The server is at its limit of {MAX_CONNECTIONS} connections.", "queue_full")
        return None


class _Client:
    """One connection, which may send one recording after another. An error ends it."""

    def __init__(self, service: Service, reader: _Reader, writer: asyncio.StreamWriter, every: set["_Client"]) -> None:
        self._service, self._reader, self._writer, self._every = service, reader, writer, every
        peer = writer.get_extra_info("peername")
        self.address: str | None = peer[0].removeprefix("::ffff:") if peer else None  # IPv4, on an IPv6 socket
        self._ended = asyncio.Event()
        self._begin_request()

    def _begin_request(self) -> None:
        self._asked, self._outcome, self._began = _Asked(), Outcome(), perf_counter()
        self._format: _Format | None = None
        self.pcm = bytearray()

    async def serve(self, refusal: ApiError | None) -> None:
        try:
            if refusal:
                raise refusal
            self._every.add(self)
            while event := await self._read():
                await self._answer(event)
        except (ClientDisconnect, ConnectionError, asyncio.IncompleteReadError):
            self._report(metrics.CLIENT_LEFT)
        except Exception as error:
            self._outcome.error = problem = ApiError.of(error)
            if problem.status == 500:
                log.error("A request failed.", exc_info=error)
            self._report(
                metrics.CLIENT_LEFT if problem.status == 503 and self._reader.left.is_set() else problem.status
            )
            with suppress(OSError, ClientDisconnect, asyncio.TimeoutError):
                await self._write(Error(problem.message, problem.code).event())
                if not refusal:
                    await asyncio.wait_for(self._let_finish(), _LAST_WORDS)
        finally:
            self._every.discard(self)
            self.pcm = bytearray()
            self._writer.transport.abort()  # close() would wait until the client has read everything
            self._ended.set()

    async def _let_finish(self) -> None:
        """A client reads only once it has sent its recording. If it were cut off, it would never see the error."""
        self.pcm = bytearray()
        self._writer.write_eof()
        while await self._reader.read(MAX_EVENT):
            pass

    async def hang_up(self) -> None:
        self._writer.transport.abort()
        await self._ended.wait()

    async def _read(self) -> Event | None:
        """None when the client has closed the connection. A web page's request is not JSON, and so ends here."""
        try:
            event = await asyncio.wait_for(async_read_event(self._reader), PATIENCE)
        except asyncio.TimeoutError as error:
            raise ApiError(408, f"No event came for {PATIENCE:.0f} seconds.", "request_timeout") from error
        except (AttributeError, KeyError, TypeError, RecursionError):  # JSON of another shape
            event = None
        if event is None and self._reader.at_eof():
            return None
        if event is None or not isinstance(event.data, dict):
            raise ApiError(400, "This is not an event of the Wyoming protocol.", "invalid_event")
        return event

    async def _write(self, event: Event) -> None:
        try:
            await asyncio.wait_for(async_write_event(event, self._writer), PATIENCE)
        except asyncio.TimeoutError as error:
            raise ClientDisconnect from error

    async def _answer(self, event: Event) -> None:
        """The protocol asks that other events be ignored."""
        try:
            match event.type:
                case "describe":
                    await self._write(_info(self._service).event())
                case "ping":
                    await self._write(Pong(event.data.get("text")).event())
                case "transcribe":
                    self._asked = _Asked.model_validate(event.data)
                case "audio-start":
                    self._format, self.pcm = None, bytearray()
                case "audio-chunk":
                    self._add_audio(_Format.model_validate(event.data), event.payload or b"")
                case "audio-stop":
                    await self._transcribe()
        except ValidationError as error:
            first = error.errors()[0]
            raise ApiError(400, f"In {event.type}, {first['loc'][0]}: {first['msg']}.", "invalid_event") from error

    def _add_audio(self, pcm_format: _Format, pcm: bytes) -> None:
        if self._format not in (None, pcm_format):
            raise ApiError(400, "The rate, width or channels changed within a recording.", "invalid_event")
        if len(self.pcm) + len(pcm) > MAX_RECORDING:
            limit = f"{MAX_RECORDING >> 20} MiB"
            raise ApiError(413, f"The recording is larger than the limit of {limit}.", "request_too_large")
        if sum(len(client.pcm) for client in self._every) + len(pcm) > MAX_RECORDINGS:
            limit = f"{MAX_RECORDINGS >> 20} MiB of recordings in progress"
            raise ApiError(429, f"The server is at its limit of {limit}. Try again shortly.", "queue_full")
        self._format = pcm_format
        self.pcm += pcm

    async def _transcribe(self) -> None:
        self._began = perf_counter()  # the time that the person spoke is not the server's
        answer = Transcript("")
        if self._format and self.pcm:
            recording, asked = _as_wav(self._format, self.pcm), self._asked
            receive = self._reader.until_closed
            heard = await self._service.transcribe(receive, self._outcome, asked.name, recording, asked.options())
            answer = Transcript(heard.text, language=heard.language)
        await self._write(answer.event())
        self._report(200)
        self._begin_request()

    def _report(self, status: int) -> None:
        metrics.report(self.address, "WYOMING", "transcribe", self._outcome, status, perf_counter() - self._began)


def _as_wav(pcm_format: _Format, pcm: bytearray) -> bytes:
    """Wyoming's samples are those of a WAV file: little-endian, and unsigned only at a width of one byte."""
    file = io.BytesIO()
    with wave.open(file, "wb") as wav:
        wav.setframerate(pcm_format.rate)
        wav.setsampwidth(pcm_format.width)
        wav.setnchannels(pcm_format.channels)
        wav.writeframes(pcm)
    return file.getvalue()


def _info(service: Service) -> Info:
    by = Attribution(name="axllm", url="")
    models = [
        AsrModel(served.name, by, installed=True, description=served.name, version=None, languages=served.languages)
        for served in service.models.served
        if served.kind == "speech"
    ]
    return Info(asr=[AsrProgram("axllm", by, installed=True, description="axllm", version=__version__, models=models)])
