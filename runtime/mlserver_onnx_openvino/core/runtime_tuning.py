"""Process-wide settings of Python that suit a server with threads beside its loop."""

import gc
import sys

# More objects than the requests in flight hold, so that those alone start no GC.
_GC_THRESHOLD = 10_000
_SWITCH_INTERVAL_SECONDS = 0.0005


def tune_process() -> None:
    # A full collection would otherwise walk all imported modules, a pause of 100 ms.
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)
    # An inference thread needs the GIL several times in each run, and by default a busy
    # event loop would keep it waiting for 5 ms each time.
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
