"""A `model.py` for Triton that embeds texts, on the session of `triton_model.py`."""

import os
from typing import Any

import graph_model
import numpy as np
import triton_python_backend_utils as backend
from tokenizers import Tokenizer

LONGEST = 256


class TritonPythonModel(graph_model.TritonPythonModel):
    def initialize(self, arguments: dict[str, str]) -> None:
        super().initialize(arguments)
        path = os.path.join(arguments["model_repository"], "1", "tokenizer.json")
        self._tokenizer = Tokenizer.from_file(path)
        self._tokenizer.enable_padding()
        self._tokenizer.enable_truncation(LONGEST)

    def execute(self, requests: list[Any]) -> list[Any]:
        tensors = (backend.get_input_tensor_by_name(r, "text_input") for r in requests)
        texts = [tensor.as_numpy().item().decode() for tensor in tensors]
        found = self._tokenizer.encode_batch_fast(texts)
        feed = {
            "input_ids": np.array([each.ids for each in found]),
            "attention_mask": np.array([each.attention_mask for each in found]),
        }
        (rows,) = self._session.run(["sentence_embedding"], feed)
        return [
            backend.InferenceResponse([backend.Tensor("embedding", row[None])])
            for row in rows
        ]
