"""The entry point of a front end's process. `ChildProcess` starts it."""

from ..core.processes import become_child

if __name__ == "__main__":
    become_child()

    from ..ipc.process import enter_child

    ends = enter_child()

    import uvloop

    from .frontend import serve

    uvloop.run(serve(*ends))
