"""A model that is gone leaves nothing in the C heap, where Python's own counts do not look."""

import ctypes
import gc
import random
import string

import pytest

from axllm.tokenizer import packing
from axllm.tokenizer.vocabulary import Vocabulary
from tests.support import tiny

LIBC = ctypes.CDLL(None)
pytestmark = pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="needs glibc 2.33")


class Mallinfo(ctypes.Structure):
    NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in NAMES.split())


def heap_bytes():
    gc.collect()
    LIBC.mallinfo2.restype = Mallinfo
    heap = LIBC.mallinfo2()
    return heap.uordblks + heap.hblkhd


@pytest.mark.parametrize("form", [lambda whole: whole, packing.pack], ids=["whole", "packed"])
def test_the_words_that_a_vocabulary_has_read_go_with_it(form):
    choose = random.Random(0)
    text = " ".join("".join(choose.choices(string.ascii_lowercase, k=12)) for _ in range(4000))
    held = []
    for _ in range(5):
        form(Vocabulary(tiny.tokenizer())).encode(text, False)
        held.append(heap_bytes())
    assert held[-1] - held[0] < 1 << 20  # the library's word cache would keep more than that each time
