"""A random walk of requests, cancellations and faults, in which every reply must equal one computed alone."""

import tempfile
from contextlib import contextmanager, suppress
from itertools import count, islice
from unittest.mock import patch

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from axllm import DeviceError
from tests.support import assert_close, tiny
from tests.support.sharing import CHECKABLE, assert_as_alone, with_cheap_chunks

LONGEST = 150  # of the cache's 255 rows, so two prompts may not fit together

SYSTEM = "the old ferry and the river " * 3

KINDS = [{}, {"n": 3, "temperature": 1, "seed": 0}, {"beam_width": 3, "n": 2}]

requests = st.fixed_dictionaries(
    {
        "parent": st.integers(0, 7),  # an earlier prompt with its reply
        "kept": st.sampled_from([1, 1, 0.5, 0]),  # the share of it that this one begins with
        "added": st.sampled_from([1, 3, 20, 45, 110]),
        "seed": st.integers(0, 3),
        "adapter": st.sampled_from([0, 0, 0, 1, 2]),
        "as_rows": st.sampled_from([False, False, False, True]),
        "kind": st.sampled_from(KINDS),
    }
)

groups_of_requests = st.lists(requests, min_size=2, max_size=4)


@contextmanager
def driver_fault(driver, llm, in_copy, after):
    driver.fail("axclrtMemcpy" if in_copy and driver.kind == "card" else driver.execute, after)
    yield
    driver.fail("")


@contextmanager
def stack_fault(llm, after):
    """For backends without a driver: a pass fails when it has already written its rows."""
    stack, passes = llm.engine.runner.stack, count()
    run = stack.run

    def failing(call):
        run(call)
        if next(passes) == after:
            if stack.layout.state_bytes:
                stack.undo_state()  # a call that fails never swaps the state's buffers
            raise DeviceError("A planted fault.")

    with patch.object(stack, "run", failing):
        yield


def walk(open_llm, driver, cold, folder, examples, with_adapters=True):
    adapters = [False, *(with_adapters and tiny.write_adapter(folder / f"adapter{seed}", seed) for seed in (1, 2))]

    class Walk(RuleBasedStateMachine):
        llm = None

        @initialize(parallel=st.sampled_from([16, 2]), cache_memory=st.sampled_from([64, 0]))
        def load(self, parallel, cache_memory):
            cache_dir = tempfile.mkdtemp(dir=folder)
            self.llm = with_cheap_chunks(
                open_llm(rank=4, cache_dir=cache_dir, parallel=parallel, cache_memory=cache_memory)
            )
            self.earlier = [tiny.prompt(40), self.llm.render([{"role": "system", "content": SYSTEM}])]
            self.unread = []
            self.faults = 0

        def ids(self, request):
            parent = self.earlier[-1 - request["parent"] % len(self.earlier)]
            added = [token % 6 for token in tiny.prompt(request["added"], request["seed"])]  # repeats invite drafts
            return (parent[: int(request["kept"] * len(parent))] + added)[:LONGEST]

        def start(self, request, max_tokens):
            ids, adapter = self.ids(request), adapters[request["adapter"]]
            prompt = self.llm.embed(ids) if request["as_rows"] else ids
            options = {"adapter": adapter, "max_tokens": max_tokens, "logit_bias": {1: 8, 2: 8}, **request["kind"]}
            return self.llm.generate(prompt, stream=True, **CHECKABLE, **options), ids, adapter

        def check(self, stream, ids, adapter):
            reply = stream.result()
            assert_as_alone(cold, ids, reply, adapter=adapter)
            self.earlier.append(ids + reply.token_ids)

        def start_all(self, group):
            started = [self.start(request, 5) for request in group]
            self.llm.engine.start([stream for stream, _, _ in started])
            return started

        @rule(group=groups_of_requests)
        def run_together(self, group):
            for started in self.start_all(group):
                self.check(*started)

        @rule(request=requests)
        def ask_for_logits(self, request):
            ids, adapter = self.ids(request), adapters[request["adapter"]]
            assert_close(self.llm.logits(ids, adapter=adapter), cold(ids, adapter=adapter))

        @rule(request=requests)
        def leave_a_stream_unread(self, request):
            started = self.start(request, 8 if request["kind"] else 20)  # more chunks than a stream runs ahead
            next(started[0])
            self.unread.append((started, self.faults))

        @precondition(lambda self: self.unread)
        @rule(cancel=st.booleans())
        def return_to_a_stream(self, cancel):
            started, faults_before = self.unread.pop(0)
            try:
                list(islice(started[0], 2))
                if cancel:
                    started[0].cancel()
                self.check(*started)
            except DeviceError:
                assert self.faults > faults_before

        @rule(store=st.booleans())
        def forget(self, store):
            if store:
                self.llm.precompute(SYSTEM)
            self.llm.reset()

        @rule(group=groups_of_requests, in_copy=st.booleans(), after=st.integers(0, 30))
        def fail(self, group, in_copy, after):
            self.faults += 1
            with driver_fault(driver, self.llm, in_copy, after) if driver else stack_fault(self.llm, after // 4):
                survivors = []
                for started in self.start_all(group):
                    with suppress(DeviceError):
                        started[0].result()
                        survivors.append(started)
            assert len(survivors) >= len(group) - 1
            for started in survivors:
                self.check(*started)

        def teardown(self):
            if self.llm:
                self.llm.close()

    # No shrinking: streams run ahead on another thread, so a shorter walk need not fail in the same way.
    budget = {"max_examples": examples, "stateful_step_count": 12, "phases": [Phase.generate]}
    fixed = {"derandomize": True, "deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    run_state_machine_as_test(Walk, settings=settings(**budget, **fixed))


# As Qwen3.5's does, this template opens a thought in the prompt and drops it from past turns.
