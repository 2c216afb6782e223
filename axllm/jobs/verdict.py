"""What the doctor's findings mean for the board's owner, and what to do next."""

from collections.abc import Sequence

from axllm.jobs.findings import Finding

_BRANCHES = "masks with branches"  # axllm checks this itself on first use, and has a slower way


def verdict(findings: Sequence[Finding]) -> str:
    failed = {finding.check for finding in findings if finding.status == "FAILED"}
    checked = {finding.check for finding in findings}
    if failed == {_BRANCHES}:
        return "Ready to chat. One check failed, but it only makes n and beams slower. Please send us this report."
    if failed:
        return f"Not ready. {_first_cause(failed - {_BRANCHES})}"
    if "simulator" in checked:
        return "The model works on the simulator, which uses the CPU. To test an NPU, name a compiled model."
    if "load" in checked:
        return "Ready. The model passed every check that was run on this device. Next: axllm chat MODEL"
    if "memory" in checked:
        return "The driver works. No model was tested. Next: axllm doctor MODEL"
    return "No NPU can be used here, since no driver was found. Hugging Face checkpoints still run on the simulator."


def _first_cause(failed: set[str]) -> str:
    """An earlier fault explains the later ones, so only the earliest is named."""
    if failed & {"chip", "card"}:
        return "The driver was found, but could not open the NPU. The first FAILED line says why."
    if "memory" in failed:
        return "The driver loses data in the NPU's memory. Reboot, update the driver, and send us this report."
    if "load" in failed:
        return "The model did not load. The line marked FAILED says why."
    if "shared KV" in failed:
        return "This device computes the model's shared layers wrongly. Use another model, and send us this report."
    if failed == {"reference"}:
        return "The model runs, but could not be matched with its checkpoint. See the line marked FAILED."
    if failed == {"native against axengine"}:
        return "The vendor's Python package did not confirm axllm's results. Please send us this report."
    return (
        "The model loads, but its results are wrong or a call failed. Try --backend axengine, and send us this report."
    )
