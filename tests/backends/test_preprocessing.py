import asyncio
import time
from types import SimpleNamespace

import numpy as np
import pytest

from mlserver_onnx_openvino.backends.preprocessing import Collator
from mlserver_onnx_openvino.core.errors import TimedOut
from mlserver_onnx_openvino.core.threads import WorkerThreads
from np_gzip_core.limits import max_request_bytes


async def test_no_more_is_prepared_while_a_size_limit_of_tensors_waits():
    def enlarge(*_):
        return {"x": np.empty(max_request_bytes() // 2, np.uint8)}

    def prepare(seconds=30):
        return asyncio.create_task(collator.collate(None, time.monotonic() + seconds))

    collator = Collator(SimpleNamespace(collate=enlarge), WorkerThreads(1))
    (_, size), _ = await asyncio.gather(prepare(), prepare())
    third = prepare()
    with pytest.raises(TimedOut):
        await prepare(0.1)
    assert not third.done()
    collator.release(size)
    await third
