"""A short run of tools/stress_server.py, without its timing."""

import sys

import pytest

from tools import stress_server


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_unruly_clients_model_swaps_and_sigterm(drivers, checkpoint, tmp_path):
    def is_enough(result):
        every_model_answered = len(result.served) == len(stress_server.MODELS)
        one_came_back = (tmp_path / "log").read_text().count("Loaded ") > len(stress_server.MODELS)
        is_done = every_model_answered and one_came_back and result.answers.total() >= 150
        return is_done or len(result.health) > 2400  # two minutes

    result = stress_server.run(tmp_path, drivers["card"], checkpoint, is_enough)
    assert not result.faults(), result.log[-5000:]
