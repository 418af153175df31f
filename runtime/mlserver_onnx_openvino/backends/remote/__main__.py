"""A model's own process. Its one argument comes from `ModelProcess`."""

import json
import logging
import signal
import socket
import sys
import time

from ...core.processes import become_child

if __name__ == "__main__":
    started, parent = time.monotonic(), become_child()
    # A service manager signals all our processes, and this one is needed for the drain.
    signal.signal(signal.SIGTERM, lambda *_: None)
    given = json.loads(sys.argv[1])
    import uvloop

    from .own_process import serve

    # A pipeline can import here what it could import in the server.
    sys.path[:] = given["path"]
    for name, level in given["levels"].items():
        logging.getLogger(name).setLevel(level)
    end = socket.socket(fileno=given["socket"])
    end.set_inheritable(False)
    uvloop.run(serve(end, parent, time.monotonic() - started))
