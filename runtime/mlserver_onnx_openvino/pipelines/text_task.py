"""What the pipelines share that turn each text, or each pair, into a row of numbers."""

import abc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..core.errors import InvalidRequest, LoadError
from ..core.exports import is_cache
from ..core.parameters import flag
from ..core.settings import Count, Options
from ..core.tensors import Array, Tensors
from ..scheduling.texts import Text
from .common import BuiltIn
from .hub.config import Config

if TYPE_CHECKING:
    from .tokens import Tokens

# A tiny text becomes a whole vector, so the request size limit is no bound here.
MOST_TEXTS = 16384
# Texts are tokenised in groups of this many, so that requests take turns at that too.
_GROUP = 64


class TextOptions(Options):
    max_length: Count | None = None
    truncate: bool = False
    output: str | None = None


# The ids of a text or of a pair, and any texts that those came from.
Parts = tuple[Sequence[Sequence[int]], Sequence[str]]


class TextTask(BuiltIn, abc.ABC):
    """Instead of `preprocess` and `postprocess`, it has three steps around the graph:

    `texts` tokenises a request. The scheduler then mixes the texts of all requests, and
    calls `tokens.collate` and `rows` for each run. `reply` gets a request's own rows.
    """

    tokens: "Tokens"
    # The default of the request parameter `truncate`.
    truncates: bool

    @abc.abstractmethod
    def texts(
        self, inputs: Tensors, parameters: Mapping[str, Any]
    ) -> Iterator[list[Text]]:
        """A request's texts, a group at a time. It checks the parameters first."""

    @abc.abstractmethod
    def rows(self, outputs: Tensors, texts: Sequence[Text]) -> Array:
        """One row for each text, from the outputs of their run."""

    @abc.abstractmethod
    def reply(self, rows: Array, parameters: Mapping[str, Any]) -> Tensors: ...

    def collate(self, texts: Sequence[Text]) -> Tensors:
        return self.tokens.collate(texts)

    def load_tokens(self, config: Config, options: TextOptions) -> None:
        # This needs the extra `text`, and the server has to start without it.
        from .tokens import Tokens, other_inputs

        self.tokens = Tokens(self, config, options.max_length)
        self.max_length, self.truncates = self.tokens.max_length, options.truncate
        others = [s for s in other_inputs(self.graph_inputs) if not is_cache(s.name)]
        if others:
            raise LoadError(f"the pipeline has no value for input {others[0].name!r}")
        has_mask = any(spec.name == "attention_mask" for spec in self.graph_inputs)
        if self.tokens.width > 0 and not has_mask:
            raise LoadError(
                "a graph of fixed length needs 'attention_mask', to hide padding"
            )

    def tokenised(self, *sides: Sequence[str]) -> Iterator[Parts]:
        """Each side has one text of each pair. A single side has single texts."""
        ids = zip(*map(self.tokens.tokenise, sides), strict=True)
        return zip(ids, zip(*sides, strict=True), strict=True)

    def in_groups(
        self,
        name: str,
        count: int,
        parameters: Mapping[str, Any],
        parts_of: Callable[[slice], Iterable[Parts]],
    ) -> Iterator[list[Text]]:
        """`parts_of` gives the text or the pair at each index of a slice."""
        may_cut = flag(parameters, "truncate", self.truncates)
        if not 1 <= count <= MOST_TEXTS:
            raise InvalidRequest(
                f"input {name!r}: expected 1 to {MOST_TEXTS} texts, got {count}"
            )
        for start in range(0, count, _GROUP):
            group = []
            for index, (parts, sources) in enumerate(
                parts_of(slice(start, start + _GROUP)), start
            ):
                try:
                    group.append(self.tokens.assemble(parts, may_cut, sources))
                except InvalidRequest as error:
                    raise error.within(f"element {index} of input {name!r}") from None
            yield group
