"""The commands about a model: inspect and doctor."""

from typing import Any

import click

from axllm.base.errors import InputError
from axllm.cli import flags
from axllm.cli.facts import describe_groups, describe_value


@click.command()
@click.argument("model", type=flags.MODEL)
@flags.as_json
@flags.loading
def inspect(model: str, as_json: bool, **given: Any) -> None:
    """Describe a model: files, tokenizer, groups, limits and memory."""
    from axllm.api.settings import Settings
    from axllm.cli import terminal
    from axllm.cli.describe import inspect_model

    terminal.show_messages()
    with terminal.progress_bar("Loading") as progress:
        facts = inspect_model(model, Settings(**flags.settings(given | {"skip_check": True, "progress": progress})))
    if as_json:
        terminal.print_json(facts)
    else:
        terminal.print_table(("", ""), (_row(key, value) for key, value in facts.items()))


def _row(key: str, value: Any) -> tuple[str, str]:
    label = key.replace("_", " ").replace(" mib", " (MiB)")
    return label, describe_groups(value) if key == "groups" else describe_value(value)


@click.command()
@click.argument("model", type=flags.MODEL, required=False)
@click.option("--reference", metavar="CHECKPOINT", help="Compare each compiled layer with this checkpoint.")
@flags.as_json
@flags.loading
def doctor(model: str | None, reference: str | None, as_json: bool, **given: Any) -> int:
    """Test the driver, and MODEL on it. Send us this report when something is wrong."""
    from dataclasses import asdict

    from axllm.api.settings import Settings
    from axllm.cli import terminal
    from axllm.cli.doctor import examine, verdict

    if reference and not model:
        raise InputError("--reference needs a compiled MODEL to compare.")
    terminal.show_messages()
    findings = []
    for finding in examine(model, Settings(**flags.settings(given)), reference):
        findings.append(finding)
        if not as_json:
            terminal.say(f"{finding.status:8}{finding.check:26}{' '.join(finding.detail.splitlines())}\n")
    good = all(finding.status != "FAILED" for finding in findings)
    if as_json:
        checks = [asdict(finding) for finding in findings]
        terminal.print_json({"ok": good, "verdict": verdict(findings), "checks": checks})
    else:
        terminal.say(f"\n{verdict(findings)}\n")
    return int(not good)
