"""`axllm serve`."""

import logging
import os
from contextlib import closing

from axllm.base.errors import InputError, import_extra
from axllm.cli import terminal
from axllm.cli.flags import Flags

log = logging.getLogger(__name__)


def serve(flags: Flags) -> None:
    for module in ("starlette", "uvicorn", "prometheus_client"):
        import_extra(module, "serve", "axllm serve")
    from axllm.server.app import create_app
    from axllm.server.guards import Access
    from axllm.server.models import Models
    from axllm.server.run import listen, serve_forever
    from axllm.server.service import Service

    if not all("=" in item for item in flags.lora):
        raise InputError("--lora takes NAME=FOLDER.")
    flags.adapters = dict(item.split("=", 1) for item in flags.lora) or None
    host, api_key, prompting = flags.host, _api_key(flags.api_key), flags.prompting()
    access = Access(host, flags.allow_host, flags.allow_origin, has_key=bool(api_key))
    with (
        listen(host, flags.port) as socket,
        flags.log(),
        closing(Models(flags.models, flags.settings(), flags.max_queue)) as models,
    ):

        def announce() -> None:
            served = ", ".join(model.name for model in models.served)
            line = f"Serving {served} at http://{f'[{host}]' if ':' in host else host}:{socket.getsockname()[1]}/v1"
            log.info("%s", line)
            if flags.log_file:
                terminal.note(line)

        app = create_app(Service(models, prompting.options, prompting.system, prompting.pictures), api_key)
        with terminal.progress_bar("Loading") as progress:
            models.load_if_alone(progress)
        serve_forever(app, access, socket, announce)


def _api_key(flag: str | None) -> str | None:
    """Not left to click, which takes an empty variable for an unset one, and would let everybody in."""
    source, key = ("AXLLM_API_KEY", os.environ.get("AXLLM_API_KEY")) if flag is None else ("--api-key", flag)
    if key is None:
        return None
    if not key.strip():
        raise InputError(f"{source} is empty. Give it a key, or leave it out to serve without one.")
    return key.strip()  # a header cannot end in the line break that a key's file does
