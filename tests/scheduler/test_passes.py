"""Exactly what whole requests send to the layers. Logits within a tolerance can hide a wrong token, and these cannot.

The scripted model records each call. A row's `columns` are those that its mask shows, by the position of their
tokens: a cache row, or the group's history plus a row of the pass. What it `sees` are the tokens that it read there.
"""

from collections import Counter
from itertools import pairwise

import pytest

from axllm import DeviceError
from tests.support import tiny, user
from tests.support.emulator.models import SMALL, scripted_model, take_calls
from tests.support.sharing import with_chunk_cost

IDS = tiny.prompt(255)
LAYERS = tiny.BASE["num_hidden_layers"]
CUE, REPLY = "<|im_start|>", [301, 302, 303, 304, 305, 306]
START = tiny.tokenizer().token_to_id(CUE)


@pytest.fixture
def recorded(driver, load, checkpoint, tmp_path):
    """Opens a scripted model, and gives a function that returns its layers' calls since it was last used."""

    def open_(replies=None, source=checkpoint, groups=SMALL, mrope=False, **settings):
        folder = scripted_model(source, tmp_path / "scripted", replies or {CUE: REPLY}, groups, mrope=mrope)
        llm = load(folder, **settings)
        with_chunk_cost(llm, 2)
        take_calls(folder)
        return llm, lambda: take_calls(folder)

    return open_


def passes_of(calls):
    """One call for each pass, once it is sure that all layers were fed the same."""
    assert [call.layer for call in calls] == list(range(LAYERS)) * (len(calls) // LAYERS)
    for place, call in enumerate(calls):
        assert vars(call) | {"layer": 0} == vars(calls[place - call.layer])
        assert set(call.mask_values) <= {0, -65536}
    return calls[::LAYERS]


def assert_pass(call, shape, sequence, start, stop):
    """The pass runs sequence[start:stop] alone, and the cache's first rows hold the tokens before it."""
    rows, history = shape
    real, pads = range(start, stop), rows - (stop - start)
    assert (call.rows, call.history) == shape
    assert call.tokens == sequence[start:stop] + [0] * pads
    assert call.indices == [[*real, *[0] * pads]]
    own = [[*range(start), *range(history, history + position - start + 1)] for position in real]
    assert call.columns == own + [[]] * pads
    assert call.sees == [sequence[: position + 1] for position in real]


def assert_passes(calls, sequence, start, expected):
    """`expected` lists each pass's rows, history and number of tokens."""
    passes = passes_of(calls)
    assert [(call.rows, call.history, len(call.sees)) for call in passes] == expected
    for call, (rows, history, count) in zip(passes, expected, strict=True):
        assert_pass(call, (rows, history), sequence, start, start + count)
        start += count


def sequences_seen(calls):
    """What each real row saw, once it is sure that the row had that sequence's last token and position."""
    seen = []
    for call in passes_of(calls):
        real = len(call.sees)
        assert call.tokens[:real] == [sequence[-1] for sequence in call.sees]
        assert call.indices[0][:real] == [len(sequence) - 1 for sequence in call.sees]
        assert not any(call.columns[real:])
        seen += call.sees
    return seen


def prefixes(sequence, start=0):
    return [sequence[:stop] for stop in range(start + 1, len(sequence) + 1)]


def test_a_small_request_written_out(recorded):
    llm, calls = recorded(groups="4:12:0,4")
    assert llm.generate([11, 12, 13, 14, 15, 16, START], max_tokens=2).token_ids == [301, 302]
    sent = [(call.history, call.tokens, call.indices, call.columns) for call in passes_of(calls())]
    assert sent == [
        (0, [11, 12, 13, 14], [[0, 1, 2, 3]], [[0], [0, 1], [0, 1, 2], [0, 1, 2, 3]]),
        (4, [15, 16, START, 0], [[4, 5, 6, 0]], [[0, 1, 2, 3, 4], [0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 4, 5, 6], []]),
        (12, [301], [[7]], [[0, 1, 2, 3, 4, 5, 6, 12]]),
    ]


def test_a_prompt_through_every_group_and_then_its_reply(recorded):
    llm, calls = recorded()
    prompt = [*IDS[:149], START]
    assert llm.generate(prompt, max_tokens=4, speculate=False).token_ids == REPLY[:4]
    chunks = [(16, history, 16) for history in (0, 16, 64, 64, 64, 128, 128, 128, 128)]
    assert_passes(calls(), prompt + REPLY, 0, chunks + [(1, 255, 1)] * (6 + 3))


def test_a_change_of_one_token_is_run_from_there_on(recorded):
    llm, calls = recorded(groups="128:255:0,128,255")
    for place in range(0, 255, 25):
        llm.logits(IDS)
        calls()
        changed = [*IDS[:place], IDS[place] + 1, *IDS[place + 1 :]]
        llm.logits(changed)
        assert sequences_seen(calls()) == prefixes(changed, place)
        llm.reset()


def test_a_second_turn_runs_only_what_is_new(recorded):
    llm, calls = recorded("red green", groups="32:255:0,64")
    talk = llm.conversation("the system", speculate=False)
    first = talk.send("Hello")
    held = first.usage.prompt_tokens + first.usage.completion_tokens - 1
    prompt = llm.render(talk.messages + user("good morning"))
    calls()
    talk.send("good morning", max_tokens=1)
    assert_passes(calls(), prompt, held, [(32, 64, len(prompt) - held)])


@pytest.mark.parametrize("kept", ["in memory", "on disk"])
def test_restored_rows_are_the_right_ones(recorded, kept):
    llm, calls = recorded("red")
    messages = [{"role": "system", "content": "0123456789" * 6}, *user("Hello")]
    if kept == "on disk":
        llm.precompute(messages[0]["content"])
        llm.reset()
    else:
        llm.chat(messages)
        llm.logits(IDS)
    calls()
    reply = llm.chat(messages, max_tokens=1)
    cached = reply.stats.cached_on_disk if kept == "on disk" else reply.stats.cached_in_memory
    assert cached > 60
    assert sequences_seen(calls()) == prefixes(llm.render(messages), cached)


def test_a_rejected_draft_is_never_seen_again(recorded):
    reply = [*IDS[:20], 301, *IDS[21:40]]
    llm, calls = recorded({CUE: reply})
    prompt = [*IDS[:40], START]
    stats = llm.generate(prompt, max_tokens=len(reply)).stats
    assert stats.drafted_tokens > stats.accepted_tokens > 10
    seen, true = sequences_seen(calls()), prefixes(prompt + reply[:-1])
    assert [sequence for sequence in seen if sequence in true] == true
    assert len(seen) - len(true) == stats.drafted_tokens - stats.accepted_tokens


def test_choices_see_the_prompt_and_their_own_tokens(recorded):
    llm, calls = recorded()
    options = {"n": 3, "temperature": 30, "max_tokens": 5, "ignore_eos": True, "speculate": False}
    llm.generate(IDS[100:120], seed=0, **options)  # the device's masks are checked on first use
    llm.reset()
    calls()
    choices = llm.generate(IDS[:20], seed=1, **options).choices
    own = [sequence for choice in choices for sequence in prefixes(IDS[:20] + choice.token_ids[:-1], 20)]
    sent = calls()
    assert sorted(sequences_seen(sent)) == sorted(prefixes(IDS[:20]) + own)
    assert [len(call.sees) for call in passes_of(sent)] == [16, 4, 3, 3, 3, 3]


def test_a_sliding_layer_sees_exactly_its_window(recorded, tmp_path):
    llm, calls = recorded(source=tiny.write_checkpoint(tmp_path / "gemma", "gemma3_text"))
    prompt = [*IDS[:39], START]
    assert llm.generate(prompt, max_tokens=4, speculate=False).token_ids == REPLY[:4]
    sent, whole = calls(), prefixes(prompt + REPLY[:3])
    for layer, window in enumerate((12, 12, 255)):
        seen = [sequence for call in sent if call.layer == layer for sequence in call.sees]
        assert seen == [sequence[-window:] for sequence in whole]


def test_text_has_the_same_position_in_all_three_rows(recorded):
    llm, calls = recorded(mrope=True)
    llm.logits(IDS[:33])
    indices = [call.indices for call in passes_of(calls())]
    assert indices == [[list(range(16))] * 3, [list(range(16, 32))] * 3, [[32]]]


def test_the_scripted_model_refuses_a_row_that_sees_a_stranger(driver, load, checkpoint, tmp_path):
    llm = load(scripted_model(checkpoint, tmp_path / "scripted", "red"))
    options = {"n": 2, "temperature": 30, "seed": 0, "max_tokens": 4, "ignore_eos": True}
    with_chunk_cost(llm, 1.5)
    llm.generate("Hello", **options)
    driver["plain_masks"] = 1  # after the check of masks has passed
    with pytest.raises(DeviceError):
        llm.generate("Hello", **options)
    assert driver["violations"] == 1  # the emulator counts a model that fails as one
    driver["violations"] = 0


def warmed_up(llm, calls):
    """The device's masks are checked on first use, with passes of their own."""
    llm.chat_many([user("a"), user("b")], max_tokens=3, ignore_eos=True)
    llm.reset()
    calls()


def test_shared_passes_written_out(recorded):
    llm, calls = recorded(groups="8:31:0,16")
    with_chunk_cost(llm, 1.2)
    warmed_up(llm, calls)
    streams = [llm.generate(ids, max_tokens=2, stream=True) for ids in ([11, 12, START], [21, START])]
    llm.engine.start(streams)
    assert [stream.result().token_ids for stream in streams] == [[301, 302]] * 2
    first, second = passes_of(calls())
    assert (first.history, first.tokens) == (0, [11, 12, START, 21, START, 0, 0, 0])
    assert first.indices == [[0, 1, 2, 0, 1, 0, 0, 0]]
    assert first.columns == [[0], [0, 1], [0, 1, 2], [3], [3, 4], [], [], []]
    assert (second.history, second.tokens) == (16, [301, 301, 0, 0, 0, 0, 0, 0])
    assert second.indices == [[3, 2, 0, 0, 0, 0, 0, 0]]
    assert second.columns == [[0, 1, 2, 16], [3, 4, 17], [], [], [], [], [], []]


ANSWERS = {"red": "0123456789", "green": "abcdefg", "blue": "ABCDEFGHIJKLM", "ferry": "+-*/"}
SYSTEM = [{"role": "system", "content": "9876543210" * 3}]


def is_shared(call):
    return any(later[:-1] != earlier for earlier, later in pairwise(call.sees))


def whole_sequences(llm, chats, replies):
    """Each chat's prompt and reply, without the last token, which is never run."""
    return [llm.render(chat) + reply.token_ids[:-1] for chat, reply in zip(chats, replies, strict=True)]


@pytest.mark.parametrize("chunk_cost", [2, 40])
def test_chats_that_arrive_together_compute_their_opening_once(recorded, chunk_cost):
    llm, calls = recorded(ANSWERS)
    warmed_up(llm, calls)
    with_chunk_cost(llm, chunk_cost)
    chats = [SYSTEM + user(question) for question in ANSWERS]
    replies = llm.chat_many(chats, speculate=False)
    assert [reply.text for reply in replies] == list(ANSWERS.values())
    sent = calls()
    needed = {tuple(prefix) for sequence in whole_sequences(llm, chats, replies) for prefix in prefixes(sequence)}
    times_run = Counter(map(tuple, sequences_seen(sent)))
    assert times_run.keys() == needed
    # Nobody waits a whole pass for the last few common tokens, so those may be run by each chat.
    common = llm.render(chats[0]).index(tiny.tokenizer().token_to_id("red"))
    assert all(common - 8 < len(prefix) <= common for prefix, times in times_run.items() if times > 1)
    assert any(map(is_shared, passes_of(sent))) == (chunk_cost == 2)


def test_one_at_a_time_sends_what_separate_requests_send(recorded):
    llm, calls = recorded(ANSWERS, parallel=1)
    chats = [SYSTEM + user(question) for question in ANSWERS]
    for chat in chats:
        llm.chat(chat)
    separate = calls()
    llm.reset()
    llm.chat_many(chats)
    assert calls() == separate


@pytest.mark.parametrize(
    ("driver", "groups", "chunk_cost"),
    [
        ("chip", "16:70:0,32,64", 1.5),
        ("card", "16:70:0,32,64", 2),
        ("chip", "16:70:0,32,64", 12),
        ("card", "16:70:0", 2),
        ("chip", "16:70", 2),
    ],
    indirect=["driver"],
)
def test_every_row_sees_its_own_chat_when_room_runs_out(recorded, groups, chunk_cost):
    answers = {question: answer * (50 // len(answer)) for question, answer in ANSWERS.items()}
    llm, calls = recorded(answers, groups=groups)
    warmed_up(llm, calls)
    with_chunk_cost(llm, chunk_cost)
    chats = [user(question) for question in answers]
    replies = llm.chat_many(chats, speculate=False)
    assert [reply.text for reply in replies] == list(answers.values())
    needed = {tuple(prefix) for sequence in whole_sequences(llm, chats, replies) for prefix in prefixes(sequence)}
    assert set(map(tuple, sequences_seen(calls()))) == needed


def test_sliding_layers_keep_their_windows_in_shared_passes(recorded, tmp_path):
    llm, calls = recorded(ANSWERS, tiny.write_checkpoint(tmp_path / "gemma", "gemma3_text"))
    warmed_up(llm, calls)
    replies = llm.chat_many([SYSTEM + user(question) for question in ANSWERS])
    assert [reply.text for reply in replies] == list(ANSWERS.values())
    sent = calls()
    assert sum(map(is_shared, sent[2::LAYERS])) >= 5
    for first, second, full in zip(*(sent[layer::LAYERS] for layer in range(LAYERS)), strict=True):
        assert first.columns == second.columns == [columns[-12:] for columns in full.columns]
