"""The probabilities that sampling options should give."""

import numpy as np

from tests.support import log_softmax


def plain_distribution(scores, options):
    """The textbook way: sort everything."""
    order = np.argsort(-scores, kind="stable")[: options.top_k or None]
    p = np.exp(log_softmax(scores[order].astype(float) / options.temperature))
    p[np.cumsum(p) - p >= options.top_p] = 0
    p[p < options.min_p * p[0]] = 0
    full = np.zeros(len(scores))
    full[order] = p / p.sum()
    return full
