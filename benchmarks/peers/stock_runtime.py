"""The obvious MLServer runtime for ONNX on OpenVINO: the baseline."""

import base64
import gzip

import numpy as np
import onnxruntime
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.codecs.numpy import to_datatype, to_dtype
from mlserver.types import InferenceRequest, InferenceResponse, ResponseOutput
from mlserver.utils import get_model_uri


class Stock(MLModel):
    async def load(self) -> bool:
        self._session = onnxruntime.InferenceSession(
            await get_model_uri(self.settings, ["model.onnx"]),
            providers=[("OpenVINOExecutionProvider", {"device_type": "CPU"})],
        )
        self._names = [output.name for output in self._session.get_outputs()]
        return True

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        zipped = getattr(payload.parameters, "content_type", None) == "np_gzip"
        feed = {}
        for tensor in payload.inputs:
            if zipped:
                raw = gzip.decompress(base64.b64decode(tensor.data[0]))
                array = np.frombuffer(raw, to_dtype(tensor))
                feed[tensor.name] = array.reshape(tensor.shape)
            else:
                feed[tensor.name] = NumpyCodec.decode_input(tensor)
        encode = _zip if zipped else NumpyCodec.encode_output
        outputs = list(map(encode, self._names, self._session.run(None, feed)))
        return InferenceResponse(model_name=self.name, outputs=outputs)


def _zip(name: str, array: np.ndarray) -> ResponseOutput:
    return ResponseOutput(
        name=name,
        datatype=to_datatype(array.dtype),
        shape=list(array.shape),
        parameters={"content_type": "np_gzip"},
        data=[base64.b64encode(gzip.compress(array.tobytes())).decode()],
    )
