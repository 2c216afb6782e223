"""`POST /v1/classify`: the probability of each label as the reply to a text, a picture or a chat."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from axllm.base.options import OPTION_NAMES
from axllm.server.answers import ApiError, json_response
from axllm.server.fields import Body, Refused
from axllm.server.service import service_of

MAX_LABELS = 256
MAX_LABEL_CHARACTERS = 256


class ClassifyBody(Body):
    refused = (
        Refused("prompt input", "Send `text`, `image` or `messages`."),
        Refused("stream", "The answer comes whole."),
        Refused("task_id lora", "Use `adapter`."),
    )
    may_have_pictures = True

    labels: list[str]
    text: str = ""
    image: str = ""
    messages: list[object] | None = None
    system: str | None = None

    def chat(self) -> list[object]:
        if bool(self.messages) == bool(self.text or self.image):
            raise ApiError(400, "Send either `messages`, or a `text`, an `image` or both.", param="messages")
        return self.messages or [{"role": "user", "content": self.text, "images": [self.image] if self.image else []}]


async def _classify(request: Request) -> Response:
    body = await service_of(request).read(request, ClassifyBody)
    if len(body.labels) > MAX_LABELS or any(len(label) > MAX_LABEL_CHARACTERS for label in body.labels):
        limit = f"{MAX_LABELS} labels of {MAX_LABEL_CHARACTERS} characters each"
        raise ApiError(400, f"One request may have {limit}.", param="labels")
    options = {name: value for name, value in body.given.items() if name in OPTION_NAMES}
    model, probabilities = await service_of(request).classify(request, body, body.chat(), body.labels, options)
    return json_response({"model": model, "label": next(iter(probabilities)), "probabilities": probabilities})


ROUTE = Route("/v1/classify", _classify, methods=["POST"])
