"""The paths of the inference routes, and the model that each one is for."""

import functools
import re
from dataclasses import dataclass
from typing import Any

from ...core.errors import InvalidRequest, NotFound
from ...core.tensors import listed
from ...protocols.anthropic.messages import CountTokensCodec, MessagesCodec
from ...protocols.cohere import EmbedCodec, FirstEmbedCodec, RerankCodec
from ...protocols.hugging_face.inference import InferenceCodec
from ...protocols.hugging_face.tei import EitherRerankCodec, PredictCodec, TeiEmbedCodec
from ...protocols.openai.audio import TranscriptionCodec, TranslationCodec
from ...protocols.openai.base import OpenAiCodec
from ...protocols.openai.completions import ChatCodec, CompletionsCodec
from ...protocols.openai.embeddings import EmbeddingsCodec
from ...protocols.openai.responses import ResponsesCodec
from ...protocols.openai.speech import SpeechCodec
from ...protocols.vllm import DetokenizeCodec, ScoreCodec, TokenizeCodec
from ...serving.handle import ModelHandle
from ..context import ModelDirectory

_RAW = "infer:raw"
# KServe has these routes under the second prefix.
OPENAI_PREFIXES = ("/v1", "/openai/v1")
_PREFIXED: dict[str, type[OpenAiCodec[Any]]] = {
    "chat/completions": ChatCodec,
    "completions": CompletionsCodec,
    "responses": ResponsesCodec,
    "embeddings": EmbeddingsCodec,
    "embed": FirstEmbedCodec,
    "rerank": RerankCodec,
    "audio/transcriptions": TranscriptionCodec,
    "audio/translations": TranslationCodec,
    "audio/speech": SpeechCodec,
}
# `InferenceClient` names the model in the path.
NAMED_PATH = "/models/{model_name}"
# These are the routes that serve a task, by their paths.
CODECS: dict[str, type[OpenAiCodec[Any]]] = {
    **{
        f"{p}/{name}": kind for p in OPENAI_PREFIXES for name, kind in _PREFIXED.items()
    },
    "/v2/embed": EmbedCodec,
    "/v2/rerank": RerankCodec,
    "/tokenize": TokenizeCodec,
    "/detokenize": DetokenizeCodec,
    "/score": ScoreCodec,
    "/v1/score": ScoreCodec,
    "/v1/messages": MessagesCodec,
    "/v1/messages/count_tokens": CountTokensCodec,
    "/embed": TeiEmbedCodec,
    "/rerank": EitherRerankCodec,
    "/predict": PredictCodec,
    NAMED_PATH: InferenceCodec,
    f"{NAMED_PATH}/v1/chat/completions": ChatCodec,
}
_NAMED_PATH = re.compile(r"/models/(.+?)(/v1/chat/completions)?")
_PATH = re.compile(
    r"/v2/models/([^/]+)(?:/versions/([^/]+))?"
    r"/(infer|infer:raw|infer_stream|generate|generate_stream)"
)


@dataclass(frozen=True, slots=True)
class Route:
    # None means the server's only model.
    name: str | None
    version: str | None
    action: str
    # The path with placeholders, as MLServer's metrics and traces name it.
    template: str
    # It is one of `CODECS`. Unless it has a `name`, its body names the model.
    is_for_task: bool = False

    def find_handle(self, models: ModelDirectory) -> ModelHandle | None:
        """Works like `ModelDirectory.handle_for`."""
        name = self.name or _only_model(models)
        handle = models.handle_for(name, self.version)
        if handle is None and self.action == _RAW:
            raise NotFound(f"model {name!r} has no {_RAW}: use infer")
        return handle


@functools.lru_cache(256)
def match(path: str, root_path: str) -> Route | None:
    path = path.removeprefix(root_path)
    if path == f"/{_RAW}":
        return Route(None, None, _RAW, path)
    if named := _NAMED_PATH.fullmatch(path):
        template = NAMED_PATH + (named[2] or "")
        return Route(named[1], None, template, template, is_for_task=True)
    if path in CODECS:
        return Route(None, None, path, path, is_for_task=True)
    path_match = _PATH.fullmatch(path)
    if path_match is None:
        return None
    name, version, action = path_match.groups()
    versioned = "/versions/{model_version}" if version else ""
    return Route(
        name, version, action, f"/v2/models/{{model_name}}{versioned}/{action}"
    )


def _only_model(models: ModelDirectory) -> str:
    names = models.names()
    if not names:
        raise NotFound("the server holds no model")
    if len(names) > 1:
        raise InvalidRequest(
            f"the server holds {listed(names)}: use /v2/models/NAME/{_RAW}"
        )
    return names[0]
