"""Takes each real chat template in a folder through a tool call and its result."""

import argparse
import collections
import sys
import tempfile
from pathlib import Path

from mlserver_onnx_openvino.core.errors import LoadError
from tests.support.tool_trips import Trip

# The least share of the templates that must complete the trip.
FLOOR = 50 / 58


def outcome(path):
    with tempfile.TemporaryDirectory() as folder:
        try:
            trip = Trip(Path(folder), path.read_text())
        except LoadError as error:
            return "refused", str(error)
    if (tools := trip.encoder.tools) is None:
        return "refused", trip.encoder.tool_problem
    try:
        trip.complete()
        for seed in range(3):
            trip.complete_by_chance(seed)
    except Exception as error:
        return "FAILED", repr(error)
    return tools.description, type(tools.tool_format.syntax).__name__


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="one with .jinja files")
    counts = collections.Counter()
    for path in sorted(parser.parse_args().folder.glob("*.jinja")):
        result, detail = outcome(path)
        counts[result] += 1
        print(f"{path.stem:52} {result:8} {detail:.300}", flush=True)
    print(dict(counts))
    completed = counts["own"] + counts["general"]
    sys.exit(bool(counts["FAILED"]) or completed <= FLOOR * counts.total())


if __name__ == "__main__":
    main()
