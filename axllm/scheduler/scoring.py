"""The tasks that read without writing: the probabilities of labels, and the vectors of texts."""

from collections.abc import Iterable, Mapping

import numpy as np

from axllm.base.tensors import Array
from axllm.model.adapters import Adapter
from axllm.runtime.slot import Prompt
from axllm.scheduler.task import Output, Sequence, Task

_END = -1  # stands for all the tokens that end a turn
_PASSES_AHEAD = 2  # so that the planner has short texts to fill a pass's last rows with


class Classification(Task[dict[str, float]]):
    """The labels' tokens form a tree. A token without siblings is certain, so only a fork needs the model's logits."""

    def __init__(
        self, prompt: Prompt, adapter: Adapter | None, labels: Mapping[str, list[int]], stop_ids: list[int]
    ) -> None:
        super().__init__(adapter)
        self.result = {}  # if it is cancelled
        self._stop_ids = np.array(stop_ids, np.intp)
        self._paths = {label: [*ids, _END] for label, ids in labels.items()}
        self._logprobs = dict.fromkeys(labels, 0.0)
        self._labels_at: dict[Sequence, list[str]] = {}  # those that part just after the sequence
        self._add_fork(Sequence(self, prompt, []), list(labels))
        self._conclude_if_done()

    def advance(self, sequence: Sequence, output: Output) -> None:
        logits = output.logits()
        branches: dict[int, list[str]] = {}
        for label in self._labels_at.pop(sequence):
            branches.setdefault(self._paths[label][len(sequence.tokens)], []).append(label)
        scores = logits.of(np.array([max(token, 0) for token in branches])).astype(np.float64)
        if _END in branches:
            scores[list(branches).index(_END)] = np.logaddexp.reduce(logits.of(self._stop_ids).astype(np.float64))
        for labels, logprob in zip(branches.values(), scores - np.logaddexp.reduce(scores), strict=True):
            for label in labels:
                self._logprobs[label] += logprob
            self._add_fork(sequence, labels)
        sequence.finished = True
        self._conclude_if_done()

    def _conclude_if_done(self) -> None:
        if not self._labels_at:
            ranked = sorted(self._logprobs.items(), key=lambda item: -item[1])
            self.result = {label: float(np.exp(logprob)) for label, logprob in ranked}

    def _add_fork(self, parent: Sequence, labels: list[str]) -> None:
        """Go on to where these labels part, if they are more than one."""
        if len(labels) < 2:
            return
        paths = [self._paths[label] for label in labels]
        shared = next(place for place, tokens in enumerate(zip(*paths, strict=False)) if len(set(tokens)) > 1)
        sequence = parent.fork(paths[0][:shared])
        self._labels_at[sequence] = labels
        self.sequences.append(sequence)


class Pooling(Task[Array]):
    """Only the next few texts are sequences at any time, so memory does not grow with their number."""

    reads_once = True

    def __init__(
        self, texts: Iterable[Prompt], vectors: Array, norm: Array, chunk_rows: int, adapter: Adapter | None
    ) -> None:
        """`vectors` gets a row for each text. `norm` has the final norm's weights for as many columns."""
        super().__init__(adapter)
        self.result = vectors
        self.done = 0
        self._texts = enumerate(texts)
        self._norm, self._chunk_rows = norm, chunk_rows
        self._places: dict[Sequence, int] = {}  # of the unfinished sequences, in the result
        self._tokens_ahead = 0

    def begin(self) -> None:
        self._take_texts()

    def advance(self, sequence: Sequence, output: Output) -> None:
        # The norm also divides by the row's root mean square, which scaling to length 1 would undo.
        vector = output.hidden()[: len(self._norm)] * self._norm
        self.result[self._places.pop(sequence)] = vector / (np.linalg.norm(vector) or 1.0)
        sequence.finished = True
        self.done += 1
        self._tokens_ahead -= len(sequence)
        self._take_texts()
        if self.wants_progress:
            self.send_progress(self.done, len(self.result))

    def report_progress(self, sequence: Sequence) -> None:
        """Its progress counts texts, not tokens, so `advance` reports it."""

    def _take_texts(self) -> None:
        while self._tokens_ahead < _PASSES_AHEAD * self._chunk_rows and (text := next(self._texts, None)):
            place, prompt = text
            sequence = Sequence(self, prompt, [])
            self.sequences.append(sequence)
            self._places[sequence] = place
            self._tokens_ahead += len(prompt)
