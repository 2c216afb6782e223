"""generate, batch, inspect and bench, as a user runs them."""

import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest

from axllm import DeviceError, InputError
from axllm.base.files import read_prompt
from axllm.cli.batch import Batch
from axllm.cli.flags import Prompting
from axllm.runtime.runner import Runner
from tests.support import ENCODINGS, axllm, user


@pytest.mark.parametrize(("command", "unneeded"), [("--help", {"logging"}), ("list", set())])
def test_help_and_list_import_nothing_heavy(command, unneeded):
    code = f"import sys, axllm.cli; assert axllm.cli.run(['{command}']) == 0; print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"HF_HOME": "hf"}, text=True)
    assert set(output.splitlines()[-1].split()) & {"numpy", "rich", "tokenizers", *unneeded} == set()


def test_generate(checkpoint, load):
    expected = load(checkpoint).chat([{"role": "system", "content": "red"}, *user("你好")], max_tokens=5)
    reply = json.loads(axllm("generate", checkpoint, "你好", "--system", "red", "--max-tokens", 5, "--json").stdout)
    assert (reply["token_ids"], reply["usage"]["completion_tokens"]) == (expected.token_ids, 5)
    assert reply["stats"]["prefill_passes"] == 1
    Path("schema.json").write_bytes(ENCODINGS["utf-16"]('{"const": "开"}'))
    done = axllm(
        "generate", checkpoint, "-", "--raw", "--json-schema", "schema.json", "-n2", "--top-k=5", stdin="Hello"
    )
    assert (done.stdout, done.stderr) == ('"开"\n"开"\n', "")


def test_a_log_that_cannot_be_written_gets_one_warning(checkpoint):
    Path("log").write_text("x" * (1 << 20))
    no_room = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))"
    done = axllm("chat", checkpoint, "--max-tokens", 1, "--log-file", "log", stdin="a\nb\nc\n", before=no_room)
    assert (done.stderr.count("The log cannot be written"), done.stderr.count("first token")) == (1, 3)


def test_generate_refuses_an_empty_pipe():
    assert "Standard input is empty" in axllm("generate", "nowhere", "-", stdin="\n", status=1).stderr


def test_inline_json_is_not_taken_for_a_path(checkpoint):
    tools = [{"name": "open", "parameters": {"const": {"url": "https://example.com/./a"}}}]
    done = axllm("generate", checkpoint, "Hi", "--tools", json.dumps(tools), "--tool-choice", "required")
    assert json.loads(done.stdout)["arguments"] == {"url": "https://example.com/./a"}


@pytest.mark.parametrize(
    "arguments",
    [
        ["batch", "in.jsonl", "-o", "out", "--adapter", "typo"],
        ["serve", "--port", 0, "--adapter", "typo"],
        ["serve", "--port", 0, "--lora", "a=typo"],
    ],
)
def test_a_bad_adapter_fails_at_the_start_and_not_in_every_request(checkpoint, arguments):
    Path("in.jsonl").write_text('{"prompt": "Hi"}')
    assert "typo" in axllm(arguments[0], checkpoint, *arguments[1:], status=1).stderr
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "nowhere", "Hi"], "No model 'nowhere'"),
        (["generate", "m", "Hi", "--temperature", "nan"], "temperature"),
        (["generate", "m", "Hi", "--top-k", "many"], "--top-k"),
        (["generate", "m", "Hi", "--json-schema", "{"], "--json-schema"),
        (["chat", "m", "--system-file", "missing.txt"], "missing.txt"),
        (["bench", "m", "--runs", "0"], "--runs"),
        (["bench", "m", "--concurrency", "0"], "--concurrency"),
        (["serve", "m", "--port", "0", "--parallel", "0"], "parallel"),
        (["bench", "m", "--system", "red"], "--dataset"),
        (["batch", "m", "in", "-o", "out", "--raw", "--system", "red"], "--raw"),
        (["pull", "not a repository"], "hub id"),
    ],
)
def test_a_mistake_gets_one_line(arguments, cause):
    done = axllm(*arguments, status=2 if {"many", "--runs", "--concurrency"} & set(arguments) else 1)
    assert (done.stdout, len(done.stderr.splitlines()), cause in done.stderr) == ("", 1, True)


@pytest.mark.parametrize(("module", "arguments"), [("starlette", ["serve"]), ("numba", ["chat", "--weights", "s8"])])
def test_a_missing_extra_is_named_with_its_packages(checkpoint, module, arguments):
    code = f"import sys; sys.modules['{module}'] = None; import axllm.cli; axllm.cli.main()"
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments, checkpoint], input="Hi\n", capture_output=True, text=True
    )
    assert done.returncode == 1
    assert f"{shlex.quote(sys.executable)} -m pip install {module}" in done.stderr


ROWS = [
    json.dumps({"id": "第一", "prompt": "你好", "label": "copied"}, ensure_ascii=False),
    "{broken",
    json.dumps({"messages": user("Hello"), "max_tokens": 2, "n": 2}),
    json.dumps({"prompt": "x" * 300}),
    json.dumps({"prompt": "Hello", "max_tokens": 0}),
    json.dumps({"prompt": "最后\u2028\ud800"}),
    json.dumps({"prompt": "最后", "options": {"max_tokens": 1}}, ensure_ascii=False),
]


def run_batch(llm, source="in.jsonl", target="out.jsonl"):
    llm.reset()
    ran = list(
        Batch(Path(source), Path(target), False).run(llm.engine, Prompting({"max_tokens": 3, "logit_bias": {120: 100}}))
    )
    return ran, [json.loads(line) for line in Path(target).read_bytes().splitlines()]


def outcomes(records):
    return [(x["id"], x.get("predict"), "error" in x) for x in records]


def test_batch_records_bad_rows_and_resumes_wherever_it_was_cut(sim):
    Path("in.jsonl").write_text("\n".join(ROWS) + "\n", "utf-8")
    records, whole = run_batch(sim)[1], Path("out.jsonl").read_bytes()
    assert [x.get("predict") or x["line"] for x in records] == ["xxx", 2, "xx", 4, 5, 6, "x"]
    assert "max_tokens" in records[4]["error"]
    assert (len(records[2]["choices"]), records[2]["usage"]["completion_tokens"]) == (2, 4)
    assert '"id": "第一", "prompt": "你好"'.encode() in whole
    for cut in [*range(0, len(whole), 37), whole.rindex("后".encode()) + 1, len(whole) - 1, len(whole)]:
        Path("out.jsonl").write_bytes(whole[:cut])
        ran, resumed = run_batch(sim)
        assert (outcomes(resumed), len(ran)) == (outcomes(records), 7 - whole[:cut].count(b"\n"))


@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
def test_batch_files_however_they_are_saved(sim, encode):
    Path("clean.jsonl").write_text("\n".join(ROWS) + "\n", "utf-8")
    Path("in.jsonl").write_bytes(encode("\n\n".join(ROWS) + "\n"))
    assert outcomes(run_batch(sim)[1]) == outcomes(run_batch(sim, "clean.jsonl", "expected.jsonl")[1])


def test_files_that_are_something_else_are_refused():
    Path("prompt.txt").write_text("A stray\0 NUL")
    with pytest.raises(InputError, match="not UTF-8"):
        read_prompt(Path("prompt.txt"))
    Path("prompt.txt").write_text("你是渡口售票亭的助手。\n", "utf-16-le")
    with pytest.raises(InputError, match="--encoding"):
        read_prompt(Path("prompt.txt"))
    assert read_prompt(Path("prompt.txt"), "utf-16-le") == "你是渡口售票亭的助手。"


def test_batch_never_overwrites_its_input_or_a_strangers_file(sim):
    Path("in.jsonl").write_text(ROWS[2])
    Path("link.jsonl").symlink_to("in.jsonl")
    Path("notes.txt").write_text("precious")
    for target in ("in.jsonl", "link.jsonl", "notes.txt"):
        with pytest.raises(InputError, match=target):
            run_batch(sim, target=target)
    assert (Path("in.jsonl").read_text(), Path("notes.txt").read_text()) == (ROWS[2], "precious")


@pytest.mark.parametrize("edit", [{"system": "blue"}, {"system": None}, {"max_tokens": 2}, {"seed": None}])
def test_batch_does_not_resume_over_a_row_that_was_edited(sim, edit):
    row = {"prompt": "Hello", "system": "red", "seed": 1}
    Path("in.jsonl").write_text(json.dumps(row))
    run_batch(sim)
    Path("in.jsonl").write_text(json.dumps(row | edit))
    with pytest.raises(InputError, match="line 1 is not from"):
        run_batch(sim)


def test_null_in_a_row_is_absent_and_openais_fields_are_not_ignored(sim):
    given = [{"max_tokens": 2.0}, {"system": None, "max_tokens": None, "messages": None}, {"response_format": {}}]
    Path("in.jsonl").write_text("\n".join(json.dumps({"prompt": "Hello"} | row) for row in given))
    list(Batch(Path("in.jsonl"), Path("out.jsonl"), False).run(sim.engine, Prompting({"max_tokens": 2}, "red")))
    plain, nulls, foreign = map(json.loads, Path("out.jsonl").read_bytes().splitlines())
    assert [x["usage"] | {"cached_tokens": 0} for x in (plain, nulls)] == [plain["usage"]] * 2
    assert "response_format" in foreign["error"]


def test_two_batches_on_one_output(sim):
    Path("in.jsonl").write_text('{"prompt": "Hello"}\n' * 3)
    first, second, late = (
        Batch(Path("in.jsonl"), Path("out.jsonl"), False).run(sim.engine, Prompting({"max_tokens": 1}))
        for _ in range(3)
    )
    next(first)
    with pytest.raises(InputError, match="Another batch"):
        next(second)
    assert (list(first), list(late), len(Path("out.jsonl").read_bytes().splitlines())) == ([2, 3], [], 3)


def test_rows_in_flight_keep_their_order_and_their_own_answers(load, checkpoint):
    lengths = [30 if place % 7 == 0 else 1 + place % 3 for place in range(40)]  # later rows often end first
    letters = [chr(97 + place % 26) for place in range(40)]
    lines = [
        json.dumps({"prompt": f"Row {place}", "max_tokens": length, "logit_bias": {ord(letter): 100}})
        for place, (letter, length) in enumerate(zip(letters, lengths, strict=True))
    ]
    Path("in.jsonl").write_text("\n".join(lines))
    ran, records = run_batch(load(checkpoint, parallel=4))
    assert ran == list(range(1, 41))
    assert outcomes(records) == [(place, letters[place] * lengths[place], False) for place in range(40)]


def test_a_batch_reads_a_bounded_window_ahead_and_cancels_it_when_it_stops(load, checkpoint, monkeypatch):
    engine = load(checkpoint, parallel=2).engine
    streams, submit = [], engine.submit

    def record(*arguments):
        streams.append(submit(*arguments))
        return streams[-1]

    monkeypatch.setattr(engine, "submit", record)
    Path("in.jsonl").write_text('{"prompt": "Hi", "max_tokens": 1}\n' * 3 + '{"prompt": "Hi"}\n' * 100)
    options = {"max_tokens": 2000, "logit_bias": {120: 100}, "speculate": False}
    running = Batch(Path("in.jsonl"), Path("out.jsonl"), False).run(engine, Prompting(options))
    assert [(next(running), len(streams)) for _ in range(3)] == [(1, 8), (2, 9), (3, 10)]
    running.close()
    assert streams[-1].result().finish_reason == "cancelled"
    assert len(Path("out.jsonl").read_bytes().splitlines()) == 3


def test_a_device_error_stops_a_batch_and_the_command_resumes_it(card, load, compiled):
    short, long = {"prompt": "Hello"}, {"prompt": "Hello", "max_tokens": 30, "speculate": False}
    Path("in.jsonl").write_text("\n".join(map(json.dumps, (short, long, short))))
    llm = load(compiled, parallel=1)
    card.fail(card.execute, 80)  # in the second row, whichever passes read the first
    with pytest.raises(DeviceError):
        run_batch(llm)
    done = axllm("batch", compiled, "in.jsonl", "-o", "out.jsonl", "--max-tokens", 3, "--logit-bias", '{"120": 100}')
    assert "Resuming after 1 of 3" in done.stderr
    assert [json.loads(line)["id"] for line in Path("out.jsonl").read_text().splitlines()] == [0, 1, 2]


def test_inspect_with_and_without_a_driver(use_driver, compiled):
    blind = json.loads(axllm("inspect", compiled, "--json").stdout)
    assert (blind["layers"], blind["tokenizer"]["tokens"], "no driver" in blind["not_loaded"]) == (3, 335, True)
    use_driver("card")
    facts = json.loads(axllm("inspect", compiled, "--json").stdout)
    assert (facts["context_limit"], facts["prefill_limit"], facts["memory_mib"]["kv_cache"]) == (255, 144, 0.1)
    assert "3 layers: decode on 255; 16 rows on 0, 16, 64, 128" in axllm("inspect", compiled).stdout


def test_bench(card, compiled, monkeypatch):
    arguments = ["bench", compiled, "--prompt-tokens", "32,128", "--output-tokens", 4, "--runs", 2, "--min-tokens", 2]
    monkeypatch.setattr("axllm.device.stack.Stack.chunk_cost", (1.5, 0))
    done = axllm(*arguments, "--json", "--trace", "trace.json", "--plot", "plot.png")
    report = json.loads(done.stdout)
    short, long = report["results"]
    assert (short["totals"]["prefill_passes"], long["totals"]["decode_passes"], long["totals"]["cached_tokens"]) == (
        4,
        6,
        0,
    )
    assert (report["device"], report["command"][:11], long["stored_tokens"]) == ("card 0", "axllm bench", 112)
    assert report["chip"] == "ax650"
    names = [event["name"] for event in json.loads(Path("trace.json").read_text())["traceEvents"]]
    assert names == ["layer 0", "layer 1", "layer 2"] + ["layer 0", "layer 1", "layer 2", "post model"] * 4
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")
    assert not any(Path("kv").iterdir())
    Path("set.jsonl").write_text('{"prompt": "Hello"}\n{"prompt": "red", "max_tokens": 2}\n')
    assert "first token" in axllm("bench", compiled, "--dataset", "set.jsonl").stdout
    assert "do not fit" in axllm("bench", compiled, "--prompt-tokens", 250, status=1).stderr


def test_bench_with_several_clients(card, compiled, monkeypatch):
    post = Runner.post
    monkeypatch.setattr(Runner, "post", lambda *given: time.sleep(0.01) or post(*given))
    arguments = ["bench", compiled, "--output-tokens", 4, "--concurrency", 3, "--parallel", 1]
    report = json.loads(axllm(*arguments, "--prompt-tokens", 32, "--runs", 2, "--json").stdout)
    (result,) = report["results"]
    totals = result["totals"]
    assert (report["concurrency"], report["parallel"]) == (3, 1)
    assert (totals["completion_tokens"], totals["prompt_tokens"], totals["cached_tokens"]) == (24, 192, 0)
    # One after the other, the last request of a run waits for the four tokens of each of two.
    assert result["queue_time"]["p99"] > 0.08
    assert result["total_tokens_per_second"] == pytest.approx(24 / result["wall_time"])
    assert result["wall_time"] > totals["device_time"]
    Path("set.jsonl").write_text('{"prompt": "Hello"}\n' * 5)
    assert "queue" in axllm(*arguments, "--dataset", "set.jsonl").stdout
    Path("set.jsonl").write_text('{"prompt": "Hello"}\n' * 5 + "{}")
    assert "Line 6" in axllm(*arguments, "--dataset", "set.jsonl", status=1).stderr
