"""Reads a `config.pbtxt` into a `TritonConfig`."""

import functools
import itertools
import math
import re
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from np_gzip_core.tensors import DTYPES

from ...core.errors import LoadError
from ...core.paths import refuse_outside_link, within
from ...core.tensors import Labels
from ..files import read_text
from ..labels import read_label_file
from .ensembles import read_steps
from .fields import sort_fields
from .model_config import DeclaredTensor, Shape, TritonConfig
from .schema import message_class

# Triton's name for each V2 datatype.
TYPE_NAMES = {name: f"TYPE_{name}" for name in DTYPES} | {"BYTES": "TYPE_STRING"}
_OURS = {
    "backend": ("", "onnxruntime", "openvino"),
    "platform": ("", "onnxruntime_onnx", "ensemble"),
}
_MAX_TIMEOUT_SECONDS = 86400
# The parser quotes the whole line, which may be the whole file.
_QUOTED_LINE = re.compile(r"^(\d+):(\d+) : (?:'.*': )?", re.DOTALL)


def read_pbtxt(path: Path) -> TritonConfig:
    """Raises `LoadError` if the file is invalid, or asks for what we lack."""
    try:
        return _convert(path, _parse(read_text(path)))
    except OSError as error:
        raise LoadError(f"cannot read {error.filename}: {error.strerror}") from None
    except (text_format.ParseError, RecursionError) as error:
        problem = _QUOTED_LINE.sub(r"line \1, column \2: ", str(error))
        raise LoadError(f"{path}, {problem:.300}") from None
    except LoadError as error:
        raise LoadError(f"{path}: {str(error).removeprefix(f'{path} ')}") from None


@functools.lru_cache(1024)
def _parse(text: str) -> Any:
    """Each poll reads the file again, and the parser is written in Python."""
    return text_format.Parse(text, message_class("ModelConfig")())


def _convert(path: Path, config: Any) -> TritonConfig:
    for key, supported in _OURS.items():
        if (value := getattr(config, key)) not in supported:
            return TritonConfig(path, other_backend=f"{key} {value!r:.60}")
    ignored, unsupported = sort_fields(config)
    if unsupported:
        raise LoadError(
            f"{' and '.join(unsupported)} would change the model's answers, and "
            f"{'is' if len(unsupported) == 1 else 'are'} not supported"
        )
    if config.max_batch_size < 0:
        raise LoadError("max_batch_size: expected 0 or more")
    within(path.parent, config.default_model_filename, "default_model_filename")
    inputs, outputs = (_tensors(path, config, side) for side in ("input", "output"))
    is_ensemble = config.platform == "ensemble" or config.HasField(
        "ensemble_scheduling"
    )
    if is_ensemble:
        for name, tensor in [*inputs.items(), *outputs.items()]:
            if tensor.datatype is None or tensor.shape is None:
                raise LoadError(f"an ensemble's {name!r} needs data_type and dims")
    return TritonConfig(
        path,
        filename=config.default_model_filename or None,
        has_version_policy=bool(config.version_policy.WhichOneof("policy_choice")),
        max_batch_size=config.max_batch_size,
        options=_version_options(config) | _scheduling_options(config),
        inputs=inputs,
        outputs=outputs,
        label_files=tuple(filter(None, (o.label_filename for o in config.output))),
        steps=read_steps(config.ensemble_scheduling, inputs, outputs)
        if is_ensemble
        else (),
        ignored=tuple(ignored),
        message=config.SerializeToString(deterministic=True),
    )


def _version_options(config: Any) -> dict[str, Any]:
    policy = config.version_policy
    match policy.WhichOneof("policy_choice"):
        case "all":
            return {"versions": "all"}
        case "latest" if policy.latest.num_versions:
            return {"versions": {"latest": policy.latest.num_versions}}
        case "specific" if policy.specific.versions:
            return {"versions": [str(number) for number in policy.specific.versions]}
        case None:
            return {"versions": {"latest": 1}}
    raise LoadError("version_policy allows no version")


def _scheduling_options(config: Any) -> dict[str, Any]:
    options: dict[str, Any] = {}
    queue = config.dynamic_batching.default_queue_policy
    if queue.max_queue_size:
        options["max_queue"] = queue.max_queue_size
    # With the action DELAY, a request that is late is only moved to the back.
    if queue.default_timeout_microseconds and queue.timeout_action == queue.REJECT:
        seconds = queue.default_timeout_microseconds / 1e6
        options["timeout"] = min(seconds, _MAX_TIMEOUT_SECONDS)
    counts = [group.count for group in config.instance_group if not group.passive]
    if any(count > 0 for count in counts):
        options["instances"] = sum(max(count, 1) for count in counts)
    return options


def _tensors(path: Path, config: Any, side: str) -> dict[str, DeclaredTensor]:
    batch = (-1,) if config.max_batch_size > 0 else ()
    tensors = {}
    for declared in getattr(config, side):
        try:
            if declared.name in tensors:
                raise LoadError("it is listed twice")
            shape, inner = _shapes(declared)
            file = getattr(declared, "label_filename", "")
            tensors[declared.name] = DeclaredTensor(
                _datatype(declared),
                None if shape is None else batch + shape,
                None if inner is None else batch + inner,
                getattr(declared, "optional", False),
                _labels(path, file) if file else None,
                is_unbatched=shape is not None and not batch,
            )
        except (LoadError, ValueError) as error:
            raise LoadError(f"{side} {declared.name!r}: {error}") from None
    return tensors


def _labels(config: Path, name: str) -> Labels:
    file = within(config.parent, name, "label_filename")
    refuse_outside_link(file, [config.parent], config)
    return read_label_file(file)


def _datatype(tensor: Any) -> str | None:
    if not tensor.data_type:
        return None
    types = tensor.DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_name
    for datatype, name in TYPE_NAMES.items():
        if types[name].number == tensor.data_type:
            return datatype
    raise LoadError("its data_type is not supported")


def _shapes(tensor: Any) -> tuple[Shape | None, Shape | None]:
    shape = tuple(tensor.dims)
    inner = tuple(tensor.reshape.shape)
    if min(shape + inner, default=0) < -1:
        raise LoadError("expected sizes of -1 or more")
    if not tensor.HasField("reshape"):
        return shape or None, None
    if not shape or _between_free(shape) != _between_free(inner):
        raise LoadError(f"cannot reshape {list(shape)} to {list(inner)}")
    return shape, inner


def _between_free(shape: Shape) -> list[int]:
    """Returns how many elements lie before, between and after the free dimensions."""
    cuts = [-1, *(axis for axis, size in enumerate(shape) if size == -1), len(shape)]
    return [math.prod(shape[a + 1 : b]) for a, b in itertools.pairwise(cuts)]
