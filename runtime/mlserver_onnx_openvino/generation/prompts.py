"""From a request's texts, messages or token ids to the sequences to generate."""

import array
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..config.exports import CannotGenerate
from ..config.hub.generation_config import GenerationConfig, read_generation_config
from ..config.hub.model_config import read_config
from ..config.hub.tokenizer import FastVocabulary, read_tokenizer
from ..core.errors import InvalidRequest, LoadError
from ..core.long_texts import most_characters, too_many_characters
from ..core.paths import without_paths
from ..core.requests import ChatRequest, TextOrIds
from ..core.resources import memory_limit
from ..core.tensors import Tensors
from . import token_tensors
from .chat import ChatEncoder
from .chat_template import ChatTemplate, NoChatTemplate
from .context import Context, longest_within
from .decoder import Prompt
from .detokenizer import Detokenizer, Stops
from .jobs import SequenceSpec
from .layout import GenerationPlan
from .parameters import GenerationOptions, GenerationParameters, SamplingRules

_MOST_PROMPTS = 1024
# By default, the caches may take a quarter of the container's memory.
_MEMORY_SHARE = 4


class PromptReader:
    """Holds a generator's tokenizer, template and defaults. Any thread may use it."""

    def __init__(
        self,
        options: GenerationOptions,
        folders: Sequence[Path],
        plan: GenerationPlan | None,
    ) -> None:
        self._folders, config = folders, read_config(folders)
        self._setup = read_tokenizer(folders, config)
        if plan is None:
            raise CannotGenerate("it has no KV cache").explained()
        self._layout = layout = plan.layout
        # What the log should say of the model.
        self.warnings: list[str] = []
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

    def from_chat(
        self, chat: ChatRequest, given: GenerationParameters
    ) -> Iterator[SequenceSpec]:
        rules, stops = self._rules(given, self._chat_config)
        if isinstance(self._chat, str):
            raise InvalidRequest(f"the model cannot chat: {self._chat}")
        ids = self._chat.encode(chat, self._context.longest_prompt)
        yield self._spec(
            ids, rules, stops, None, chat.messages[-1]["role"] == "assistant"
        )

    def from_texts(
        self,
        prompts: Sequence[TextOrIds],
        given: GenerationParameters,
        default_tokens: int,
    ) -> Iterator[SequenceSpec]:
        rules, stops = self._rules(given, self._config)
        _check_count("text_input", len(prompts))
        for index, prompt in enumerate(prompts):
            try:
                ids = self._tokenise(prompt) if isinstance(prompt, str) else prompt
                yield self._spec(ids, rules, stops, default_tokens)
            except InvalidRequest as error:
                place = f"prompt {index}"
                raise (error.within(place) if len(prompts) > 1 else error) from None

    def from_tokens(
        self, inputs: Tensors, parameters: Mapping[str, Any]
    ) -> Iterator[SequenceSpec]:
        """The inputs are those of `token_tensors`."""
        _check_count("input_ids", len(inputs["input_ids"]))
        for ids, own in token_tensors.read_rows(inputs, self._context.longest_sequence):
            given = GenerationParameters.parse({**parameters, **own})
            yield self._spec(ids, *self._rules(given, self._config), None)

    def _rules(
        self, given: GenerationParameters, config: GenerationConfig
    ) -> tuple[SamplingRules, Stops]:
        rules = SamplingRules(given, config, self._layout.vocabulary)
        return rules, Stops.of(rules.stops, self._setup.vocabulary.special_tokens)

    def _load_generation_config(self) -> None:
        size = self._layout.vocabulary
        config = read_generation_config(self._folders).within(size)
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
            template, vocabulary = ChatTemplate(self._folders), self._setup.vocabulary
        except LoadError as error:
            self._chat = without_paths(str(error), self._folders[::-1])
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
        rules: SamplingRules,
        stops: Stops,
        default_tokens: int | None,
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
        sampling = rules.sampling(len(prompt.tokens), room, default_tokens)
        return SequenceSpec(prompt, sampling, text, rules.cache_salt)


def _check_count(name: str, count: int) -> None:
    if not 1 <= count <= _MOST_PROMPTS:
        raise InvalidRequest(
            f"input {name!r}: expected 1 to {_MOST_PROMPTS} prompts, got {count}"
        )
