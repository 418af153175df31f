"""Holds back a model's threads, so that a test does not depend on their speed."""

import asyncio
import contextlib
import threading

from mlserver_onnx_openvino.generation.prefill_queue import PrefillQueue


@contextlib.contextmanager
def held_back(monkeypatch, owner, method):
    """Makes each call of the method wait until the block has ended."""
    original = getattr(owner, method)
    released = threading.Event()
    entered = threading.Event()

    def wait_then_call(*arguments, **options):
        entered.set()
        released.wait()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, wait_then_call)
    try:
        yield entered
    finally:
        released.set()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


async def first_to_finish(*tasks):
    order = []
    for task in tasks:
        task.add_done_callback(order.append)
    await asyncio.gather(*tasks)
    return order[0]


def watch_prefills(monkeypatch, note):
    """Calls `note` with each feed of a prefill, once the scheduler has planned it."""
    next_feeds = PrefillQueue.next_feeds

    def plan_and_note(*arguments):
        feeds = next_feeds(*arguments)
        for feed in feeds:
            note(feed)
        return feeds

    monkeypatch.setattr(PrefillQueue, "next_feeds", plan_and_note)
