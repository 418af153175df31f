"""A model's `ModelConfig`: the settings that are in force, from whichever file."""

from typing import Any

from ...config.model_info import ModelKind
from ...config.settings import Latest
from ...config.triton.reader import TYPE_NAMES
from ...config.triton.schema import message_class
from ...core.tensors import TensorSpec
from ...serving.handle import ModelHandle


def describe_config(handle: ModelHandle) -> Any:
    info = handle.interface.info
    options = handle.options
    kind = message_class("ModelConfig")
    signature = info.listed_signature
    file = kind.FromString(info.config.message if info.config else b"")
    config = kind(
        name=handle.interface.name,
        max_batch_size=info.declared_batch_size,
        version_policy=_version_policy(options.versions),
        default_model_filename=file.default_model_filename,
    )
    for spec in signature.all_inputs:
        is_optional = spec in signature.optional_inputs
        _describe(spec, config.input.add(optional=is_optional), file.input, config)
    for spec in signature.outputs:
        _describe(spec, config.output.add(), file.output, config)
    if info.kind is ModelKind.ENSEMBLE:
        config.platform = "ensemble"
        config.ensemble_scheduling.step.extend(file.ensemble_scheduling.step)
        for step in config.ensemble_scheduling.step:
            step.model_version = step.model_version or -1
        return config
    config.platform = "onnxruntime_onnx"
    config.backend = "onnxruntime"
    is_on_gpu = info.placement.device.startswith("GPU")
    config.instance_group.add(
        name=config.name,
        kind="KIND_GPU" if is_on_gpu else "KIND_CPU",
        count=info.instances,
    )
    if info.max_batch_size > 1:
        queue = config.dynamic_batching.default_queue_policy
        queue.max_queue_size = min(options.max_queue, 2**32 - 1)
        queue.default_timeout_microseconds = round(options.timeout * 1e6)
    return config


def _version_policy(versions: str | Latest | list[str]) -> dict[str, Any]:
    if isinstance(versions, Latest):
        return {"latest": {"num_versions": min(versions.latest, 2**32 - 1)}}
    if isinstance(versions, list):
        # The field cannot hold a name such as `v1.2`.
        numbers = [int(v) for v in versions if v.isdecimal() and len(v) < 19]
        return {"specific": {"versions": numbers}}
    return {"all": {}}


def _describe(
    spec: TensorSpec, tensor: Any, declared_tensors: Any, config: Any
) -> None:
    shape = [-1] if spec.shape is None else spec.shape
    tensor.name = spec.name
    tensor.data_type = TYPE_NAMES[spec.datatype]
    tensor.dims.extend(shape[1:] if config.max_batch_size else shape)
    for declared in declared_tensors:
        if declared.name == spec.name:
            for key in {"format", "label_filename"} & set(
                tensor.DESCRIPTOR.fields_by_name
            ):
                setattr(tensor, key, getattr(declared, key))
            if declared.HasField("reshape") and declared.dims == tensor.dims:
                tensor.reshape.CopyFrom(declared.reshape)
