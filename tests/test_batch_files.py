"""Batch files as people and their programs save them, and resuming after something has changed."""

import csv
import io
import json
import os
import shutil
import subprocess
import tracemalloc
from pathlib import Path

import pytest

from axllm import InputError
from axllm.files import read_prompt, read_stdin, stdin_lines
from axllm.jobs import embed, row_files
from axllm.jobs.batch import Batch
from axllm.jobs.row_files import RowFile
from tests import tiny
from tests.support import COMMAND, user

REQUESTS = [
    {"id": "007", "prompt": 'a, b; "c"\t[d] | e\n{f}', "temperature": 0.5, "ignore_eos": True, "stop": "1"},
    {"id": "b", "prompt": "12", "max_tokens": 2, "stop": ["x", "y"], "Notes": "你好"},
    {"id": "c", "messages": user("Hello")},
]
CELLS = [
    ["ID", "PROMPT ", "Temperature", "Max tokens", "ignore-eos", "Stop", "Messages", "Notes"],
    ["007", REQUESTS[0]["prompt"], "0,5", "", "TRUE", "1", "", ""],
    [""] * 8,
    ["b", "12", "", "2.0", "", '["x", "y"]', "", "你好"],
    ["c", "", "", "", "", "", json.dumps(user("Hello"))],
]


def table(separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(CELLS)
    return text.getvalue()


def read(content, name="in.txt", encoding=None):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row.problem or row.fields for row in RowFile(Path(name), encoding).rows()]


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(map(json.dumps, REQUESTS)),
        json.dumps(REQUESTS),
        "\n" + json.dumps(REQUESTS, indent=2, ensure_ascii=False),
        "\n".join(json.dumps(request, indent=2) for request in REQUESTS),
        *map(table, ",;\t|"),
        "sep=;\nQuestions for March\n\n" + table(";"),
    ],
)
def test_every_form_gives_the_same_requests(text):
    assert read(text) == read(text.replace("\n", "\r\n").encode("utf-16")) == REQUESTS


def test_an_array_is_read_across_any_chunk_edge(monkeypatch):
    for chunk in range(1, 60):
        monkeypatch.setattr(row_files, "_CHUNK", chunk)
        assert read(json.dumps(REQUESTS, indent=1)) == REQUESTS


def test_an_array_is_not_held_in_memory():
    Path("in.json").write_text(json.dumps([{"prompt": "x" * 4000}] * 2000))
    tracemalloc.start()
    count = sum(1 for _ in RowFile(Path("in.json")).rows())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak < Path("in.json").stat().st_size / 4) == (2000, True)


def test_no_cell_is_dropped_or_guessed():
    assert read('Prompt\nHello, you\n"Yes, me"\n') == [{"prompt": "Hello, you"}, {"prompt": "Yes, me"}]
    assert read("id,prompt\n1,  indented\n")[0]["prompt"] == "  indented"
    assert read('id, prompt\n1, "a, b"\n')[0]["prompt"] == "a, b"
    assert "more cells" in read("id,prompt\n1,Hello, you\n")[0]
    assert read("prompt;max_tokens\nHi;1.000\n")[0]["max_tokens"] == "1.000"
    assert read("prompt,Response format\nHi,json\n")[0]["response_format"] == "json"
    assert read('[1, 2]\n{"prompt": "Hi"}\n') == ["The line is not a JSON object.", {"prompt": "Hi"}]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("in.json", '[{"prompt": "a"},\n{"prompt": "b"}', "cut short"),
        ("in.json", '[{"prompt": "a"},\n{"prompt":\n b}]', "line 3: not valid JSON"),
        ("in.json", '[{"prompt": "a"}]\n[{"prompt": "b"}]', "line 2: there is more text"),
        ("in.json", "[" * 5000, "not valid JSON"),
        ("in.xlsx", "PK", "save it as CSV"),
        ("in.csv", "question,answer\na,b\n", "column named 'prompt' or 'messages'"),
        ("in.csv", "prompt,Prompt\na,b\n", "2 columns named 'prompt'"),
        ("in.csv", 'id,prompt\n1,"open\n2,lost\n', "line 2: not valid CSV"),
    ],
)
def test_a_broken_file_names_its_cause(name, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text, name)


@pytest.mark.parametrize(
    ("encoding", "words"), [("gb18030", ["为什么", "谢谢", "你好吗"]), ("cp1252", ["a", "b", "5 €"])]
)
def test_the_encoding_is_judged_for_the_whole_file(encoding, words, monkeypatch):
    content = "\n".join(["prompt", *words]).encode(encoding)
    with pytest.raises(InputError, match=r"line 4.*--encoding gb18030"):
        read(content)
    assert read(content, encoding=encoding) == [{"prompt": word} for word in words]
    for named in (None, encoding):
        with open("in.txt") as file:
            monkeypatch.setattr("sys.stdin", file)
            if named:
                assert list(stdin_lines(named))[1:] == words
            else:
                with pytest.raises(InputError, match="--encoding"):
                    next(stdin_lines(None))
    with pytest.raises(InputError, match="--encoding"):
        read_prompt(Path("in.txt"))
    Path("utf8.txt").write_text("\n".join(["prompt", *words]), "utf-8")
    assert read_prompt(Path("in.txt"), encoding) == read_prompt(Path("utf8.txt"), encoding)


def test_a_prompt_in_another_encoding_is_read_whole_from_a_pipe():
    text, (reader, writer) = "a" * 9000 + "你好吗", os.pipe()
    with open(reader), open(writer, "wb") as pipe:
        pipe.write(text.encode("gbk"))
        pipe.close()
        assert read_prompt(Path(f"/dev/fd/{reader}"), "gbk") == text


def test_a_prompt_from_standard_input_follows_the_rules_for_files(monkeypatch):
    def from_stdin(content):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(content))))
        return read_stdin(None)

    assert from_stdin("你好\r\n吗".encode("utf-16")) == "你好\n吗"
    with pytest.raises(InputError, match="8 MiB"):
        from_stdin(b"y\n" * (5 << 20))


def run(llm, system=None, resume_anyway=False, settings=None, encoding=None, **options):
    job = Batch(Path("in.jsonl"), Path("out.jsonl"), False, encoding, resume_anyway)
    list(job.run(llm, {"max_tokens": 1} | options, system, False, settings=settings))
    return [json.loads(line) for line in Path("out.jsonl").read_bytes().splitlines()]


def test_keys_that_are_ignored_get_one_warning_each(sim, caplog):
    row = {"prompt": "Hi", "speed": 3, "System": "red", "image": "n/a", "label": "x"}
    Path("in.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    assert [list(line) for line in run(sim)] == [["id", "prompt", "predict", "finish_reason", "usage"]] * 2
    assert [record.args[1:] for record in caplog.records] == [("speed", "seed"), ("System", "system"), ("image",)]


def test_an_empty_input_gives_an_empty_output_and_a_warning(sim, caplog):
    Path("in.jsonl").touch()
    assert (run(sim), caplog.messages) == ([], ["in.jsonl has no requests."])


def test_resuming_notices_another_model_or_other_flags(load, checkpoint, compiled, card):
    llm = load(checkpoint)
    Path("in.jsonl").write_text('{"prompt": "Hi"}\n')
    first = run(llm)
    Path("in.jsonl").write_text('{"prompt": "Hi"}\n' * 2)
    tiny.write_adapter("polite", 1)
    for model, changes, cause in (
        (llm, {"max_tokens": 2}, r"--max-tokens \(1\)"),
        (llm, {"system": "red"}, "system prompt"),
        (llm, {"adapter": "polite"}, "--adapter"),
        (llm, {"settings": {"date": "2020-01-01"}}, "--date"),
        (load(compiled), {}, "model"),
    ):
        with pytest.raises(InputError, match=f"begun with another .*{cause}"):
            run(model, **changes)
    moved = load(shutil.copytree(checkpoint, "moved"))
    assert run(moved, speculate=False, settings={"parallel": 2})[:1] == first
    Path("in.jsonl").write_text('{"prompt": "Hi"}\n' * 3)
    assert [x["usage"]["completion_tokens"] for x in run(llm, resume_anyway=True, max_tokens=2)] == [1, 1, 2]


def test_a_released_output_with_an_image_column_and_a_look_alike_key_resumes(sim):
    rows = [
        {"prompt": "a", "image": "n/a", "thinking_budget": 3},
        {"prompt": "b", "speed": 3, "seed": 1},
        {"prompt": "c"},
    ]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    old = [
        {"id": 0, "prompt": "a", "predict": "x", "finish_reason": "length"},
        {"id": 1, "prompt": "b", "options": {"speed": 3, "seed": 1}, "error": "Line 2: Unknown option.", "line": 2},
    ]
    Path("out.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in old))
    *kept, last = run(sim)
    assert (kept, last["prompt"], "predict" in last) == (old, "c", True)


def released_output(*prompts):
    """As the first release wrote it. None stands for a row that was not UTF-8."""
    refusal = "The line is not UTF-8 text. Save the file as UTF-8."
    lines = [
        {"id": place, "prompt": prompt, "predict": "x", "finish_reason": "length"}
        if prompt
        else {"id": place, "error": f"Line {place + 1}: {refusal}", "line": place + 1}
        for place, prompt in enumerate(prompts)
    ]
    Path("out.jsonl").write_text("".join(f"{json.dumps(line, ensure_ascii=False)}\n" for line in lines), "utf-8")
    return lines


def write_prompts(prompts, encoding):
    text = "".join(f'{{"prompt": "{prompt}"}}\n' for prompt in prompts)
    Path("in.jsonl").write_bytes(text.encode(encoding, "surrogateescape"))


@pytest.mark.parametrize(
    ("encoding", "prompts", "released", "misread"),
    [
        ("gb18030", ["你好吗", "为什么", "Hi", "谢谢"], [None, "Ϊʲô", "Hi"], 2),
        ("windows-1252", ["Hi", "café", "5 €"], ["Hi", None], 1),
        (None, ["你好", "repaired", "谢谢"], ["你好", None], 1),
    ],
)
def test_a_released_output_of_an_input_that_was_not_utf8_resumes(sim, caplog, encoding, prompts, released, misread):
    write_prompts(prompts, encoding or "utf-8")
    old = released_output(*released)
    *kept, last = run(sim, encoding=encoding)
    assert (kept, last["prompt"], "predict" in last) == (old, prompts[-1], True)
    assert f"could not read {misread} of the finished rows" in caplog.text
    released_output("another file's")
    with pytest.raises(InputError, match="line 1 is not from"):
        run(sim, encoding=encoding)


def test_stray_bytes_fail_only_their_rows_when_a_released_output_resumes(sim):
    write_prompts(["你好", "a\udcff", "b\udcff", "谢谢"], "utf-8")
    with pytest.raises(InputError, match="line 2"):
        run(sim, encoding="utf-8")
    expected = released_output("你好", None, None)
    released_output("你好", None)
    with pytest.raises(InputError, match="resume with --encoding utf-8"):
        run(sim)
    *kept, last = run(sim, encoding="utf-8")
    assert (kept, last["prompt"], "predict" in last) == (expected, "谢谢", True)


def test_a_tables_other_columns_are_not_taken_for_options_by_embed():
    Path("in.csv").write_text("ID,Text,N,Max tokens,System\n1,true,007,2,a\n")
    (row,) = RowFile(Path("in.csv")).rows(embed.COLUMNS)
    assert row.fields == {"id": "1", "text": "true", "N": "007", "Max tokens": "2", "System": "a"}


def test_a_piped_batch_in_which_no_row_succeeds(checkpoint):
    command = [*COMMAND, "batch", checkpoint, "-", "-o", "out.jsonl", "--encoding", "gbk"]
    done = subprocess.run(command, input="prompt;top_p\n谢谢;7\n".encode("gbk"), capture_output=True)
    assert (done.returncode, b"No row succeeded. Line 2: top_p" in done.stderr) == (1, True)
    assert json.loads(Path("out.jsonl").read_bytes())["prompt"] == "谢谢"
