"""The verifying process. Its one argument is the path of the workspace."""

import sys
from pathlib import Path

from ..core.processes import become_child

if __name__ == "__main__":
    become_child()
    from .verifier import verify_here

    verify_here(Path(sys.argv[1]))
