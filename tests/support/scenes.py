"""Pictures made by arithmetic, so that tests and recorders have the same ones without any file."""

import numpy as np


def scene(seed=0, width=80, height=60):
    """Waves that differ by colour and direction. Swapped axes or channels cannot pass for each other."""
    y, x = np.mgrid[:height, :width]
    waves = [np.sin(7 * x / width + seed), np.cos(9 * y / height - 2 * seed), np.sin((x + 2 * y) / 11 + 3 * seed)]
    return (127.5 + 127 * np.stack(waves, -1)).astype(np.uint8)
