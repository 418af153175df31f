"""The delays between restarts."""

import asyncio
from unittest import mock

from mlserver_onnx_openvino.ipc.restart import keep_running


async def test_the_delay_doubles_up_to_a_limit_until_a_process_works(monkeypatch):
    sleep = mock.AsyncMock()
    monkeypatch.setattr(asyncio, "sleep", sleep)
    outcomes = [False] * 9 + [True, False]

    async def run_process():
        return outcomes.pop(0)

    await keep_running(run_process, lambda: bool(outcomes))
    delays = [call.args[0] for call in sleep.await_args_list]
    assert delays == [0, 0.5, 1, 2, 4, 8, 16, 30, 30, 0]
