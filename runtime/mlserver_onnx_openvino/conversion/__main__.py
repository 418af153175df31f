"""The converting process. Its one argument is the folder that has the order."""

import logging
import sys
from pathlib import Path

from ..core.processes import become_child

if __name__ == "__main__":
    become_child()
    # The quantiser's advice is for those who call it themselves.
    logging.disable()
    from .converter import convert_here

    convert_here(Path(sys.argv[1]))
