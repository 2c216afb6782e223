"""`axllm serve`."""

import logging
import os
from contextlib import ExitStack, closing, nullcontext
from typing import TYPE_CHECKING

import click

from axllm.base.errors import InputError, import_extra
from axllm.cli import terminal
from axllm.cli.flags import Flags

if TYPE_CHECKING:
    from axllm.server.models import Served

_OF_ONE_MODEL = ("lora", "tokenizer", "encoder")

log = logging.getLogger(__name__)


def serve(flags: Flags) -> None:
    if bool(flags.sources) == bool(flags.models):
        raise click.UsageError("Give either MODEL or --models FILE.", click.get_current_context())
    for module in ("starlette", "uvicorn", "prometheus_client"):
        import_extra(module, "serve", "axllm serve")
    from axllm.api.settings import Settings
    from axllm.server.app import create_app
    from axllm.server.guards import Access
    from axllm.server.models import Models
    from axllm.server.run import listen, serve_forever
    from axllm.server.service import Service

    host, api_key = flags.host, _api_key(flags.api_key)
    access = Access(host, flags.allow_host, flags.allow_origin, has_key=bool(api_key))
    if flags.wyoming_allow and flags.wyoming is None:
        raise InputError("--wyoming-allow needs --wyoming PORT.")
    with ExitStack() as held:
        socket, wyoming = held.enter_context(listen(host, flags.port)), None
        address = f"[{host}]" if ":" in host else host
        where = f"http://{address}:{socket.getsockname()[1]}/v1"
        if flags.wyoming is not None:
            import_extra("wyoming", "audio", "--wyoming")
            from axllm.server.wyoming import Listener

            if flags.wyoming == socket.getsockname()[1]:
                raise InputError("--wyoming needs a port of its own, such as 10300.")
            wyoming_socket = held.enter_context(listen(host, flags.wyoming, "--wyoming"))
            wyoming = Listener(wyoming_socket, flags.wyoming_allow, has_key=bool(api_key))
            where += f", and Wyoming at tcp://{address}:{wyoming_socket.getsockname()[1]}"
        held.enter_context(flags.log())
        parallel = Settings(**flags.settings()).parallel
        served = _from_file(flags) if flags.models else _from_arguments(flags)
        models = held.enter_context(closing(Models(served, parallel, flags.max_queue)))
        if models.take_speech:
            for module in ("av", "python_multipart"):
                import_extra(module, "audio", "Serving a speech model")
        elif wyoming:
            raise InputError("--wyoming needs a speech model. Serve one too, such as openai/whisper-tiny.")

        def announce() -> None:
            line = f"Serving {', '.join(model.name for model in models.served)} at {where}"
            log.info("%s", line)
            if flags.log_file:
                terminal.note(line)

        service = Service(models)
        app = create_app(service, api_key)
        with terminal.progress_bar("Loading") as progress:
            models.load_at_start(progress, every_one=bool(flags.models))
        serve_forever(app, access, socket, announce, wyoming.serving(service) if wyoming else nullcontext())


def _from_arguments(flags: Flags) -> list["Served"]:
    _check_shared(flags, len(flags.sources))
    return [_served(source, flags) for source in flags.sources]


def _from_file(flags: Flags) -> list["Served"]:
    import_extra("tomli", "serve", "--models")
    from axllm.cli.models_file import naming_table, read_models_file, with_own

    tables, models = read_models_file(flags.models, flags.encoding), []
    _check_shared(flags, len(tables))
    for name, own in tables.items():
        with naming_table(flags.models, name):
            served = _served(own["model"], with_own(flags, own), name)
            served.refuse_unused(own.keys() - {"model"})
        models.append(served)
    return models


def _check_shared(flags: Flags, model_count: int) -> None:
    for name in _OF_ONE_MODEL:
        if getattr(flags, name) and model_count > 1:
            raise InputError(f"--{name} belongs to one model. Put it in that model's table in --models FILE.")


def _served(source: str, flags: Flags, name: str | None = None) -> "Served":
    from axllm.server.models import Served

    if not all("=" in item for item in flags.lora):
        raise InputError("--lora takes NAME=FOLDER.")
    flags.adapters = dict(item.split("=", 1) for item in flags.lora) or None
    prompting = flags.prompting()
    served = Served(source, flags.settings(), name, prompting.options, prompting.system, prompting.pictures)
    if served.kind == "speech":
        served.refuse_unused(flag for flag in _OF_ONE_MODEL if getattr(flags, flag))
    return served


def _api_key(flag: str | None) -> str | None:
    """Not left to click, which takes an empty variable for an unset one, and would let everybody in."""
    source, key = ("AXLLM_API_KEY", os.environ.get("AXLLM_API_KEY")) if flag is None else ("--api-key", flag)
    if key is None:
        return None
    if not key.strip():
        raise InputError(f"{source} is empty. Give it a key, or leave it out to serve without one.")
    return key.strip()  # a header cannot end in the line break that a key's file does
