"""Explains an ONNX Runtime that is not the one that this package installed.

Its builds have different names on PyPI but the same files, so installing one
overwrites another, and removing either then removes both.
"""

import importlib.metadata

_OURS = "onnxruntime-openvino"


def why_openvino_is_missing() -> str:
    installed = {
        each.name.lower().replace("_", "-"): each.version
        for each in importlib.metadata.distributions()
        if "onnxruntime" in (each.read_text("top_level.txt") or "").split()
    }
    if _OURS not in installed:
        return "this installation of ONNX Runtime has no OpenVINO provider"
    others = " and ".join(sorted(installed.keys() - {_OURS}))
    cause = f"{others} has overwritten" if others else "another package has removed"
    uninstall = f"pip uninstall -y {' '.join(sorted(installed))}"
    install = f"pip install {_OURS}=={installed[_OURS]}"
    return (
        f"{cause} the files of {_OURS}. To repair that, run `{uninstall}` and then "
        f"`{install}`"
    )
