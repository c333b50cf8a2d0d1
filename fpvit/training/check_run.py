"""Verifies the record, the log and the checkpoints of a training run."""

import dataclasses
from pathlib import Path

from fpvit.files.checksums import damaged, is_sealed
from fpvit.files.intactness import DAMAGED, Finding, examined
from fpvit.models.bundle_files import IN_WORKDIR
from fpvit.training.checkpoints import description_in, verify_checkpoint, whole_steps
from fpvit.training.logs import METRICS, logged_lines
from fpvit.training.workdir import CHECKPOINTS


def check_checkpoint(step: Path) -> Finding:
    """Reads every array of one checkpoint."""
    return examined(step, "checkpoint", lambda: verify_checkpoint(step))


def check_progress(workdir: Path) -> list[Finding]:
    """Checks a run's checkpoints and its log, and says from which step it can go on."""
    folder = workdir / CHECKPOINTS
    found = {step: check_checkpoint(folder / str(step)) for step in whole_steps(folder)}
    good = [step for step, finding in found.items() if finding.state != DAMAGED]
    advice = "No checkpoint is intact. --init-from can begin a new run from an intact model."
    if good:
        advice = (
            f"The same 'fpvit train' goes on from step {good[-1]:,}, and 'fpvit export --model "
            f"{folder / str(good[-1])} --format bundle' makes a model of that step."
        )
    findings = [
        one if step in good else dataclasses.replace(one, detail=f"{one.detail}\n{advice}")
        for step, one in found.items()
    ]
    # A step that was validated or is the last is logged and exported before it is saved.
    records = [description_in(folder / str(step)).get("training", {}) for step in good]
    exported = [
        step
        for step, record in zip(good, records, strict=True)
        if record.get("validation_eer") is not None or step == record.get("total_steps")
    ]
    model = workdir / IN_WORKDIR
    if exported and not (model.is_dir() and any(model.iterdir())):
        findings.append(Finding(str(model), "model", DAMAGED, f"It is missing.\n{advice}"))
    if exported or (workdir / METRICS).exists():
        findings.append(check_log(workdir, max(exported, default=None)))
    return findings


def check_log(workdir: Path, reaches: int | None = None) -> Finding:
    """Checks each line of a run's log, and that the log has not lost the step `reaches`."""

    def verify() -> bool:
        lines = list(logged_lines(workdir))
        if reaches is not None and not any(line["step"] >= reaches for line in lines):
            remedy = "The run can go on without the missing lines."
            raise damaged(workdir / METRICS, f"it ends before step {reaches:,}", remedy)
        return all(map(is_sealed, lines))

    return examined(workdir / METRICS, "log", verify)
