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
from axllm.base.files import read_prompt, read_stdin, stdin_lines
from axllm.base.messages import Message
from axllm.cli import embed
from axllm.cli import rows as row_files
from axllm.cli.batch import Batch
from axllm.cli.chat import load_chat, save_chat
from axllm.cli.flags import Prompting
from axllm.cli.rows import RowFile
from tests.support import COMMAND, ROOT, axllm, tiny, user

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


@pytest.mark.parametrize(
    "text",
    [
        "Hello\nWorld\nText\nBye\n",
        "1,Hello\n2,World\n3,Text\n4,Bye\n",
        "1;a\n;\n3;text\n4;b",
        "Hello\nWorld\nText, please\nBye",
    ],
)
def test_rows_are_not_taken_for_a_title(text):
    Path("in.csv").write_text(text)
    with pytest.raises(InputError, match=r"line 3 looks like the header.*names the columns"):
        list(RowFile(Path("in.csv")).rows(embed.COLUMNS))


@pytest.mark.parametrize(
    "text",
    [
        "March\n\nprompt\nHi",
        "sep=,\nprompt\nHi",
        "March,\nprompt,n\nHi,",
        "March\nBy,Ann\n,\nprompt,x\nHi,",
        "a,b\nid,prompt\n,Hi",
    ],
)
def test_a_title_is_skipped(text):
    assert read(text) == [{"prompt": "Hi"}]


def test_no_cell_is_dropped_or_guessed():
    assert read('Prompt\nHello, you\n"Yes, me"\n') == [{"prompt": "Hello, you"}, {"prompt": "Yes, me"}]
    assert read("id,prompt\n1,  indented\n")[0]["prompt"] == "  indented"
    assert read('id, prompt\n1, "a, b"\n')[0]["prompt"] == "a, b"
    assert read(",prompt,\n7,Hi,note\n") == [{"column 1": "7", "prompt": "Hi", "column 3": "note"}]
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
        ("in.txt", "你好\n".encode("utf-16-le"), "line 2 has a zero byte.*--encoding"),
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
    assert read_prompt(Path("in.txt"), encoding).split("\n")[1:] == words


def test_the_named_encoding_is_the_encoding():
    Path("system.txt").write_bytes("谢谢".encode("gb18030"))  # these bytes are valid UTF-8 too
    assert read_prompt(Path("system.txt"), "gb18030") == "谢谢"
    Path("chat.json").write_bytes(json.dumps(user("谢谢"), ensure_ascii=False).encode("gb18030"))
    assert load_chat(Path("chat.json"), "gb18030") == [Message("user", "谢谢")]
    save_chat(Path("chat.json"), [Message("user", "谢谢")])
    assert load_chat(Path("chat.json"), "gb18030") == [Message("user", "谢谢")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "gb18030"])
def test_a_byte_order_mark_is_no_part_of_the_text(encoding):
    assert read("\ufeffprompt\n谢谢".encode(encoding), encoding=encoding) == [{"prompt": "谢谢"}]
    assert read_prompt(Path("in.txt"), encoding) == "prompt\n谢谢"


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
        from_stdin((b"y" * 1023 + b"\n") * (10 << 10))


def run(llm, system=None, resume_anyway=False, settings=None, encoding=None, **options):
    job = Batch(Path("in.jsonl"), Path("out.jsonl"), False, encoding, resume_anyway)
    list(job.run(llm.engine, Prompting({"max_tokens": 1} | options, system), settings=settings))
    lines = Path("out.jsonl").read_bytes().splitlines()
    return [json.loads(line, parse_constant=lambda word: pytest.fail(f"{word} is not JSON")) for line in lines]


def write_rows(*rows):
    Path("in.jsonl").write_text("".join(f"{json.dumps({'prompt': 'Hi'} | row)}\n" for row in rows))


def test_an_option_counts_however_it_is_spelled(sim):
    keys = ["max_token", "maxTokens", "Max tokens", "MAX-TOKENS"]
    write_rows(*({key: 3} for key in keys), {"max_tokens": "3"}, {"Options": {"maxToken": " 3"}})
    lines = run(sim, ignore_eos=True)
    assert [(x["options"], x["usage"]["completion_tokens"]) for x in lines] == [({"max_tokens": 3}, 3)] * 6


def test_a_cell_is_read_by_the_option_that_its_column_means():
    read('Prompt;Stops;topP;Seed\nHi;["a"];\uff10,\uff15;1\xa0200\n')
    assert next(RowFile(Path("in.txt")).rows()).sorted_keys().options == {"stop": ["a"], "top_p": 0.5, "seed": 1200}


def test_a_row_that_cannot_be_honoured_fails(sim):
    write_rows({"image": "cat.jpg"}, {"max_tokens": 2, "maxTokens": 3}, {"max_tokens": "few"}, {"images": []})
    picture, twice, word, good = run(sim)
    assert ("takes no images" in picture["error"], picture["image"]) == (True, "cat.jpg")
    assert ("twice" in twice["error"], "'few'" in word["error"], "predict" in good) == (True, True, True)


def test_the_users_own_keys_are_copied(sim):
    own = {"speed": 3, "message": None, "input_error": "a"}
    write_rows(own | {"error": "b", "choices": ["c"], "System": "red"})
    (line,) = run(sim)
    assert line.items() >= (own | {"input_input_error": "b", "input_choices": ["c"], "system": "red"}).items()
    assert line.keys().isdisjoint({"error", "choices"})
    assert run(sim) == [line]


def test_nan_is_absent_and_every_line_is_json(sim):
    nan, infinity = float("nan"), float("inf")
    write_rows({"id": nan, "system": nan, "top_p": nan, "score": [nan]}, {"logit_bias": {"5": -infinity}})
    lines = run(sim)
    assert (lines[0]["id"], lines[0]["score"], ["predict" in line for line in lines]) == (0, [None], [True, True])
    assert run(sim) == lines


def test_an_empty_input_gives_an_empty_output(sim):
    write_rows()
    assert run(sim) == []


def test_an_output_without_its_record_resumes_only_when_asked(sim):
    write_rows({})
    first = run(sim)
    write_rows({}, {})
    for spoil in (Path.unlink, Path.touch):
        spoil(Path(".out.jsonl.axllm"))
        with pytest.raises(InputError, match="--resume-anyway"):
            run(sim)
    assert run(sim, resume_anyway=True)[:-1] == first


def test_a_record_that_cannot_be_written_stops_the_batch_and_keeps_the_output(sim):
    write_rows({})
    Path("out.jsonl").write_text("old")
    Path(".out.jsonl.axllm").mkdir()
    with pytest.raises(OSError, match=r"out\.jsonl\.axllm"):
        list(Batch(Path("in.jsonl"), Path("out.jsonl"), True).run(sim.engine, Prompting({"max_tokens": 1})))
    assert Path("out.jsonl").read_text() == "old"


def test_a_full_disk_names_the_output(sim):
    write_rows({})
    with pytest.raises(OSError, match=r"No space.*/dev/full"):
        list(Batch(Path("in.jsonl"), Path("/dev/full"), False).run(sim.engine, Prompting({"max_tokens": 1})))


def test_resuming_notices_another_chat_template(load, checkpoint):
    write_rows({})
    run(load(checkpoint))
    edited = shutil.copytree(checkpoint, Path("edited"))
    (edited / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    with pytest.raises(InputError, match="another chat template"):
        run(load(edited))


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
    *kept, last = run(sim, resume_anyway=True)
    assert (kept, last["prompt"], "predict" in last) == (old, "c", True)


def test_a_released_output_resumes_with_its_record():
    data = ROOT / "tests/data"
    *old, last = (data / "released/batch-keys-out.jsonl").read_bytes().splitlines(keepends=True)
    Path("out.jsonl").write_bytes(b"".join(old) + last[:20])
    shutil.copy(data / "released/batch-keys-record.json", ".out.jsonl.axllm")
    command = ["batch", data / "cache-v1/model", data / "released/batch-keys-in.jsonl", "-o", "out.jsonl"]
    axllm(*command, "--logit-bias", '{"120": 100}', "--max-tokens", 2, "--system", "red")
    *kept, new = Path("out.jsonl").read_bytes().splitlines(keepends=True)
    assert (kept, json.loads(new)["predict"]) == (old, "xx")


def test_a_tables_other_columns_are_not_taken_for_options_by_embed():
    Path("in.csv").write_text("ID,Text,N,Max tokens,System\n1,true,007,2,a\n")
    (row,) = RowFile(Path("in.csv")).rows(embed.COLUMNS)
    assert row.fields == {"id": "1", "text": "true", "N": "007", "Max tokens": "2", "System": "a"}


def test_a_piped_batch_in_which_no_row_succeeds(checkpoint):
    command = [*COMMAND, "batch", checkpoint, "-", "-o", "out.jsonl", "--encoding", "gbk"]
    done = subprocess.run(command, input="prompt;top_p\n谢谢;7\n".encode("gbk"), capture_output=True)
    assert (done.returncode, b"No row succeeded. Line 2: top_p" in done.stderr) == (1, True)
    assert json.loads(Path("out.jsonl").read_bytes())["prompt"] == "谢谢"


def test_a_timeout_is_no_part_of_what_a_batch_resumes_by(checkpoint):
    rows = [{"prompt": "a", "timeout": "the data's own"}, {"prompt": "b", "options": {"timeout": 600}}]
    command = ["batch", checkpoint, "in.jsonl", "-o", "out.jsonl", "--max-tokens", 2, "--ignore-eos"]
    Path("in.jsonl").write_text(json.dumps(rows[0]))
    axllm(*command)
    record = Path(".out.jsonl.axllm").read_bytes()
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert "Resuming after 1 of 2" in axllm(*command, "--timeout", 600).stderr
    first, second = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert (first["timeout"], first["finish_reason"], second["finish_reason"]) == ("the data's own", "length", "length")
    assert Path(".out.jsonl.axllm").read_bytes() == record
