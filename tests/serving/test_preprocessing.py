import asyncio
import time

import numpy as np
import pytest

from mlserver_onnx_openvino.core.errors import TimedOut
from mlserver_onnx_openvino.core.messages import InferRequest
from mlserver_onnx_openvino.serving.preprocessing import Preprocessor
from mlserver_onnx_openvino.serving.threads import WorkerThreads
from np_gzip_core.limits import max_request_bytes


async def test_no_more_is_prepared_while_a_size_limit_of_tensors_waits():
    def enlarge(*_):
        return {"x": np.empty(max_request_bytes() // 2, np.uint8)}

    def prepare(seconds=30):
        request = InferRequest("id", {}, {}, False, time.monotonic() + seconds)
        return asyncio.create_task(preprocessor.prepare(request))

    preprocessor = Preprocessor(enlarge, WorkerThreads(1), 1)
    (_, size), _ = await asyncio.gather(prepare(), prepare())
    third = prepare()
    with pytest.raises(TimedOut):
        await prepare(0.1)
    assert not third.done()
    preprocessor.release(size)
    await third
