"""A model's own process. `ChildProcess` starts it."""

import time

from ...core.processes import become_child

if __name__ == "__main__":
    started = time.monotonic()
    parent = become_child()

    from ...ipc.process import enter_child

    ends = enter_child()

    import uvloop

    from .own_process import serve

    uvloop.run(serve(*ends, parent, time.monotonic() - started))
