"""Guess a reply's next tokens by looking up its last ones in the prompt and in the reply so far."""

from collections.abc import Callable

DraftCost = Callable[[int], float]  # what a pass costs in decode steps, by its real rows

# The chance that a guess is right, by where its match lies and by the match's length. These are
# rounded from recorded replies; the reply's own record soon outweighs them.
_PROMPT, _REPLY, _RESUMED = range(3)  # the last is a copy that goes on just after an edit
_LENGTHS = (0, 1, 2, 3, 4, 4, 5, 5, 6, 6, 6, 6, 7, 7, 7, 7, 7, 7, 7, 7, 8)  # length -> column
_PRIORS = (
    (0.0, 0.2, 0.45, 0.6, 0.75, 0.85, 0.9, 0.94, 0.97),
    (0.0, 0.15, 0.35, 0.45, 0.5, 0.6, 0.7, 0.85, 0.94),
    (0.4, 0.55, 0.75, 0.85, 0.9, 0.92, 0.93, 0.95, 0.97),
)
_MARGIN = 1.1  # a draft must promise this much more than it costs
_PRIOR_WEIGHT = 6
_COPY = 6  # a match this long is a copy, which may resume after an edit
_EDIT = 12  # the longest edit, in tokens
_LONGEST = len(_LENGTHS) - 1


class Drafter:
    """Tokens are kept as characters, so that str.rfind does the searching."""

    def __init__(self, ids: list[int]) -> None:
        self._text = "".join(chr(token) for token in ids if token >= 0)
        self._source = 0  # where the guess for the next token stands; 0 is no guess
        self._length = 0
        self._kind = _PROMPT
        self._pushed = 0  # tokens of the reply
        self._reply_start = len(self._text)
        self._break = (0, -_EDIT - 1)  # where the last copy broke off: in its source, and in the text
        self._hits = [[prior * _PRIOR_WEIGHT for prior in row] for row in _PRIORS]
        self._tries = [[float(_PRIOR_WEIGHT)] * len(row) for row in _PRIORS]

    def _push(self, token: int) -> None:
        self._text += chr(token)
        if self._source:
            hit, column = self._text[self._source] == self._text[-1], _LENGTHS[min(self._length, _LONGEST)]
            self._hits[self._kind][column] += hit
            self._tries[self._kind][column] += 1
            if hit:
                self._source, self._length = self._source + 1, self._length + 1
                return
            if self._length >= (_COPY // 2 if self._kind == _RESUMED else _COPY):
                self._break = (self._source, len(self._text))
        self._search()

    def _search(self) -> None:
        text, end = self._text, len(self._text) - 1
        self._source = self._length = 0
        while self._length < _LONGEST and (at := text.rfind(text[-self._length - 1 :], 0, end)) >= 0:
            self._length += 1
            self._source = at + self._length
        self._kind = _REPLY if self._source >= self._reply_start else _PROMPT
        source, edited = self._break[0], len(text) - self._break[1]
        if edited <= _EDIT and self._length < _COPY:
            at = text.find(text[-1], source, min(source + edited + _EDIT // 2, end))
            if at >= 0 or not edited:  # else guess that one token replaced another
                self._source, self._length, self._kind = max(at, source) + 1, int(at >= 0), _RESUMED

    def _chance(self, length: int) -> float:
        column = _LENGTHS[min(length, _LONGEST)]
        return self._hits[self._kind][column] / self._tries[self._kind][column]

    def propose(self, reply: list[int], most: int, cost: DraftCost) -> list[int]:
        """Up to `most` tokens after `reply`, or none if checking them would not pay."""
        for token in reply[self._pushed :]:
            self._push(token)
        self._pushed = len(reply)
        first = self._chance(self._length) if self._source else 0
        # Waiting one token loses one step if the guess is right, and saves a chunk if it is wrong.
        if first < 0.3 or first < 1 - 1 / cost(2):
            return []
        guess = self._text[self._source : self._source + most]
        if len(guess) < most and self._length >= len(guess):  # a loop: the source runs into the guess itself
            guess = (guess * most)[:most]
        base, per_row = cost(1), cost(2) - cost(1)
        expected, alive, count = 1.0, 1.0, 0
        while count < len(guess) and (alive := alive * self._chance(self._length + count)) > per_row:
            expected, count = expected + alive, count + 1
        return list(map(ord, guess[:count])) if expected > _MARGIN * (base + per_row * count) else []
