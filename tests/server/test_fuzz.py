"""A short run of the fuzz. `python -m tools.fuzz_server` is the long one."""

from tests.support.fuzz import fuzz


def test_no_request_kills_the_server_or_fails_inside_it(checkpoint, tmp_path):
    findings = fuzz(checkpoint, tmp_path, [*range(200), 441])  # the last is a valid one for /api/embeddings
    assert (findings.faults, findings.exit_status) == ([], 0)
    assert "Traceback" not in findings.log
    routes = {route for route, _ in findings.statuses} - {"/v1/audio/translations"}  # the tiny model cannot translate
    for route in routes:  # else it would test nothing but a refusal at the door
        assert findings.statuses[route, 200], route
