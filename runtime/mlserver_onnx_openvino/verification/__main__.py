"""The verifying process. Its one argument is the path of the workspace."""

import resource
import sys
from pathlib import Path

from .verifier import verify_here

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    verify_here(Path(sys.argv[1]))
