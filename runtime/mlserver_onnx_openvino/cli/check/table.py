"""Formats the findings as a table for the terminal."""

import json
from collections.abc import Iterator
from pathlib import Path

from ...config.settings_files import SETTINGS_FILE
from ...core.logs import printable
from ...core.messages import CPU, OPENVINO
from ...tasks.samples import GENERATING
from ..measure.timing import MIN_GAIN
from .findings import Findings


def render(findings: Findings) -> str:
    lines = [f"{title:<11}{printable(text)}" for title, text in _rows(findings)]
    settings_file = Path(findings["settings_folder"] or "", SETTINGS_FILE)
    lines += ["", f"Suggested {settings_file}:"]
    lines.append(json.dumps(findings["settings"], indent=2))
    if findings["curl"]:
        lines += ["", "With the server running:", findings["curl"]]
    return "\n".join(lines)


def _rows(findings: Findings) -> Iterator[tuple[str, str]]:
    yield "Model", findings["file"]
    if findings["task"]:
        yield "Task", findings["task"]
    sides = {"Input": "inputs", "Optional": "optional_inputs", "Output": "outputs"}
    for side, key in sides.items():
        for tensor in findings[key]:
            shape = "of any rank" if tensor["shape"] is None else list(tensor["shape"])
            yield side, f"{tensor['name']}  {tensor['datatype']} {shape}"
    yield "Provider", "{provider} ({device}, {precision})".format_map(findings)
    if findings["fallback_reason"]:
        yield "Fallback", findings["fallback_reason"]
    if findings["provider_reason"]:
        yield "Chosen as", findings["provider_reason"]
    if findings["native_operators"]:
        yield "Operators", f"our own, for {findings['native_operators']}"
    yield "Nodes", "{openvino_nodes} of {total_nodes} on OpenVINO".format_map(findings)
    if off := findings["operators_off_openvino"]:
        yield "Not on it", ", ".join(f"{op} ({n})" for op, n in sorted(off.items()))
    yield "Agreement", _agreement(findings)
    yield from _speed(findings)
    yield "Batching", _batching(findings["batching"])
    if findings["bf16"]:
        yield "bf16", _bf16(findings["bf16"])
    for warning in findings["warnings"]:
        yield "Warning", warning


def _agreement(findings: Findings) -> str:
    agreement = findings["agreement"]
    if not agreement["requests"]:
        if findings["provider"] == CPU:
            return "not compared"
        return "not compared yet: the server will compare its first real requests"
    if agreement["largest_difference"] is None:
        return "a shape or an integer differs from the CPU provider's"
    return (
        "differs from the CPU provider by at most {largest_difference:.1e} on "
        "{requests} requests; {tolerance:.0e} is allowed"
    ).format_map(agreement)


def _speed(findings: Findings) -> Iterator[tuple[str, str]]:
    speed = findings["speed"]
    if not speed:
        yield "Speed", "not timed: the model took no generated request. Try --shape"
        return
    shapes = findings["timed_shapes"].items()
    timed = ", ".join(f"{name} {list(shape)}" for name, shape in shapes)
    prompts = f"prompts that get {GENERATING['max_tokens']} tokens"
    hears = findings["task"] == "speech_recognition"
    yield "Timed on", timed or ("five seconds of speech" if hears else prompts)
    for provider, figures in speed.items():
        text = "{latency_ms:.2f} ms a request, {requests_a_second:,.1f} requests/s"
        yield "OpenVINO" if provider == OPENVINO else "CPU", text.format_map(figures)
    if findings["faster_provider"] != findings["provider"]:
        yield "Note", "the CPU provider is faster here, so the settings below pick it"


def _bf16(bf16: Findings) -> str:
    if bf16["problem"]:
        return f"not usable: {bf16['problem']}"
    text = f"{bf16['gain']:.2f}x the throughput"
    if bf16["gain"] < MIN_GAIN:
        return f"{text}, which does not pay"
    return f"{text}. `optimize` judges its answers, and writes such a version"


def _batching(batching: Findings) -> str:
    if not batching["safe"]:
        return f"not safe: {batching['reason']}"
    if batching["gain"] is None:
        return "safe"
    verdict = "and it pays" if batching["pays"] else "but it does not pay"
    gain = "{gain:.2f}x the throughput in batches of {requests}".format_map(batching)
    return f"safe, {verdict}: {gain}"
