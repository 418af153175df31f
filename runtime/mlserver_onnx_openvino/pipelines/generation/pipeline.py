"""From a request's texts, messages or token ids to the sequences to generate."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from ...core.errors import InvalidRequest, LoadError
from ...core.exports import CannotGenerate
from ...core.messages import COMPLETION, TOKEN_IDS, Chat, Completion, TokenIds
from ...core.resources import memory_limit
from ...core.settings import Count, Options, parse_options
from ...core.tensors import Tensors
from ...engine.decoding.decoder import Prompt
from ...scheduling.generation.jobs import SequenceSpec
from ..hub.chat_template import ChatTemplate, NoChatTemplate
from ..hub.config import read_config
from ..hub.generation_config import read_generation_config
from ..hub.tokenizer import read_tokenizer
from ..tokens import decoded
from . import token_tensors
from .base import Generator
from .context import Context
from .detokenizer import Detokenizer
from .parameters import Parameters

_MOST_PROMPTS = 1024
# By default, the caches may take a quarter of the container's memory.
_MEMORY_SHARE = 4
# No context is this long, and a tokenizer takes gigabytes for much more.
_MOST_CHARACTERS = 1 << 20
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
        self._decode = functools.partial(
            self._setup.tokenizer.decode, skip_special_tokens=True
        )
        self._prefix = options.prefix
        if self._prefix is None:
            self._prefix = config.prefix if layout.has_encoder else ""
        self._load_generation_config()
        self._load_chat_template()
        longest = options.max_length or layout.positions or self._setup.max_length
        # An encoder with relative positions can read more than it was trained on.
        of_decoder = min(longest, layout.positions or longest)
        self.max_length = longest if layout.has_encoder else of_decoder
        self.cache_bytes = options.max_cache_bytes or memory_limit() // _MEMORY_SHARE
        self._context = Context(layout, self.max_length, of_decoder, self.cache_bytes)
        if (least := layout.row_bytes(1, 1)) > self.cache_bytes:
            raise LoadError(
                f"pipeline.max_cache_bytes: expected at least {least}, which the "
                f"shortest prompt takes, got {self.cache_bytes}"
            )

    def from_texts(
        self, inputs: Tensors, parameters: Mapping[str, Any]
    ) -> list[SequenceSpec]:
        read = Parameters(parameters, self._config, self._layout.vocabulary)
        texts, route = inputs["text_input"], parameters.get(COMPLETION)
        _check_count("text_input", len(texts))
        if isinstance(route, Chat):
            return [self._spec(self._chat_tokens(route), read, None, continues=False)]
        is_completion = isinstance(route, Completion)
        usual = _USUAL_COMPLETION_TOKENS if is_completion else _USUAL_TOKENS
        given, specs = parameters.get(TOKEN_IDS), []
        for index, text in enumerate(decoded(texts, "text_input")):
            try:
                if isinstance(given, TokenIds):
                    ids = given.rows[index]
                else:
                    ids = self._tokenise(f"{self._prefix}{text}", adds_specials=True)
                specs.append(self._spec(ids, read, usual, continues=True))
            except InvalidRequest as error:
                place = f"prompt {index}"
                raise (error.within(place) if len(texts) > 1 else error) from None
        return specs

    def from_tokens(
        self, inputs: Tensors, parameters: Mapping[str, Any]
    ) -> list[SequenceSpec]:
        _check_count("input_ids", len(inputs["input_ids"]))
        specs = []
        for ids, own in token_tensors.read_rows(inputs, self._context.longest_sequence):
            given = {**parameters, **own}
            read = Parameters(given, self._config, self._layout.vocabulary)
            specs.append(self._spec(ids, read, None, continues=True))
        return specs

    def _load_generation_config(self) -> None:
        self._config, lacking = read_generation_config(self.folders)
        if lacking:
            named = ", ".join(f"{key}={value!r:.40}" for key, value in lacking.items())
            self.warnings = [f"these defaults of its own are not supported: {named}"]
        start = self._config.decoder_start_token_id
        has_own = self._layout.has_encoder and start is not None
        self._start = start if has_own else self._config.bos_token_id
        if self._layout.has_encoder and self._start is None:
            raise LoadError(
                "generation_config.json: expected decoder_start_token_id, as the model "
                "has an encoder"
            )
        if (highest := max(self._config.tokens, default=0)) >= self._layout.vocabulary:
            raise LoadError(
                f"generation_config.json names token {highest}, but the graph has only "
                f"{self._layout.vocabulary}: they are not of one model"
            )

    def _load_chat_template(self) -> None:
        """Without a template, only chats are refused."""
        self._template: ChatTemplate | str
        try:
            self._template = ChatTemplate(self.folders)
        except NoChatTemplate as error:
            self._template = str(error)
        except LoadError as error:
            self._template = str(error)
            self.warnings = [*self.warnings, f"it cannot chat: {error}"]

    def _chat_tokens(self, chat: Chat) -> list[int]:
        if isinstance(self._template, str):
            raise InvalidRequest(f"the model cannot chat: {self._template}")
        # The template writes the special tokens itself.
        text = self._template.render(chat.messages, _MOST_CHARACTERS)
        return self._tokenise(text, adds_specials=False)

    def _tokenise(self, text: str, adds_specials: bool) -> list[int]:
        # Unlike `encode`, this releases the GIL.
        (found,) = self._setup.tokenizer.encode_batch_fast(
            [text[:_MOST_CHARACTERS]], add_special_tokens=adds_specials
        )
        if len(text) > _MOST_CHARACTERS:
            raise InvalidRequest(
                f"the prompt has {len(found)} tokens in its first {_MOST_CHARACTERS} "
                f"characters, after which we stop reading, and the model's context has "
                f"{self.max_length}"
            )
        return list(found.ids)

    def _spec(
        self, ids: Sequence[int], read: Parameters, usual: int | None, continues: bool
    ) -> SequenceSpec:
        """`continues` says that the text goes on from the prompt's last word."""
        layout, setup = self._layout, self._setup
        start = [] if self._start is None else [self._start]
        prompt = Prompt(ids, start) if layout.has_encoder else Prompt((), ids or start)
        if not (prompt.source if layout.has_encoder else prompt.tokens):
            raise InvalidRequest("the prompt is empty")
        room = self._context.room_after(prompt)
        sent = prompt.source or prompt.tokens
        if not 0 <= min(sent) <= max(sent) < layout.vocabulary:
            raise InvalidRequest(
                f"expected token ids from 0 to {layout.vocabulary - 1} in the prompt"
            )
        # Without a decoder of its own, a tokenizer puts a space between all tokens.
        continues &= not layout.has_encoder and setup.tokenizer.decoder is not None
        text = Detokenizer(
            self._decode, ids if continues else (), read.stops, setup.cleans_up_spaces
        )
        return SequenceSpec(
            prompt, read.sampling(len(prompt.tokens), room, usual), text
        )


def _check_count(name: str, count: int) -> None:
    if not 1 <= count <= _MOST_PROMPTS:
        raise InvalidRequest(
            f"input {name!r}: expected 1 to {_MOST_PROMPTS} prompts, got {count}"
        )
