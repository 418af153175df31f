"""Turns a request's texts, messages or token ids into the sequences to generate."""

import array
import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...config.exports import CannotGenerate
from ...config.hub.generation_config import GenerationConfig, read_generation_config
from ...config.hub.model_config import read_config
from ...config.hub.tokenizer import FastVocabulary, read_tokenizer
from ...core.caller import Caller
from ...core.errors import InvalidRequest, LoadError
from ...core.long_texts import max_characters_for, too_many_characters
from ...core.paths import without_paths
from ...core.resources import memory_limit
from ...core.tensors import Tensors
from ..chat.answers import AnswerShape, chat_shape, text_shape
from ..chat.encoder import ChatEncoder
from ..chat.grammars.client import GrammarCompiler
from ..chat.output_parser import END_THINK, THINK, Thinking
from ..chat.requests import ChatRequest
from ..chat.template import ChatTemplate, NoChatTemplate
from ..decoder import Prompt
from ..jobs import MAX_LOGPROBS, too_many_logprobs
from ..layout import GenerationPlan
from ..spec import SequenceSpec
from . import token_tensors
from .cache_scope import cache_scope
from .context import Context, max_tokens_within
from .detokenizer import Detokenizer, Stops
from .output_processor import Echo, TextOutputProcessor
from .parameters import GenerationOptions, GenerationParameters
from .requests import CompletionRequest, TextOrIds
from .rules import SamplingRules, Words

_MAX_PROMPTS = 1024
_MAX_ECHOED_CHARACTERS = 1 << 24
# By default, the caches may take a quarter of the container's memory.
_MEMORY_DIVISOR = 4


@dataclass(frozen=True)
class _Plan:
    """What all prompts of one request share."""

    rules: SamplingRules
    shape: AnswerShape
    cache_scope: bytes
    default_tokens: int | None = None
    top_logprobs: int | None = None
    # The generated text continues the prompt's last word.
    continues: bool = True


class InputProcessor:
    """Holds a generator's tokenizer, template and defaults. Any thread may use it."""

    def __init__(
        self,
        options: GenerationOptions,
        folders: Sequence[Path],
        plan: GenerationPlan | None,
    ) -> None:
        self._folders = folders
        config = read_config(folders)
        self.setup = read_tokenizer(folders, config)
        if plan is None:
            raise CannotGenerate("it has no KV cache").explained()
        layout = plan.layout
        self._layout = layout
        shapes = (spec.shape for spec in plan.whole.signature.inputs)
        self._takes_one_row = any(shape and shape[0] == 1 for shape in shapes)
        # The log should show these warnings about the model.
        self.warnings: list[str] = []
        self._prefix = options.prefix
        if self._prefix is None:
            self._prefix = config.prefix if layout.has_encoder else ""
        self._load_generation_config()
        self._load_chat_template(options.chat_template)
        self.cache_bytes = options.max_cache_bytes or memory_limit() // _MEMORY_DIVISOR
        if (smallest := layout.row_bytes(1, 1)) > self.cache_bytes:
            raise LoadError(
                f"pipeline.max_cache_bytes: expected at least {smallest}, which the "
                f"shortest prompt takes, got {self.cache_bytes}"
            )
        longest = options.max_length or layout.positions or self.setup.max_length
        longest = longest or max_tokens_within(layout, self.cache_bytes)
        # An encoder with relative positions can read more than it was trained on.
        decoder_length = min(longest, layout.positions or longest)
        self.max_length = longest if layout.has_encoder else decoder_length
        if self.max_length < (options.max_length or 0):
            self.warnings.append(
                f"its max_length is {options.max_length}, but it has positions for "
                f"only {self.max_length} tokens"
            )
        self._context = Context(
            layout, self.max_length, decoder_length, self.cache_bytes
        )
        self._grammars = GrammarCompiler(self.setup.vocabulary, layout.vocabulary)
        self._shares_prefixes = options.prefix_cache == "shared"

    @property
    def takes_chats(self) -> bool:
        return isinstance(self._chat, ChatEncoder)

    @property
    def tool_format(self) -> str | None:
        """`own` or `general`, or None if the model cannot use tools."""
        encoder = self._tool_chat or self._chat
        if isinstance(encoder, str) or encoder.tools is None:
            return None
        return encoder.tools.description

    def chat_ids(self, chat: ChatRequest, starts_answer: bool = True) -> list[int]:
        encoder = self._encoder_for(chat)
        return encoder.encode(chat, self._context.max_prompt_tokens, starts_answer)

    def from_chat(
        self, chat: ChatRequest, parameters: GenerationParameters, caller: Caller | None
    ) -> Iterator[SequenceSpec]:
        rules = self._rules(parameters, self._chat_config)
        encoder = self._encoder_for(chat)
        ids = self.chat_ids(chat)
        if parameters.add_special_tokens:
            ids = self._framed(ids)
        last = chat.messages[-1]
        continues = last["role"] == "assistant" and "tool_calls" not in last
        ending = self.setup.vocabulary.decode(ids[-16:], shows_special=True).rstrip()
        thinking = Thinking.NEVER
        if encoder.may_think and ending.endswith(THINK):
            thinking = Thinking.HAS_STARTED
        elif encoder.may_think and not (continues or ending.endswith(END_THINK)):
            thinking = Thinking.MAY_START
        tool_format = (
            encoder.tools.tool_format if encoder.tools and chat.tools else None
        )
        shape = chat_shape(
            chat, parameters.answer_schema, tool_format, thinking, self._grammars
        )
        if continues and shape.grammar:
            raise InvalidRequest(
                "the assistant's last message cannot be continued within a schema: end "
                "the chat with another role"
            )
        scope = cache_scope(parameters, caller, self._shares_prefixes)
        plan = _Plan(rules, shape, scope, None, chat.top_logprobs, continues)
        yield from self._specs(ids, plan)

    def from_texts(
        self,
        body: CompletionRequest,
        parameters: GenerationParameters,
        caller: Caller | None,
    ) -> Iterator[SequenceSpec]:
        rules = self._rules(parameters, self._config, body.echo)
        prompts = body.prompts
        echoed_logprobs = 0
        echoed_characters = 0
        _check_count("text_input", len(prompts) * parameters.n)
        if body.echo and self._layout.has_encoder:
            raise InvalidRequest("parameter 'echo' is for models without an encoder")
        if body.echo and parameters.truncate_prompt_tokens:
            raise InvalidRequest("expected either `echo` or `truncate_prompt_tokens`")
        shape = text_shape(parameters.answer_schema, self._grammars)
        scope = cache_scope(parameters, caller, self._shares_prefixes)
        plan = _Plan(rules, shape, scope, body.default_tokens, body.top_logprobs)
        for index, prompt in enumerate(prompts):
            try:
                ids = (
                    self._tokenise(prompt, parameters)
                    if isinstance(prompt, str)
                    else prompt
                )
                echo_text = self._as_text(prompt) if body.echo else None
                specs = self._specs(ids, plan, echo_text)
            except InvalidRequest as error:
                prompt_name = f"prompt {index}"
                raise (
                    error.within(prompt_name) if len(prompts) > 1 else error
                ) from None
            if echo_text is not None:
                echoed_characters += len(echo_text) * parameters.n
                if body.top_logprobs is not None:
                    echoed_logprobs += len(ids) * (1 + body.top_logprobs) * parameters.n
            if echoed_logprobs > MAX_LOGPROBS:
                raise too_many_logprobs()
            if echoed_characters > _MAX_ECHOED_CHARACTERS:
                raise InvalidRequest(
                    f"parameter 'echo' would repeat over {_MAX_ECHOED_CHARACTERS} "
                    "characters: send fewer prompts at a time"
                )
            yield from specs

    def from_tokens(
        self, inputs: Tensors, parameters: GenerationParameters, caller: Caller | None
    ) -> Iterator[SequenceSpec]:
        """The inputs are those of `token_tensors`."""
        _check_count("input_ids", len(inputs["input_ids"]))
        if parameters.n > 1:
            raise InvalidRequest("parameter 'n' is for texts: repeat the row instead")
        shape = text_shape(parameters.answer_schema, self._grammars)
        scope = cache_scope(parameters, caller, self._shares_prefixes)
        words = Words.of(parameters, self._config, self.setup.vocabulary)
        # The schema is compiled, and need not be read again for each row.
        common_values = parameters.model_dump(
            exclude_unset=True, exclude={"response_format", "structured_outputs"}
        )
        rows = token_tensors.read_rows(inputs, self._context.max_sequence_tokens)
        for ids, row_values in rows:
            row_parameters = GenerationParameters.parse(common_values | row_values)
            rules = self._rules(row_parameters, self._config, words=words)
            yield from self._specs(ids, _Plan(rules, shape, scope))

    def _rules(
        self,
        parameters: GenerationParameters,
        config: GenerationConfig,
        has_echo: bool = False,
        words: Words | None = None,
    ) -> SamplingRules:
        if parameters.max_tokens == 0 and not has_echo:
            raise InvalidRequest("parameter 'max_tokens': expected above 0, got 0")
        words = words or Words.of(parameters, config, self.setup.vocabulary)
        rules = SamplingRules(parameters, config, self._layout.vocabulary, words)
        if rules.beams > 1 and self._takes_one_row:
            raise InvalidRequest(
                f"the model's graph takes one sequence, not {rules.beams} beams: send "
                '"num_beams": 1, or export it with a free batch size'
            )
        return rules

    def _encoder_for(self, chat: ChatRequest) -> ChatEncoder:
        if isinstance(self._chat, str):
            raise InvalidRequest(f"the model cannot chat: {self._chat}")
        had_tools = any(m["role"] == "tool" or "tool_calls" in m for m in chat.messages)
        if not (chat.tools or had_tools):
            return self._chat
        encoder = self._tool_chat or self._chat
        if encoder.tools is None:
            raise InvalidRequest(f"the model cannot use tools: {encoder.tool_problem}")
        return encoder

    def _load_generation_config(self) -> None:
        size = self._layout.vocabulary
        config = read_generation_config(self._folders).within(size)
        start = config.decoder_start_token_id
        has_start_token = self._layout.has_encoder and start is not None
        self._start = start if has_start_token else config.bos_token_id
        if self._layout.has_encoder and self._start is None:
            raise LoadError(
                "generation_config.json: expected decoder_start_token_id, as the model "
                "has an encoder"
            )
        # A chat template ends each turn with the tokenizer's own end token.
        tokenizer_ends = [] if self.setup.end_id is None else [self.setup.end_id]
        ends = {"eos_token_id": (*config.eos_token_id, *tokenizer_ends)}
        self._chat_config = config.model_copy(update=ends).within(size)
        self._config = config if config.eos_token_id else self._chat_config

    def _load_chat_template(self, source: str | None) -> None:
        """Without a template, only chats are refused."""
        self._chat: ChatEncoder | str = "its tokenizer is one for translations"
        self._tool_chat: ChatEncoder | None = None
        try:
            template = ChatTemplate(self._folders, source=source)
            vocabulary = self.setup.vocabulary
        except LoadError as error:
            if source:
                raise
            self._chat = without_paths(str(error), self._folders[::-1])
            if not isinstance(error, NoChatTemplate):
                self.warnings.append(f"it cannot chat: {error}")
        else:
            if isinstance(vocabulary, FastVocabulary):
                ends = self._chat_config.eos_token_id
                self._chat = ChatEncoder(template, vocabulary, ends)
                with contextlib.suppress(LoadError):
                    template = ChatTemplate(self._folders, "tool_use", source)
                    self._tool_chat = ChatEncoder(template, vocabulary, ends)

    def _tokenise(self, text: str, parameters: GenerationParameters) -> list[int]:
        text = f"{self._prefix}{text}"
        longest = self._context.max_prompt_tokens
        max_characters = max_characters_for(longest)
        if parameters.truncate_prompt_tokens:
            text = text[-max_characters:]
        (ids,) = self.setup.vocabulary.encode([text[:max_characters]])
        if len(text) > max_characters:
            raise too_many_characters("the prompt", len(ids), longest)
        if parameters.add_special_tokens is False:
            return ids
        # As in a tokenizer's own truncation, the special tokens are kept.
        if limit := self._prompt_limit(parameters):
            ids = ids[-max(limit - len(self._framed([])), 1) :]
        return self._framed(ids)

    def _framed(self, ids: Sequence[int]) -> list[int]:
        before, after = self.setup.frame
        return [*before, *ids, *after]

    def _prompt_limit(self, parameters: GenerationParameters) -> int | None:
        """Returns how many of a prompt's last tokens to keep, if it may be cut."""
        limit = parameters.truncate_prompt_tokens
        longest = self._context.max_prompt_tokens
        if limit != -1:
            return limit and min(limit, longest)
        if self._layout.has_encoder:
            return longest
        return max(longest - (parameters.max_tokens or 1), 1)

    def _as_text(self, prompt: TextOrIds) -> str:
        if isinstance(prompt, str):
            return prompt
        self._check_ids(prompt)
        return self.setup.vocabulary.decode(prompt, shows_special=True)

    def _check_ids(self, ids: Sequence[int]) -> None:
        size = self._layout.vocabulary
        if ids and not 0 <= min(ids) <= max(ids) < size:
            raise InvalidRequest(
                f"expected token ids from 0 to {size - 1} in the prompt"
            )

    def _specs(
        self, ids: Sequence[int], plan: _Plan, echo_text: str | None = None
    ) -> list[SequenceSpec]:
        """Returns a sequence for each of the choices that the request asks for."""
        layout = self._layout
        vocabulary = self.setup.vocabulary
        start = [] if self._start is None else [self._start]
        if limit := self._prompt_limit(plan.rules.parameters):
            ids = ids[-limit:]
        if not (prompt_ids := ids if layout.has_encoder else ids or start):
            raise InvalidRequest("the prompt is empty")
        self._check_ids(prompt_ids)
        # A list would take nine times the memory while the prompt waits.
        prompt_ids = array.array("i", prompt_ids)
        prompt = (
            Prompt(prompt_ids, start) if layout.has_encoder else Prompt((), prompt_ids)
        )
        rules = plan.rules
        grammar, new_parser, marks = plan.shape
        room = self._context.room_after(prompt, rules.beams)
        sampling = rules.sampling(len(prompt.tokens), room, plan.default_tokens)
        specials = vocabulary.special_tokens
        can_end_early = any(rules.parameters.stop) or not specials.keys() >= {
            *rules.parameters.end_id
        }
        if grammar and (can_end_early or not sampling.end_tokens):
            raise InvalidRequest(
                "an answer within a schema must end with a special token: leave out "
                "`stop`, `stop_token_ids` and `ignore_eos`"
            )
        sampling = replace(
            sampling,
            extra_processors=(grammar.follow,) if grammar else (),
            top_logprobs=plan.top_logprobs,
        )
        continues = plan.continues and vocabulary.continues_words
        new_detokenizer = functools.partial(
            Detokenizer,
            vocabulary.decode,
            ids if continues and not layout.has_encoder else (),
            Stops() if grammar else rules.words.stops,
            self.setup.cleans_up_spaces and not grammar,
            {n: text for n, text in specials.items() if text in marks} if marks else {},
        )
        echo = None
        if echo_text is not None:
            has_logprobs = plan.top_logprobs is not None
            echo = Echo(echo_text, prompt_ids, None if has_logprobs else [])
        specs = []
        for choice in range(rules.parameters.n):
            parser = new_parser() if new_parser else None
            output = TextOutputProcessor(
                new_detokenizer(), vocabulary.bytes_of, parser, echo, grammar
            )
            specs.append(
                SequenceSpec(
                    prompt, replace(sampling, choice=choice), output, plan.cache_scope
                )
            )
        return specs


def _check_count(name: str, count: int) -> None:
    if not 1 <= count <= _MAX_PROMPTS:
        raise InvalidRequest(
            f"input {name!r}: expected 1 to {_MAX_PROMPTS} prompts, each counted "
            f"`n` times, got {count}"
        )
