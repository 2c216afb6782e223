"""The `serve` command."""

import os
from contextlib import closing
from typing import Any

import click

from axllm.base.errors import InputError, import_extra
from axllm.cli import flags


@click.command()
@click.argument("names", metavar="MODEL...", type=flags.MODEL, nargs=-1, required=True)
@click.option("--host", default="127.0.0.1", show_default=True, help="0.0.0.0 lets the whole network in.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True)
@click.option("--api-key", help="Require this bearer token. Also AXLLM_API_KEY.")
@click.option("--allow-host", multiple=True, metavar="NAME", help="Answer to this host name. Can be repeated.")
@click.option("--allow-origin", multiple=True, metavar="URL", help="Let this site's pages in. Can be repeated.")
@flags.parallel
@click.option("--max-queue", type=click.IntRange(0), default=32, show_default=True, help="How many more may wait.")
@click.option("--lora", multiple=True, metavar="NAME=FOLDER", help="Offer clients an adapter. Can be repeated.")
@flags.logs
@flags.answering
def serve(names: tuple[str, ...], host: str, port: int, max_queue: int, lora: tuple[str, ...], **given: Any) -> None:
    """Serve one model, or several that are loaded when asked for. Sampling flags set the defaults."""
    for module in ("starlette", "uvicorn"):
        import_extra(module, "serve", "axllm serve")
    import logging

    from axllm.cli import terminal
    from axllm.server.access import Access
    from axllm.server.app import create_app
    from axllm.server.models import Models
    from axllm.server.run import listen, serve_forever

    if not all("=" in item for item in lora):
        raise InputError("--lora takes NAME=FOLDER.")
    api_key = _api_key(given["api_key"])
    given["adapters"] = dict(item.split("=", 1) for item in lora) or None
    system, options, pictures = flags.system_prompt(given), flags.options(given), flags.pictures(given)
    with listen(host, port) as socket, flags.open_log(given, always=True):
        port = socket.getsockname()[1]
        access = Access(host, given["allow_host"], given["allow_origin"], has_key=bool(api_key))

        def announce() -> None:
            log = logging.getLogger(__name__)
            served = ", ".join(model.name for model in models.all())
            line = f"Serving {served} at http://{f'[{host}]' if ':' in host else host}:{port}/v1"
            log.info("%s", line)
            if given["log_file"]:
                terminal.note(line)

        with closing(Models(names, flags.settings(given))) as models:
            app = create_app(models, options, system, api_key, max_queue, pictures)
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
