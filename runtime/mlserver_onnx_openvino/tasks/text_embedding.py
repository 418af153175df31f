"""`text_embedding`: text in, one vector out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import PositiveInt

from ..config.exports import EMBEDDING_OUTPUTS
from ..config.hub.folder import find
from ..config.hub.sentence import Modules, Pooling, read_modules, read_wrapper
from ..core.errors import InvalidRequest, LoadError
from ..core.messages import InferRequest
from ..core.strings import decoded
from ..core.tensors import Array, Tensors, TensorSpec, listed
from ..scheduling.tokens import Text
from .agreement import COSINE
from .base import TaskModel, choose_output
from .detection import ModelMetadata
from .requests import EmbeddingRequest
from .support.text_task import Parts, TextOptions, TextParameters, TextTask

_SENTENCE_VECTOR = "sentence_embedding"
_TOKEN_VECTORS = ("token_embeddings", "last_hidden_state")
# The names that sentence-transformers looks for, by Cohere's word for the same thing.
_PROMPTS_OF_INPUT_TYPES = {
    "search_query": ("query",),
    "search_document": ("document", "passage", "corpus"),
}
# Each takes the vectors of a text's tokens, and the position of the first of them.
_POOL: dict[Pooling, Callable[[Array, int], Any]] = {
    "cls": lambda vectors, _: vectors[0],
    "max": lambda vectors, _: vectors.max(axis=0),
    "mean": lambda vectors, _: vectors.mean(axis=0),
    "mean_sqrt_len": lambda vectors, _: vectors.sum(axis=0) / len(vectors) ** 0.5,
    "weighted_mean": lambda vectors, first: np.average(
        vectors, axis=0, weights=np.arange(len(vectors)) + first + 1
    ),
    "last_token": lambda vectors, _: vectors[-1],
}


class _Options(TextOptions):
    pooling: Pooling | None = None
    normalize: bool | None = None
    prefix: str | None = None


class _Parameters(TextParameters):
    dimensions: PositiveInt | None = None
    prompt_name: str | None = None
    add_special_tokens: bool = True
    # None leaves this to the model's files.
    normalize: bool | None = None

    @property
    def is_framed(self) -> bool:
        return self.add_special_tokens


class TextEmbedding(TextTask):
    name = "text_embedding"
    operation = "embeddings"
    options_type = _Options
    parameters_type = _Parameters
    measure = COSINE
    inputs = (TensorSpec("text_input", "BYTES", (-1,)),)

    @staticmethod
    def detect(metadata: ModelMetadata) -> bool:
        outputs = metadata.outputs
        has_modules = find(metadata.folders, "modules.json")
        is_part = metadata.config.is_encoder_decoder and not has_modules
        has_vectors = not (EMBEDDING_OUTPUTS.isdisjoint(outputs) or "logits" in outputs)
        return metadata.takes_only_text and (
            _SENTENCE_VECTOR in outputs or (has_vectors and not is_part)
        )

    def __init__(self, options: _Options, model: TaskModel) -> None:
        self._options = options
        self._model = model
        modules = read_modules(model.folders)
        wrapper = read_wrapper(model.folders)
        if wrapper.model_type not in ("", "SentenceTransformer"):
            raise LoadError(f"text_embedding cannot serve a {wrapper.model_type}")
        super().__init__(options, model)
        self._prompts = {name: text or "" for name, text in wrapper.prompts.items()}
        default = self._prompts.get(wrapper.default_prompt_name or "", "")
        self._prefix = default if options.prefix is None else options.prefix
        self._skips_prefix = not modules.include_prompt
        output = self._choose_output(modules)
        self._output = output.name
        shape = list(output.shape or ())
        self._pooling = self._choose_pooling(modules) if len(shape) == 3 else ()
        is_finished = output.name == _SENTENCE_VECTOR and not options.output
        choices = (options.normalize, modules.normalize, not is_finished)
        self._normalizes = next(choice for choice in choices if choice is not None)
        self._cut = wrapper.truncate_dim
        width = max(-1, shape[-1] * max(len(self._pooling), 1))
        self._width = min(width, self._cut or width)
        self.outputs = [TensorSpec("embedding", "FP32", (-1, self._width))]

    def _choose_output(self, modules: Modules) -> TensorSpec:
        options = self._options
        has_prefix = any([self._prefix, *self._prompts.values()])
        # The graph's own vector is pooled in its own way, and over all tokens.
        must_pool = options.pooling or (self._skips_prefix and has_prefix)
        defaults = (
            [*_TOKEN_VECTORS, _SENTENCE_VECTOR]
            if must_pool
            else [_SENTENCE_VECTOR, *_TOKEN_VECTORS]
        )
        output = choose_output(self._model, options.output, *defaults)
        shape = list(output.shape or ())
        is_score = (
            output.name == "logits"
            or shape[-1:] == [1]
            or (len(shape) == 2 and self.config.is_for("ForSequenceClassification"))
        )
        if is_score and not (options.output and shape[-1:] != [1]):
            raise LoadError(
                f"text_embedding: output {output.name!r} holds scores, not vectors. "
                "Use the pipeline rerank or text_classification"
            )
        if self.config.is_for("WithProjection") and not options.output:
            raise LoadError(
                "its vectors come from a projection: set the pipeline's `output` to "
                "the one that has them, such as text_embeds"
            )
        if len(shape) not in (2, 3):
            raise LoadError(
                f"text_embedding: expected output {output.name!r} to have rank 2 or 3"
            )
        if modules.unsupported and output.name != _SENTENCE_VECTOR:
            raise LoadError(
                f"modules.json has the module {modules.unsupported}, which is not in "
                "the graph. Export with `optimum-cli export onnx --library-name "
                "sentence_transformers`, and set no `pooling`"
            )
        if len(shape) == 2 and self._skips_prefix and has_prefix:
            raise LoadError(
                "the pooling has include_prompt false, but the graph pools all tokens"
            )
        return output

    def _choose_pooling(self, modules: Modules) -> tuple[Pooling, ...]:
        if self._options.pooling:
            return (self._options.pooling,)
        if modules.pooling:
            return modules.pooling
        raise LoadError(
            "no file says how to pool its tokens. Add the original model's "
            "modules.json, 1_Pooling/config.json and sentence_bert_config.json, or "
            'set "pipeline": {"type": "text_embedding", "pooling": "mean"} in '
            "parameters.extra, with the pooling that the model's card names"
        )

    def preprocess(
        self, request: InferRequest, parameters: _Parameters
    ) -> Iterator[Text]:
        body = request.body
        tokens = self.tokens
        texts: Any = (
            body.texts
            if isinstance(body, EmbeddingRequest)
            else request.inputs["text_input"]
        )
        kind = body.input_type if isinstance(body, EmbeddingRequest) else None
        names = (kind, *_PROMPTS_OF_INPUT_TYPES.get(kind or "", ()))
        prompt_name = next(
            (name for name in names if self._prompts.get(name or "")), None
        )
        prefix = self._prefix_for(parameters.prompt_name or prompt_name)
        _check_dimensions(parameters.dimensions, self._width)

        def parts_of(group: slice) -> Iterator[Parts]:
            if isinstance(texts[0], list):
                start = tokens.tokenise([prefix])[0]
                rows = map(tokens.without_specials, texts[group])
                return (([[*start, *ids]], ()) for ids in rows)
            strings = decoded(texts[group], "text_input")
            return self.tokenised([prefix + text for text in strings])

        skipped = 0
        if prefix and self._skips_prefix:
            skipped = tokens.leading_tokens(prefix, parameters.is_framed)
        for text in self.assembled("text_input", len(texts), parameters, parts_of):
            yield replace(text, skipped=skipped) if skipped else text

    def split(self, outputs: Tensors, texts: Sequence[Text]) -> list[Array]:
        vectors = outputs[self._output].astype(np.float32, copy=False)
        if not self._pooling:
            return list(vectors[: len(texts)])
        rows = np.zeros((len(texts), len(self._pooling), vectors.shape[2]), np.float32)
        for row, text in enumerate(texts):
            kept = vectors[row, text.skipped : len(text.ids)]
            if len(kept):
                rows[row] = [_POOL[name](kept, text.skipped) for name in self._pooling]
        return list(rows.reshape(len(texts), -1))

    def postprocess(
        self, results: Sequence[Array], request: InferRequest, parameters: _Parameters
    ) -> Tensors:
        rows = np.array(results)
        count = parameters.dimensions
        normalizes = self._normalizes
        if parameters.normalize is not None:
            normalizes = parameters.normalize
        if parameters.normalize is False and not self._pooling and _are_unit(rows):
            raise InvalidRequest(
                "parameter 'normalize': the model's graph gives only normalised vectors"
            )
        vectors = (_unit(rows) if normalizes else rows)[:, : self._cut]
        _check_dimensions(count, vectors.shape[1])
        if count and count < vectors.shape[1]:
            # As OpenAI does, a vector of length 1 is scaled to that length again.
            vectors = vectors[:, :count]
            vectors = _unit(vectors) if normalizes or _are_unit(rows) else vectors
        return {"embedding": np.ascontiguousarray(vectors)}

    def _prefix_for(self, name: str | None) -> str:
        if name is None:
            return self._prefix
        if name not in self._prompts:
            raise InvalidRequest(
                f"parameter 'prompt_name': expected one of {listed(self._prompts)}, "
                f"got {name!r:.40}"
            )
        return self._prompts[name]


def _check_dimensions(count: int | None, width: int) -> None:
    if count and 0 < width < count:
        raise InvalidRequest(
            f"parameter 'dimensions': expected at most {width}, got {count}"
        )


def _are_unit(vectors: Array) -> bool:
    return bool(np.abs(np.linalg.norm(vectors, axis=1) - 1).max() < 1e-3)


def _unit(vectors: Array) -> Array:
    scaled: Array = vectors / np.maximum(
        np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12
    )
    return scaled


TASK = TextEmbedding
