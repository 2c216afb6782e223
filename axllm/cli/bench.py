"""The `bench` command."""

import sys
from typing import Any

import click

from axllm.base.errors import InputError
from axllm.cli import flags
from axllm.cli.facts import describe_groups


@click.command()
@click.argument("model", type=flags.MODEL)
@click.option("--prompt-tokens", metavar="N,N", default="", help="Prompt lengths (32,128,512,1024).")
@click.option("--output-tokens", type=int, default=32, show_default=True, help="The reply's length.")
@click.option("--dataset", type=flags.FILE, help="Measure the requests in a batch file instead.")
@click.option("--runs", type=int, default=5, show_default=True)
@click.option("--warmup", type=int, default=1, show_default=True)
@click.option("--concurrency", type=int, default=1, show_default=True, help="How many clients send requests.")
@flags.parallel
@click.option("--trace", type=flags.FILE, help="Write one request's per-layer timeline, for Perfetto.")
@click.option("--plot", type=flags.FILE, help="Draw time to first token against prompt length.")
@flags.as_json
@flags.answering
def bench(model: str, prompt_tokens: str, as_json: bool, **given: Any) -> None:
    """Measure load time, first token, decode speed and memory."""
    import shlex

    from axllm.cli import terminal
    from axllm.cli.benchmark import Bench, Plan
    from axllm.cli.rows import RowFile

    lengths = prompt_tokens.replace(",", " ").split()
    if not all(map(str.isdecimal, lengths)):
        raise InputError(f"--prompt-tokens takes numbers, as in 128,512, not '{prompt_tokens}'.")
    given["output_tokens"] = given["max_tokens"] or given["output_tokens"]
    given["dataset"] = given["dataset"] and RowFile(given["dataset"], given["encoding"])
    plan = Plan(
        tuple(map(int, lengths)),
        *(given[key] for key in ("output_tokens", "runs", "warmup", "concurrency", "dataset", "trace", "plot")),
    )
    system, options, pictures = flags.system_prompt(given), flags.options(given), flags.pictures(given)
    if pictures and not plan.dataset and (plan.prompt_tokens or plan.plot or plan.concurrency > 1):
        raise InputError("--image measures one question, so it takes no --prompt-tokens, --plot or --concurrency.")
    if system is not None and not (plan.dataset or pictures):
        raise InputError("Prompts of fixed length are random tokens, so a system prompt needs --dataset or --image.")
    with flags.load(model, given, pictures) as llm, terminal.progress_bar("Measuring") as progress:
        report = Bench(llm, plan, options, system, pictures).run(
            shlex.join(["axllm", *sys.argv[1:]]), progress or (lambda done, total: None)
        )
    if as_json:
        terminal.print_json(report)
    else:
        _print_bench(report)


def _print_bench(report: dict[str, Any]) -> None:
    from axllm.cli import terminal

    device = f", device {report['peak_device_mib']} MiB" if report["peak_device_mib"] else ""
    facts = {
        "model": report["model"],
        "backend": f"{report['backend']} on {report['device']}",
        "chip family": report["chip"] or ("none" if report["backend"] == "sim" else "unknown"),
        "groups": describe_groups(report["groups"]),
        "versions": ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
        "command": report["command"],
        "load": f"{report['load_time']:.2f} s",
        "peak memory": f"host {report['peak_host_mib']} MiB{device}",
    }
    if report["concurrency"] > 1:
        facts["clients"] = f"{report['concurrency']}, with --parallel {report['parallel']}"
    terminal.print_table(("", ""), facts.items())
    columns = {  # heading: (metric, statistic, factor)
        "first token\nms": ("time_to_first_token", "median", 1000),
        "\np90": ("time_to_first_token", "p90", 1000),
        "stored\nms": ("stored_time_to_first_token", "median", 1000),
        "per token\nms": ("time_per_output_token", "median", 1000),
        "\np90 ": ("time_per_output_token", "p90", 1000),
        "prefill\ntokens/s": ("prefill_tokens_per_second", "median", 1),
        "decode\ntokens/s": ("decode_tokens_per_second", "median", 1),
        "host\nms": ("host_time", "median", 1000),
    }
    if any(result["totals"]["encoder_time"] for result in report["results"]):
        columns["encoder\nms"] = ("encoder_time", "median", 1000)
    rows = (
        [x["prompt_tokens"], x["output_tokens"]]
        + [f"{factor * x[metric][which]:.1f}" if metric in x else "" for metric, which, factor in columns.values()]
        for x in report["results"]
    )
    terminal.say("\n")
    terminal.print_table(("prompt\ntokens", "reply\ntokens", *columns), rows)
    if report["concurrency"] > 1:
        terminal.say("\n")
        terminal.print_table(
            ("prompt\ntokens", "queue\nms", "\np90", "all clients\ntokens/s"), map(_queue_row, report["results"])
        )


def _queue_row(result: dict[str, Any]) -> list[Any]:
    waits = [f"{1000 * result['queue_time'][which]:.1f}" for which in ("median", "p90")]
    return [result["prompt_tokens"], *waits, f"{result['total_tokens_per_second']:.1f}"]
