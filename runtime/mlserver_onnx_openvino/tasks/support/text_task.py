"""The base of the tasks whose items are texts or pairs, which are batched by tokens."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ...config.exports import is_cache
from ...config.hub.model_config import read_config
from ...config.settings import Count, Options
from ...core.errors import InvalidRequest, LoadError, RequestError
from ...core.logs import logger, printable
from ...core.messages import InferRequest
from ...core.parameters import Parameters, TokenLimit
from ...core.tensors import Array, Tensors
from ...engine.engine import Engine
from ...engine.runner import SplitBatch
from ...scheduling.tokens import Text, TextLimits, TokenBatching
from ..base import GraphTask, TaskModel
from ..requests import Tokenization, TokenizeRequest
from .tokenizing import tokenized

# A tiny text becomes a whole vector, so the request size limit is no bound here.
MAX_TEXTS = 16384
# Texts are tokenised in groups of this many.
_GROUP = 64
# Less than this takes about as long as the trip to a thread would.
_QUICK_BYTES = 1024
_QUICK_TEXTS = 8
# A padded text's row may differ by this share of its largest value.
_PADDING_TOLERANCE = 2e-3
_SAMPLE = "The old bridge over the river was rebuilt in 2 years."


class LengthOptions(Options):
    max_length: Count | None = None


class TextOptions(LengthOptions):
    truncate: bool = False
    output: str | None = None


class TextParameters(Parameters):
    truncate: bool | None = None
    # This is vLLM's key. It cuts a text to this many tokens, with the special ones.
    truncate_prompt_tokens: TokenLimit | None = None

    @property
    def asks_to_cut(self) -> bool | None:
        """None leaves that to the model's settings."""
        return True if self.truncate_prompt_tokens else self.truncate

    @property
    def is_framed(self) -> bool:
        """Whether a text gets the tokenizer's special tokens."""
        return True


# The ids of a text or of a pair, and any texts that those came from.
Parts = tuple[Sequence[Sequence[int]], Sequence[str]]


class TextTask(GraphTask):
    """Its items are `Text`s. Those of all requests are collated together."""

    def __init__(self, options: LengthOptions, model: TaskModel) -> None:
        from .tokens import Tokens, other_inputs

        self.config = read_config(model.folders)
        inputs = model.plan.signature.inputs
        self.tokens = Tokens(model, self.config, options.max_length)
        self.max_length = self.tokens.max_length
        self._truncates = isinstance(options, TextOptions) and options.truncate
        self._model_name = model.name
        if others := [s for s in other_inputs(inputs) if not is_cache(s.name)]:
            raise LoadError(f"the pipeline has no value for input {others[0].name!r}")
        if self.tokens.width > 0 and all(s.name != "attention_mask" for s in inputs):
            raise LoadError(
                "a graph of fixed length needs 'attention_mask', to hide padding"
            )

    def is_quick(self, request: InferRequest) -> bool:
        if request.body:
            return request.size <= _QUICK_BYTES
        arrays = request.inputs.values()
        return (
            sum(array.size for array in arrays) <= _QUICK_TEXTS
            and sum(len(text) for array in arrays for text in array) <= _QUICK_BYTES
        )

    def tokenize(self, body: TokenizeRequest) -> Tokenization:
        return tokenized(body, self.tokens.setup, self.tokens.max_length)

    def collate(self, items: Sequence[Text]) -> Tensors:
        return self.tokens.collate(items)

    def policy(self, engine: Engine, max_batch_tokens: int) -> TokenBatching:
        """Texts share runs only as far as that leaves their results alone."""
        name = self._model_name
        width = self.tokens.width
        rows = engine.max_batch_size or sys.maxsize
        reason = engine.plan.unbatched_reason
        end = self._pooled_token(engine) if reason else None
        if reason and end is None:
            logger.warning(
                "model %r runs each text alone, as %s", name, printable(reason)
            )
            rows = 1
        pads = width < 0 and rows > 1 and self._hides_padding(engine)
        if width < 0 and rows > 1 and not pads:
            logger.warning(
                "model %r runs only texts of equal length together, as padding changes "
                "its results",
                name,
            )
        limits = TextLimits(max_batch_tokens, rows, pads, width, end)
        return TokenBatching(limits, self.collate, self.split)

    def _pooled_token(self, engine: Engine) -> int | None:
        """Returns the end token, if the model is BART's classifier and hides padding.

        That graph gathers the end tokens of all rows, and splits them equally among the
        rows. So its rows are independent only if each has the same number of end
        tokens.
        """
        config = self.config
        is_bart = config.model_type in ("bart", "mbart") and self.tokens.rows < 0
        if is_bart and config.is_for("ForSequenceClassification"):
            return self.tokens.setup.end_id if self._hides_padding(engine) else None
        return None

    def numbers_of(self, result: Any) -> Array:
        """Returns what the graph has given for one item, from its result."""
        return np.asarray(result)

    def _hides_padding(self, engine: Engine) -> bool:
        def results(*texts: Text) -> list[Array]:
            run = engine.runner.run(0, self.collate(texts), batched=len(texts) > 1)
            return list(map(self.numbers_of, self.split(run.outputs, texts)))

        (ids,) = self.tokens.tokenise([_SAMPLE])
        short, long = (self.tokens.assemble([part]) for part in (ids[:1], ids * 3))
        try:
            pairs = zip(
                results(short) + results(long), results(short, long), strict=True
            )
        except (RequestError, SplitBatch):
            return False
        return all(
            np.abs(alone - shared).max() <= _PADDING_TOLERANCE * np.abs(alone).max()
            for alone, shared in pairs
        )

    def tokenised(self, *sides: Sequence[str]) -> Iterator[Parts]:
        """Tokenises texts or pairs. Each of `sides` has one text of each pair."""
        ids = zip(*map(self.tokens.tokenise, sides), strict=True)
        return zip(ids, zip(*sides, strict=True), strict=True)

    def assembled(
        self,
        name: str,
        count: int,
        parameters: TextParameters,
        parts_of: Callable[[slice], Iterable[Parts]],
    ) -> Iterator[Text]:
        """`parts_of` gives the text or the pair at each index of a slice."""
        if not 1 <= count <= MAX_TEXTS:
            raise InvalidRequest(
                f"input {name!r}: expected 1 to {MAX_TEXTS} texts, got {count}"
            )
        for start in range(0, count, _GROUP):
            group = parts_of(slice(start, start + _GROUP))
            for index, parts in enumerate(group, start):
                yield self.assemble(name, index, parameters, parts)

    def assemble(
        self, name: str, index: int, parameters: TextParameters, parts: Parts
    ) -> Text:
        """Assembles one element of the named input, and names it in any error."""
        truncate = parameters.asks_to_cut
        length = max(parameters.truncate_prompt_tokens or 0, 0)
        try:
            may_cut = self._truncates if truncate is None else truncate
            return self.tokens.assemble(
                parts[0], may_cut, parts[1], length, parameters.is_framed
            )
        except InvalidRequest as error:
            raise error.within(f"element {index} of input {name!r}") from None
