"""From a request's texts, messages or token ids to the sequences to generate."""

import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...core.errors import InvalidRequest, LoadError
from ...core.exports import CannotGenerate
from ...core.messages import COMPLETION, TOKEN_IDS, Chat, Completion, TokenIds
from ...core.paths import without_paths
from ...core.resources import memory_limit
from ...core.settings import Count, Options, parse_options
from ...core.tensors import Tensors
from ...engine.decoding.decoder import Prompt
from ...scheduling.generation.jobs import SequenceSpec
from ..hub.chat_template import ChatTemplate, NoChatTemplate
from ..hub.config import read_config
from ..hub.generation_config import read_generation_config
from ..hub.tokenizer import FastVocabulary, read_tokenizer
from ..long_texts import most_characters, too_many_characters
from ..tokens import decoded
from . import token_tensors
from .base import Generator
from .chat import ChatEncoder
from .context import Context, longest_within
from .detokenizer import Detokenizer, Stops
from .parameters import Parameters

_MOST_PROMPTS = 1024
# By default, the caches may take a quarter of the container's memory.
_MEMORY_SHARE = 4
# How many tokens are made if neither the request nor the model says. OpenAI's chat has
# no such limit.
_USUAL_TOKENS, _USUAL_COMPLETION_TOKENS = 256, 16


class _Options(Options):
    prefix: str | None = None
    max_length: Count | None = None
    max_cache_bytes: Count | None = None


class TextGeneration(Generator):
    def __init__(self, **options: Any) -> None:
        self._options = parse_options(_Options, options, "pipeline")

    def load(self) -> None:
        options, config = self._options, read_config(self.folders)
        self._setup = read_tokenizer(self.folders, config)
        if self.plan.generation is None:
            cause = self.plan.generation_problem or "it has no KV cache"
            raise CannotGenerate(cause).explained()
        self._layout = layout = self.plan.generation.layout
        self._prefix = options.prefix
        if self._prefix is None:
            self._prefix = config.prefix if layout.has_encoder else ""
        self._load_generation_config()
        self._load_chat_template()
        self.cache_bytes = options.max_cache_bytes or memory_limit() // _MEMORY_SHARE
        if (least := layout.row_bytes(1, 1)) > self.cache_bytes:
            raise LoadError(
                f"pipeline.max_cache_bytes: expected at least {least}, which the "
                f"shortest prompt takes, got {self.cache_bytes}"
            )
        longest = options.max_length or layout.positions or self._setup.max_length
        longest = longest or longest_within(layout, self.cache_bytes)
        # An encoder with relative positions can read more than it was trained on.
        of_decoder = min(longest, layout.positions or longest)
        self.max_length = longest if layout.has_encoder else of_decoder
        self._context = Context(layout, self.max_length, of_decoder, self.cache_bytes)

    def from_texts(
        self, inputs: Tensors, parameters: Mapping[str, Any]
    ) -> Iterator[SequenceSpec]:
        texts, route = inputs["text_input"], parameters.get(COMPLETION)
        config = self._chat_config if isinstance(route, Chat) else self._config
        read = Parameters(parameters, config, self._layout.vocabulary)
        stops = Stops.of(read.stops, self._setup.vocabulary.special_tokens)
        _check_count("text_input", len(texts))
        if isinstance(route, Chat):
            if isinstance(self._chat, str):
                raise InvalidRequest(f"the model cannot chat: {self._chat}")
            ids = self._chat.encode(route, self._context.longest_prompt)
            continues = route.messages[-1]["role"] == "assistant"
            yield self._spec(ids, read, stops, None, continues)
            return
        is_completion = isinstance(route, Completion)
        usual = _USUAL_COMPLETION_TOKENS if is_completion else _USUAL_TOKENS
        given = parameters.get(TOKEN_IDS)
        for index in range(len(texts)):
            try:
                if isinstance(given, TokenIds):
                    ids = given.rows[index]
                else:
                    ids = self._tokenise(*decoded(texts[[index]], "text_input"))
                yield self._spec(ids, read, stops, usual)
            except InvalidRequest as error:
                place = f"prompt {index}"
                raise (error.within(place) if len(texts) > 1 else error) from None

    def from_tokens(
        self, inputs: Tensors, parameters: Mapping[str, Any]
    ) -> Iterator[SequenceSpec]:
        _check_count("input_ids", len(inputs["input_ids"]))
        for ids, own in token_tensors.read_rows(inputs, self._context.longest_sequence):
            given = {**parameters, **own}
            read = Parameters(given, self._config, self._layout.vocabulary)
            stops = Stops.of(read.stops, self._setup.vocabulary.special_tokens)
            yield self._spec(ids, read, stops, None)

    def _load_generation_config(self) -> None:
        size = self._layout.vocabulary
        config = read_generation_config(self.folders).within(size)
        if (beams := config.lacking.get("num_beams")) is not None:
            self.warnings = [f"it is decoded with one beam, not its own {beams!r:.40}"]
        start = config.decoder_start_token_id
        has_own = self._layout.has_encoder and start is not None
        self._start = start if has_own else config.bos_token_id
        if self._layout.has_encoder and self._start is None:
            raise LoadError(
                "generation_config.json: expected decoder_start_token_id, as the model "
                "has an encoder"
            )
        # A chat template ends each turn with the tokenizer's own end token.
        own = [] if self._setup.end_id is None else [self._setup.end_id]
        ends = {"eos_token_id": (*config.eos_token_id, *own)}
        self._chat_config = config.model_copy(update=ends).within(size)
        self._config = config if config.eos_token_id else self._chat_config

    def _load_chat_template(self) -> None:
        """Without a template, only chats are refused."""
        self._chat: ChatEncoder | str = "its tokenizer is one for translations"
        try:
            template, vocabulary = ChatTemplate(self.folders), self._setup.vocabulary
        except LoadError as error:
            self._chat = without_paths(str(error), self.folders[::-1])
            if not isinstance(error, NoChatTemplate):
                self.warnings = [*self.warnings, f"it cannot chat: {error}"]
        else:
            if isinstance(vocabulary, FastVocabulary):
                self._chat = ChatEncoder(template, vocabulary)

    def _tokenise(self, text: str) -> list[int]:
        text, longest = f"{self._prefix}{text}", self._context.longest_prompt
        (ids,) = self._setup.vocabulary.encode([text[: most_characters(longest)]])
        if len(text) > most_characters(longest):
            raise too_many_characters("the prompt", len(ids), longest)
        before, after = self._setup.frame
        return [*before, *ids, *after]

    def _spec(
        self,
        ids: Sequence[int],
        read: Parameters,
        stops: Stops,
        usual: int | None,
        continues: bool = True,
    ) -> SequenceSpec:
        """`continues` says that the text goes on from the prompt's last word."""
        layout, vocabulary = self._layout, self._setup.vocabulary
        start = [] if self._start is None else [self._start]
        if not (sent := ids if layout.has_encoder else ids or start):
            raise InvalidRequest("the prompt is empty")
        if not 0 <= min(sent) <= max(sent) < layout.vocabulary:
            raise InvalidRequest(
                f"expected token ids from 0 to {layout.vocabulary - 1} in the prompt"
            )
        # A list would take nine times the memory while the prompt waits.
        sent = array.array("i", sent)
        prompt = Prompt(sent, start) if layout.has_encoder else Prompt((), sent)
        room = self._context.room_after(prompt)
        continues &= not layout.has_encoder and vocabulary.continues_words
        text = Detokenizer(
            vocabulary.decode,
            ids if continues else (),
            stops,
            self._setup.cleans_up_spaces,
        )
        return SequenceSpec(
            prompt, read.sampling(len(prompt.tokens), room, usual), text
        )


def _check_count(name: str, count: int) -> None:
    if not 1 <= count <= _MOST_PROMPTS:
        raise InvalidRequest(
            f"input {name!r}: expected 1 to {_MOST_PROMPTS} prompts, got {count}"
        )
