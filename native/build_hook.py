"""Has every install compile the operators, where they can run."""

import platform
import runpy
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeOperators(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            return
        # Hatch runs this file by its path, so its neighbour cannot be imported.
        compiler = runpy.run_path(str(Path(__file__).with_name("compiler.py")))
        libraries = compiler["compile_libraries"](compiler["ZIG"], compiler["PACKAGE"])
        root = Path(__file__).parents[1]
        build_data["artifacts"] += [str(path.relative_to(root)) for path in libraries]
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-manylinux_2_28_x86_64"
