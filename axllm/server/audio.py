"""OpenAI's transcriptions and translations: a recording in a multipart form, and its text in one of five formats."""

import logging
from functools import partial
from typing import Literal

from pydantic import ConfigDict, Field
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from axllm.base.results import Transcript, TranscriptSegment
from axllm.server import openai
from axllm.server.answers import ApiError, Json, Protocol, invalid, json_response, outcome_of
from axllm.server.fields import EMPTY, Body, Refused
from axllm.server.guards import MAX_WITH_MEDIA, SMALL_BODY, body_parts
from axllm.server.service import service_of

_MAX_FIELDS = 256
_LISTS = ("keywords", "timestamp_granularities")
_OFF = (*EMPTY, "false", "False", "0")  # a form has only text
_LANGUAGE_NAMES = {  # as OpenAI's answers have them
    **{"af": "afrikaans", "am": "amharic", "ar": "arabic", "as": "assamese", "az": "azerbaijani", "ba": "bashkir"},
    **{"be": "belarusian", "bg": "bulgarian", "bn": "bengali", "bo": "tibetan", "br": "breton", "bs": "bosnian"},
    **{"ca": "catalan", "cs": "czech", "cy": "welsh", "da": "danish", "de": "german", "el": "greek", "en": "english"},
    **{"es": "spanish", "et": "estonian", "eu": "basque", "fa": "persian", "fi": "finnish", "fil": "filipino"},
    **{"fo": "faroese", "fr": "french", "gl": "galician", "gu": "gujarati", "ha": "hausa", "haw": "hawaiian"},
    **{"he": "hebrew", "hi": "hindi", "hr": "croatian", "ht": "haitian creole", "hu": "hungarian", "hy": "armenian"},
    **{"id": "indonesian", "is": "icelandic", "it": "italian", "ja": "japanese", "jw": "javanese", "ka": "georgian"},
    **{"kk": "kazakh", "km": "khmer", "kn": "kannada", "ko": "korean", "la": "latin", "lb": "luxembourgish"},
    **{"ln": "lingala", "lo": "lao", "lt": "lithuanian", "lv": "latvian", "mg": "malagasy", "mi": "maori"},
    **{"mk": "macedonian", "ml": "malayalam", "mn": "mongolian", "mr": "marathi", "ms": "malay", "mt": "maltese"},
    **{"my": "myanmar", "ne": "nepali", "nl": "dutch", "nn": "nynorsk", "no": "norwegian", "oc": "occitan"},
    **{"pa": "punjabi", "pl": "polish", "ps": "pashto", "pt": "portuguese", "ro": "romanian", "ru": "russian"},
    **{"sa": "sanskrit", "sd": "sindhi", "si": "sinhala", "sk": "slovak", "sl": "slovenian", "sn": "shona"},
    **{"so": "somali", "sq": "albanian", "sr": "serbian", "su": "sundanese", "sv": "swedish", "sw": "swahili"},
    **{"ta": "tamil", "te": "telugu", "tg": "tajik", "th": "thai", "tk": "turkmen", "tl": "tagalog", "tr": "turkish"},
    **{"tt": "tatar", "uk": "ukrainian", "ur": "urdu", "uz": "uzbek", "vi": "vietnamese", "yi": "yiddish"},
    **{"yo": "yoruba", "yue": "cantonese", "zh": "chinese"},
}

# It would print a line of its own for a broken form, outside our log and its limits.
logging.getLogger("python_multipart").addHandler(logging.NullHandler())


class AudioBody(Body):
    model_config = ConfigDict(strict=False)
    refused = (
        Refused("stream", "The text comes whole.", _OFF),
        Refused("include logprobs", "`verbose_json` has a score for each segment.", _OFF),
        Refused("timestamp_granularities", "Only segments have times.", (["segment"],)),
        Refused("word_timestamps", "Only segments have times.", _OFF),
        Refused("chunking_strategy", "The server chooses where to cut a recording.", ("auto",)),
        Refused("known_speaker_names known_speaker_references diarize", "Speakers are not told apart.", _OFF),
        Refused("languages", "Send one `language`, or none to have it detected."),
        Refused("translate task", "/v1/audio/translations translates.", (*_OFF, "transcribe")),
        Refused("to_language", "/v1/audio/translations writes English, and no other language."),
        Refused("hotwords initial_prompt", "Send the words in `prompt`."),
        Refused("top_p top_k min_p seed", "Only `temperature` applies to speech.", even_as_option=True),
    )

    file: bytes = Field(strict=True)
    language: str | None = None
    prompt: str = ""
    keywords: list[str] = Field(default_factory=list)
    temperature: float | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"

    def options(self) -> Json:
        """As `Transcriber.transcribe` takes them."""
        prompt = ", ".join(filter(None, [*self.keywords, self.prompt]))
        return {"language": self.language, "prompt": prompt, "temperature": self.temperature}


class _FormParser(MultiPartParser):
    spool_max_size = MAX_WITH_MEDIA  # so that nobody's voice is written to flash


async def _read_form(request: Request) -> Json:
    """An empty field counts as not given. Clients write a list as `name[]`, and an object as `name[key]`."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise invalid("The body", "a multipart form, with the recording as `file`")
    parts = body_parts(request, MAX_WITH_MEDIA)
    parser = _FormParser(request.headers, parts, max_files=1, max_fields=_MAX_FIELDS, max_part_size=SMALL_BODY)
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise ApiError(400, f"The form cannot be read. {error.message}", "invalid_form") from error
    try:
        if not isinstance(upload := form.get("file"), UploadFile):
            raise invalid("file", "an uploaded recording")
        fields: Json = {}
        for key, value in form.multi_items():
            name = key.partition("[")[0]
            if value:
                fields[name] = [*fields.get(name, []), value] if name in _LISTS else value
        return fields | {"file": await upload.read()}
    finally:
        await form.close()


async def _transcribe(request: Request, translate: bool) -> Response:
    service = service_of(request)
    service.models.find_speech(None)  # a server that cannot hear need not wait for the upload
    body = AudioBody.parse(await _read_form(request))
    options = body.options() | {"translate": translate}
    heard = await service.transcribe(request.receive, outcome_of(request.scope), body.model, body.file, options)
    match body.response_format:
        case "json":
            return json_response({"text": heard.text})
        case "verbose_json":
            return json_response(_verbose(heard, translate))
        case "text":
            return Response(heard.text + "\n", media_type="text/plain")
        case "srt":
            return Response(heard.srt(), media_type="text/plain")
        case "vtt":
            return Response(heard.vtt(), media_type="text/vtt")


def _verbose(heard: Transcript, translate: bool) -> Json:
    code = heard.language or ""
    return {
        "task": "translate" if translate else "transcribe",
        "language": _LANGUAGE_NAMES.get(code, code),
        "duration": heard.duration,
        "text": heard.text,
        "segments": [_segment(index, segment) for index, segment in enumerate(heard.segments)],
    }


def _segment(index: int, segment: TranscriptSegment) -> Json:
    fields = dict(vars(segment))
    fields["tokens"] = fields.pop("token_ids")
    return {"id": index, "seek": round(segment.start * 100)} | fields  # `seek` counts frames of 10 ms


_ROUTES = [
    Route("/v1/audio/transcriptions", partial(_transcribe, translate=False), methods=["POST"]),
    Route("/v1/audio/translations", partial(_transcribe, translate=True), methods=["POST"]),
]
PROTOCOL = Protocol("/v1/audio/", _ROUTES, openai.error_body)
