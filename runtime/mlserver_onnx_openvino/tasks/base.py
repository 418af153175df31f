"""What a task provides, and what it is given."""

import abc
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from ..config.hub.model_config import Config
from ..config.settings import Options
from ..core.errors import InvalidRequest, LoadError
from ..core.messages import InferRequest, Reply
from ..core.parameters import Parameters
from ..core.tensors import Signature, Tensors, TensorSpec, listed
from ..engine.engine import Engine
from ..engine.plan import ExecutionPlan
from ..generation.layout import FeatureInput, GenerationPlan
from . import agreement
from .detection import ModelMetadata
from .requests import Tokenization, TokenizeRequest
from .samples import SAMPLE_TEXTS, filled
from .steps import Steps


@dataclass(frozen=True)
class TaskModel:
    """The model that a task is loaded for."""

    name: str
    # The folders that hold its files, nearest first.
    folders: Sequence[Path]
    plan: ExecutionPlan
    generation: GenerationPlan | None = None
    # No setting chose the task, so it may assume only what the files say.
    is_detected: bool = False
    # The name of its graph's file.
    file_name: str = ""


class Task(abc.ABC):
    """Turns a request into items of work.

    The constructor takes the parsed options and a `TaskModel`. It reads the model's
    files, and may raise `LoadError`. It also imports the libraries of the task's
    `extra`, since the registry must be importable without them. All methods may block,
    and are called from several threads at once.
    """

    # `name` is the `type` in the `pipeline` setting, and `options_type` has that
    # setting's other keys.
    name: ClassVar[str]
    options_type: ClassVar[type[Options]]
    # The extra of our package that installs its libraries.
    extra: ClassVar[str] = "text"
    parameters_type: ClassVar[type[Parameters]] = Parameters
    # For `pull`, this maps a part of an architecture's name to Optimum's name for the
    # task.
    exports: ClassVar[Mapping[str, str]] = {}
    # A body for `generate` to show a new user. By default, each input gets a short
    # text.
    example: ClassVar[Mapping[str, Any]] = {}
    # The name of a file to show a new user, if the task takes a file instead.
    example_file: ClassVar[str | None] = None
    # OpenTelemetry's `gen_ai.operation.name` for the task, if there is one.
    operation: ClassVar[str | None] = None
    # The number of results depends on the data, as it does for the entities in a text.
    has_variable_results: ClassVar[bool] = False
    # How `optimize` compares two answers.
    measure: ClassVar[agreement.Measure] = agreement.RELATIVE_ERROR

    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    optional_inputs: Sequence[TensorSpec] = ()
    # The most tokens that a text may have, if the task takes texts.
    max_length: int | None = None
    takes_chats: bool = False
    # `own` or `general`, if the model can use tools.
    tool_format: str | None = None
    has_encoder: bool = False

    @abc.abstractmethod
    def __init__(self, options: Any, model: TaskModel) -> None: ...

    @staticmethod
    def detect(metadata: ModelMetadata) -> bool:
        """Whether a model without a `pipeline` setting has this task."""
        return False

    @classmethod
    def sample_requests(cls) -> list[tuple[Tensors, dict[str, Any]]]:
        """Returns typical inputs and parameters, for `check` and `optimize` to time."""
        return [(filled(cls.inputs, text.encode()), {}) for text in SAMPLE_TEXTS]

    def tokenize(self, body: TokenizeRequest) -> Tokenization:
        raise InvalidRequest("the model's task has no tokenizer")

    @property
    def signature(self) -> Signature:
        specs = tuple(self.inputs), tuple(self.outputs), tuple(self.optional_inputs)
        return Signature(*specs, enforces_dimension_names=True)

    @property
    def parameter_names(self) -> frozenset[str] | None:
        """A request with any other parameter is refused.

        None means that any is accepted.
        """
        return self.accepted_parameters()

    @classmethod
    def accepted_parameters(cls) -> frozenset[str]:
        """The names that a request's parameters may have."""
        return frozenset(cls.parameters_type.model_fields)

    def parameters_of(self, request: InferRequest) -> Any:
        """The request's parameters, as a `parameters_type`."""
        if request.checked_parameters is not None:
            return request.checked_parameters
        return self.parameters_type.parse(request.parameters)

    @abc.abstractmethod
    def preprocess(self, request: InferRequest, parameters: Any) -> Iterable[Any]:
        """Returns the request's items.

        All items are made before the first one runs, so keep them small. `parameters`
        is an instance of `parameters_type`.
        """


class GraphTask(Task):
    """A task whose items each need one run of the graph.

    Each item is collated by itself, shortly before its run. Its tensors are then
    batched by rows, as those of any request to the graph are.
    """

    # Without a `max_batch_size`, this many rows may share a run. `prepare` may raise
    # it.
    shared_rows = 1
    # In a stream, each item's result is postprocessed and sent by itself.
    streams_items: ClassVar[bool] = False

    def prepare(self, engine: Engine) -> None:
        """Called once before any request, to learn what only the sessions can show."""

    def is_quick(self, request: InferRequest) -> bool:
        """Whether `preprocess` takes so little time that the event loop may run it."""
        return False

    @abc.abstractmethod
    def collate(self, items: Sequence[Any]) -> Tensors:
        """The graph's inputs for one run."""

    @abc.abstractmethod
    def split(self, outputs: Tensors, items: Sequence[Any]) -> Sequence[Any]:
        """A result for each item of a run."""

    @abc.abstractmethod
    def postprocess(
        self, results: Sequence[Any], request: InferRequest, parameters: Any
    ) -> Tensors:
        """The reply, from the results of all of the request's items."""


class GeneratorTask(Task):
    """A task whose items are sequences, which the generation engine runs."""

    # The limit on the size of all KV caches together.
    cache_bytes: int
    keeps_prefixes = False
    speculates = False
    # The log should show these warnings about the model.
    warnings: Sequence[str] = ()

    @staticmethod
    def describe_encoder(
        config: Config, folders: Sequence[Path]
    ) -> FeatureInput | None:
        """What the model's encoder reads, if that is features and not token ids.

        A generator has the first task that describes its encoder, or else generates
        text.
        """
        return None

    def compiles_grammar(self, request: InferRequest, parameters: Any) -> bool:
        """Whether `preprocess` will compile a grammar, which can take seconds."""
        return False

    @property
    def raw_signature(self) -> Signature:
        """The tensors of `infer:raw`."""
        return self.signature


class MultiStepTask(GeneratorTask):
    """A generator whose next sequences depend on the tokens of those before."""

    # The memory that a request holds from its first step to its last.
    bytes_per_request: int

    @abc.abstractmethod
    def steps(self, request: InferRequest, parameters: Any) -> Steps[Reply]:
        """Yields each step's sequences, is sent their tokens, and returns the reply."""

    def preprocess(self, request: InferRequest, parameters: Any) -> Iterable[Any]:
        """Returns only the first step's sequences, as the others depend on them."""
        steps = self.steps(request, parameters)
        return next((step for step in steps if isinstance(step, list)), [])


def choose_output(model: TaskModel, name: str | None, *defaults: str) -> TensorSpec:
    """Returns the output that the `output` option names, or a default one, or the
    first.
    """
    outputs = {spec.name: spec for spec in model.plan.signature.outputs}
    name = name or next(filter(outputs.__contains__, [*defaults, *outputs]))
    if name not in outputs:
        raise LoadError(
            f"pipeline.output: expected one of {listed(outputs)}, got {name!r}"
        )
    return outputs[name]
