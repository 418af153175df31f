"""`text_generation`: a prompt or a chat in, generated text out."""

from collections.abc import Iterator
from typing import Any

from ..core.messages import InferRequest
from ..core.strings import decoded
from ..core.tensors import Signature, Tensors, TensorSpec
from ..generation.chat.requests import ChatRequest
from ..generation.spec import SequenceSpec
from ..generation.text import token_tensors
from ..generation.text.parameters import KNOWN, GenerationOptions, GenerationParameters
from ..generation.text.requests import CompletionRequest
from .base import GeneratorTask, TaskModel
from .detection import ModelMetadata
from .requests import Tokenization, TokenizeRequest
from .samples import GENERATING
from .support.tokenizing import tokenized


class TextGeneration(GeneratorTask):
    name = "text_generation"
    operation = "text_completion"
    options_type = GenerationOptions
    parameters_type = GenerationParameters
    exports = dict.fromkeys(("ForCausalLM", "LMHeadModel"), "text-generation-with-past")
    example = {"text_input": "Once upon a time", "max_tokens": 30}
    inputs = (TensorSpec("text_input", "BYTES", (-1,)),)
    outputs = (
        TensorSpec("text_output", "BYTES", (-1,)),
        TensorSpec("finish_reason", "BYTES", (-1,)),
    )

    @staticmethod
    def detect(metadata: ModelMetadata) -> bool:
        is_decoder = metadata.config.is_decoder_only and "logits" in metadata.outputs
        return is_decoder and "input_ids" in metadata.graph.input_names

    @classmethod
    def sample_requests(cls) -> list[tuple[Tensors, dict[str, Any]]]:
        return [(inputs, GENERATING) for inputs, _ in super().sample_requests()]

    def __init__(self, options: GenerationOptions, model: TaskModel) -> None:
        from ..generation.text.input_processor import InputProcessor

        self.prompts = InputProcessor(options, model.folders, model.generation)
        self.max_length = self.prompts.max_length
        self.takes_chats = self.prompts.takes_chats
        self.tool_format = self.prompts.tool_format
        self.has_encoder = bool(
            model.generation and model.generation.layout.has_encoder
        )
        self.warnings = self.prompts.warnings
        self.cache_bytes = self.prompts.cache_bytes
        self.keeps_prefixes = bool(options.prefix_cache)
        self.speculates = options.speculation

    @property
    def raw_signature(self) -> Signature:
        return token_tensors.SIGNATURE

    @classmethod
    def accepted_parameters(cls) -> frozenset[str]:
        return KNOWN

    def compiles_grammar(
        self, request: InferRequest, parameters: GenerationParameters
    ) -> bool:
        if isinstance(request.body, ChatRequest) and request.body.holds_calls:
            return True
        return parameters.answer_schema is not None

    def tokenize(self, body: TokenizeRequest) -> Tokenization:
        prompts = self.prompts
        return tokenized(body, prompts.setup, prompts.max_length, prompts.chat_ids)

    def preprocess(
        self, request: InferRequest, parameters: GenerationParameters
    ) -> Iterator[SequenceSpec]:
        prompts = self.prompts
        body = request.body
        caller = request.caller
        if isinstance(body, ChatRequest):
            return prompts.from_chat(body, parameters, caller)
        if isinstance(body, CompletionRequest):
            return prompts.from_texts(body, parameters, caller)
        if request.raw:
            return prompts.from_tokens(request.inputs, parameters, caller)
        body = CompletionRequest(decoded(request.inputs["text_input"], "text_input"))
        return prompts.from_texts(body, parameters, caller)


TASK = TextGeneration
