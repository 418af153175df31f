"""Runs work that may crash in a process of its own."""

import multiprocessing
import os
import resource

import psutil


def in_child(work, spare_bytes=4 << 30):
    """Returns the signal that ended it, or 0."""
    if not (child := os.fork()):
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            limit = psutil.Process().memory_info().data + spare_bytes
            _, most = resource.getrlimit(resource.RLIMIT_DATA)
            resource.setrlimit(resource.RLIMIT_DATA, (limit, most))
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            work()
        except BaseException:
            os.abort()
        os._exit(0)
    return -os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def on_two_cores(function, items):
    """As `map`. Call it before this process has any threads."""
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.map(function, items, chunksize=1)
