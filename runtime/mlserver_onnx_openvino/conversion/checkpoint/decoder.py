"""Writes the graph of a decoder, and its weights one strip of a tensor at a time.

The graph has the inputs and outputs of Optimum's exports, and ONNX Runtime's fused
operators. So any ONNX Runtime can run it.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, ValueInfoProto, helper

from ...graph import fused, storage
from ...graph.builder import MICROSOFT, Builder
from ...graph.external_data import WeightsFile
from ..matrix import Matrix
from ..products import BLOCK, look_up, multiply
from .families import DecoderConfig, Gemma
from .layout import EMBEDDINGS, FINAL_NORM, HEAD
from .rotary import Rotary
from .tensors import StoredTensor

GRAPH_FILE = "model.onnx"
_OPSET = 18
_IR_VERSION = 8


def write_decoder(
    config: DecoderConfig,
    tensors: Mapping[str, StoredTensor],
    bits: int | None,
    folder: Path,
) -> None:
    """`tensors` must have passed `check_weights`. Without `bits`, they become FP32."""
    writer = _Writer(config, tensors, bits, WeightsFile(folder / f"{GRAPH_FILE}_data"))
    storage.save(writer.model(), folder / GRAPH_FILE)


class _Writer:
    def __init__(
        self,
        config: DecoderConfig,
        tensors: Mapping[str, StoredTensor],
        bits: int | None,
        file: WeightsFile,
    ) -> None:
        self._config = config
        self._gemma = config if isinstance(config, Gemma) else None
        self._tensors = tensors
        self._bits = bits
        self._file = file
        self._builder = Builder(_OPSET, "decoder/", file)
        self._rotary_tables: dict[Rotary, list[str]] = {}
        # The embeddings, if they were written in FP32.
        self._table: TensorProto | None = None
        self._lengths = self._lengths_from_mask()

    def model(self) -> onnx.ModelProto:
        # The residual stream is the sum of these terms. The next norm adds them up.
        terms = [self._embed()]
        for layer in range(self._config.num_hidden_layers):
            terms = self._layer(layer, terms)
        normed, _ = self._norm(terms, FINAL_NORM)
        self._builder.op("Identity", self._logits(normed), outputs=["logits"])
        graph = helper.make_graph(self._builder.nodes, "decoder", *self._interface())
        model = helper.make_model(
            graph,
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid("", _OPSET)],
        )
        self._builder.add_weights_to(model)
        return model

    def _layer(self, layer: int, terms: Sequence[str]) -> list[str]:
        prefix = f"model.layers.{layer}."
        normed, stream = self._norm(terms, prefix + "input_layernorm.weight")
        attended = self._attention(layer, normed, prefix + "self_attn.")
        norm = prefix + "post_attention_layernorm.weight"
        if self._gemma:
            attended, _ = self._norm([attended], norm)
            norm = prefix + "pre_feedforward_layernorm.weight"
        normed, stream = self._norm([stream, attended], norm)
        result = self._mlp(normed, prefix + "mlp.")
        if self._gemma:
            norm = prefix + "post_feedforward_layernorm.weight"
            result, _ = self._norm([result], norm)
        return [stream, result]

    def _attention(self, layer: int, x: str, prefix: str) -> str:
        config = self._config
        parts = ["qkv"] if config.is_packed else ["q", "k", "v"]
        projections = [self._project(x, prefix, parts)]
        if config.has_head_norms:
            projections = self._with_normed_heads(projections[0], prefix)
        soft_cap = self._gemma.attn_logit_softcapping if self._gemma else None
        form = fused.AttentionForm(
            heads=config.num_attention_heads,
            cached_heads=config.cached_heads,
            scale=config.attention_scale,
            soft_cap=float(soft_cap or 0),
            window=config.window(layer) or -1,
            rotary_tables=self._tables_for(config.rotary(layer)),
        )
        past = _cache_names("past_key_values", layer)
        outputs = [self._builder.name(), *_cache_names("present", layer)]
        attended = fused.attention(
            self._builder, form, projections, past, self._lengths, outputs
        )
        return self._project(attended, prefix, ["o"])

    def _with_normed_heads(self, packed: str, prefix: str) -> list[str]:
        config = self._config
        size = config.head_size
        heads = (config.num_attention_heads, config.cached_heads, config.cached_heads)
        queries, keys, values = self._split(packed, [count * size for count in heads])

        def norm(x: str, name: str) -> str:
            weight = self._norm_weight(prefix + name)
            epsilon = config.rms_norm_eps
            return fused.rms_norm_of_heads(self._builder, x, weight, epsilon, size)

        return [norm(queries, "q_norm.weight"), norm(keys, "k_norm.weight"), values]

    def _mlp(self, x: str, prefix: str) -> str:
        op = self._builder.op
        parts = ["gate_up"] if self._config.is_packed else ["gate", "up"]
        packed = self._project(x, prefix, parts)
        gate, up = self._split(packed, [self._config.intermediate_size] * 2)
        if self._gemma:
            activated = op("FastGelu", gate, domain=MICROSOFT)
        else:
            activated = op("Mul", gate, op("Sigmoid", gate))
        return self._project(op("Mul", activated, up), prefix, ["down"])

    def _embed(self) -> str:
        builder = self._builder
        table = Matrix(self._tensors[EMBEDDINGS])
        if self._bits and table.columns % BLOCK == 0:
            embedded = look_up(builder, "input_ids", table)
        else:
            self._table = self._in_floats(table)
            embedded = builder.op("Gather", self._table.name, "input_ids")
        if self._gemma:
            scale = builder.weight(np.float32(math.sqrt(table.columns)))
            return builder.op("Mul", embedded, scale)
        return embedded

    def _logits(self, x: str) -> str:
        builder = self._builder
        is_tied = self._config.tie_word_embeddings
        if is_tied and self._table and not self._bits:
            logits = fused.multiply_by_transposed(builder, x, builder.view(self._table))
        else:
            head = Matrix(self._tensors[EMBEDDINGS if is_tied else HEAD])
            # 4 bits harm this product most, so it keeps 8.
            logits = self._multiply(x, head, 8 if self._bits else None)
        if self._gemma and (cap := self._gemma.final_logit_softcapping):
            limit = builder.weight(np.float32(cap))
            squeezed = builder.op("Tanh", builder.op("Div", logits, limit))
            return builder.op("Mul", squeezed, limit)
        return logits

    def _project(self, x: str, prefix: str, parts: Sequence[str]) -> str:
        """Adds one product for all of these projections of `x`."""
        tensors = self._tensors
        names = [f"{prefix}{part}_proj" for part in parts]
        matrix = Matrix(*(tensors[f"{name}.weight"] for name in names))
        product = self._multiply(x, matrix, self._bits)
        if f"{names[0]}.bias" not in tensors:
            return product
        bias = np.concatenate([tensors[f"{name}.bias"][:] for name in names])
        return self._builder.op("Add", product, self._builder.weight(bias))

    def _multiply(self, x: str, matrix: Matrix, bits: int | None) -> str:
        if bits:
            return multiply(self._builder, x, matrix, bits)
        rows = self._in_floats(matrix)
        return fused.multiply_by_transposed(self._builder, x, rows.name)

    def _in_floats(self, matrix: Matrix) -> TensorProto:
        shape = (matrix.rows, matrix.columns)
        name = self._builder.name()
        tensor = self._file.add_strips(name, TensorProto.FLOAT, shape, matrix.strips())
        self._builder.weights.append(tensor)
        return tensor

    def _norm(self, terms: Sequence[str], name: str) -> tuple[str, str]:
        """Returns the norm of the sum of one or two terms, and that sum."""
        weight = self._norm_weight(name)
        epsilon = self._config.rms_norm_eps
        if len(terms) == 1:
            return fused.rms_norm(self._builder, terms[0], weight, epsilon), terms[0]
        return fused.rms_norm_of_sum(self._builder, terms, weight, epsilon)

    def _norm_weight(self, name: str) -> str:
        values = self._tensors[name][:]
        return self._builder.weight(values + 1 if self._gemma else values)

    def _split(self, x: str, widths: Sequence[int]) -> list[str]:
        builder = self._builder
        outputs = [builder.name() for _ in widths]
        builder.op("Split", x, builder.ints(*widths), outputs=outputs, axis=-1)
        return outputs

    def _tables_for(self, rotary: Rotary | None) -> list[str]:
        if rotary is None:
            return []
        if rotary not in self._rotary_tables:
            tables = rotary.tables(self._config.head_size)
            self._rotary_tables[rotary] = list(map(self._builder.weight, tables))
        return self._rotary_tables[rotary]

    def _lengths_from_mask(self) -> list[str]:
        """Returns each row's last position, and the length of the longest row."""
        builder = self._builder
        counts = builder.on_axes("ReduceSum", "attention_mask", [1], keepdims=0)
        last = builder.op("Sub", counts, builder.ints(1))
        shape = builder.op("Shape", "attention_mask")
        longest = builder.op("Gather", shape, builder.constant(1, TensorProto.INT64))
        return [builder.cast(each, TensorProto.INT32) for each in (last, longest)]

    def _interface(self) -> tuple[list[ValueInfoProto], list[ValueInfoProto]]:
        config = self._config
        value = helper.make_tensor_value_info

        def cache(prefix: str, length: str) -> list[ValueInfoProto]:
            shape: list[str | int] = [
                "batch",
                config.cached_heads,
                length,
                config.head_size,
            ]
            return [
                value(name, TensorProto.FLOAT, shape)
                for layer in range(config.num_hidden_layers)
                for name in _cache_names(prefix, layer)
            ]

        inputs = [
            value("input_ids", TensorProto.INT64, ["batch", "length"]),
            value("attention_mask", TensorProto.INT64, ["batch", "total_length"]),
            *cache("past_key_values", "past_length"),
        ]
        outputs = [
            value("logits", TensorProto.FLOAT, ["batch", "length", config.vocab_size]),
            *cache("present", "total_length"),
        ]
        return inputs, outputs


def _cache_names(prefix: str, layer: int) -> list[str]:
    return [f"{prefix}.{layer}.key", f"{prefix}.{layer}.value"]
