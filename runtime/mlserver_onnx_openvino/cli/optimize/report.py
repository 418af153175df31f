"""Formats what `optimize` found, as JSON or as a table."""

import datetime
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from ...core.logs import printable
from ...core.resources import available_cpus, cpu_name, integer_instructions
from ..measure.choices import written_out
from ..measure.target import Target
from ..measure.timing import MIN_GAIN, Speed
from .agreement import min_floor_for
from .trials import Trial

Report = dict[str, Any]

_UNTIMED = dict.fromkeys(field.name for field in fields(Speed))
_TITLES = ("Speed", "Requests/s", "Latency ms", "Size MB", "Agreement", "Worst")


@dataclass(frozen=True)
class OptimizeOptions:
    samples: Path | None
    output: Path
    min_agreement: float
    max_minutes: float
    concurrency: int
    shapes: dict[str, tuple[int, ...]]
    weights: str | None = None


def make_report(
    target: Target,
    options: OptimizeOptions,
    sample_counts: tuple[int, int],
    candidates: Sequence[Trial],
    winner: Trial | None,
    warnings: Sequence[str],
) -> Report:
    """`sample_counts` says how many samples calibrated, and how many judged."""

    def describe(candidate: Trial) -> Report:
        if not (candidate.conversion and candidate.info):
            return {"name": candidate.title, "problem": candidate.problem}
        request = candidate.conversion.request
        assert candidate.agreement
        return {
            "name": candidate.title,
            "form": candidate.conversion.name,
            "provider": candidate.info.placement.provider,
            **(asdict(candidate.speed) if candidate.speed else _UNTIMED),
            "size_bytes": candidate.size,
            "agreement": asdict(candidate.agreement),
            "agrees": candidate.agreement.reaches(options.min_agreement),
            "layers_in_float": list(request.spared) if request else [],
            "settings": written_out(target, candidate.settings),
        }

    return {
        "model": target.origin or str(target.files.model),
        "measured_on": {
            "cpu": cpu_name(),
            "instructions": integer_instructions(),
            "cpus": available_cpus(),
            "date": datetime.date.today().isoformat(),
        },
        "concurrency": options.concurrency,
        "samples": {
            "calibration": sample_counts[0],
            "judging": sample_counts[1],
        },
        "min_agreement": options.min_agreement,
        "candidates": [describe(candidate) for candidate in candidates],
        "winner": describe(winner) if winner else None,
        "output": str(options.output) if winner else None,
        "warnings": list(warnings),
    }


def render(report: Report) -> str:
    candidates = report["candidates"]
    machine = report["measured_on"]
    width = max(len(candidate["name"]) for candidate in candidates)
    lines = [f"{'Trial':<{width}}  {'  '.join(_TITLES)}"]
    lines += [f"{each['name']:<{width}}  {_figures(each)}" for each in candidates]
    least = f"{min_floor_for(report['min_agreement']):g}"
    rule = f"by a continuous measure no sample may be below {least}"
    if candidates[0]["agreement"]["kl_divergence"] is not None:
        rule = f"a share of {least} of the next tokens must be the same"
    is_timed = candidates[0]["gain"] is not None
    timing = "Nothing was timed. To time the new version, run `check` on it."
    if is_timed:
        timing = (
            f"Measured with {report['concurrency']} caller(s) on {machine['cpus']} "
            f"CPU(s) of {machine['cpu']}."
        )
    lines += [
        "",
        timing,
        f"Agreement is {candidates[0]['agreement']['measure']}, on "
        f"{report['samples']['judging']} sample(s). It must reach "
        f"{report['min_agreement']:g}, and {rule}.",
        *(f"Warning: {warning}" for warning in report["warnings"]),
        "",
    ]
    if not is_timed:
        lines.append(f"It is in {report['output']}.")
    elif winner := report["winner"]:
        lines += [
            f"The winner is {winner['name']}: {winner['gain']:.2f}x as it was "
            f"written, with an agreement of {winner['agreement']['mean']:.4f}.",
            f"It is in {report['output']}.",
        ]
    else:
        lines.append(
            f"Nothing that agrees was {MIN_GAIN}x as fast as the model as given, so "
            "nothing was written."
        )
    return "\n".join(map(printable, lines))


def _figures(candidate: Report) -> str:
    if "problem" in candidate:
        return f"not tried: {candidate['problem']}"
    speed = ["-"] * 3
    if candidate["gain"] is not None:
        speed = [
            f"{candidate['gain']:.2f}x",
            f"{candidate['requests_a_second']:,.1f}",
            f"{candidate['latency_ms']:.2f}",
        ]
    cells = (
        *speed,
        f"{candidate['size_bytes'] / 1e6:.1f}",
        f"{candidate['agreement']['mean']:.4f}",
        f"{candidate['agreement']['worst']:.3f}",
    )
    row = "  ".join(
        cell.rjust(len(title)) for cell, title in zip(cells, _TITLES, strict=True)
    )
    agreement = candidate["agreement"]
    if agreement["kl_divergence"] is not None:
        extra = "  KL {kl_divergence:.4f}, the same next token {same_next_token:.1%}"
        row += extra.format_map(agreement)
    return row if candidate["agrees"] else f"{row}  too low"
