"""Turns a model's options into session settings and a number of instances."""

import json
import math
from dataclasses import dataclass, field, replace
from typing import Any

import onnxruntime

from ..config.settings import ModelOptions, parse_options
from ..core.errors import LoadError, unknown_key
from ..core.logs import logger
from ..core.messages import CPU, OPENVINO
from ..core.resources import has_precision, memory_limit
from .sessions import ASSIGNMENT_ENTRY, SessionConfig, check_attributes

_MAX_INSTANCES = 8
_WEIGHT_BYTES_OF_ALL_INSTANCES = 1 << 30

# These provider options map to settings of ours, so that the guards know of them.
_ALIASES = {
    "device_type": "device",
    "precision": "precision",
    "num_of_threads": "threads",
}
_PRECISIONS = {"FP32": "f32", "FP16": "f16", "BF16": "bf16", "ACCURACY": "f32"}
_PASSED_ON = {"cache_dir", "model_priority", "enable_opencl_throttling"}
_REFUSED = {
    "num_streams": "instances take the place of streams; set `threads`",
    "reshape_input": "OpenVINO then ignores the shape of a request",
    "disable_dynamic_shapes": "OpenVINO then compiles the model again for each shape",
    "NUM_STREAMS": "one stream on one thread answers a failed run with the last output",
    "INFERENCE_NUM_THREADS": "set `threads`",
    "INFERENCE_PRECISION_HINT": "set `precision`",
    "EXECUTION_MODE_HINT": "set `precision`",
    "PERFORMANCE_HINT": "set `optimize_for`",
}


@dataclass(frozen=True)
class Tuning:
    session: SessionConfig = field(default_factory=SessionConfig)
    threads: int = 1
    # The process's share of the machine, for all of its models together.
    cpus: int = 1
    # None leaves the number to `instances`.
    chosen_instances: int | None = None
    use_openvino: bool = True
    fallback: bool = True
    verify: bool = True
    # Whether a quantised decoder may get our operators, or for which instruction set.
    native_operators: bool | str = True
    # OpenVINO was chosen, and so may serve a network that it rounds differently.
    accepts_drift: bool = False
    # The settings choose OpenVINO by more than a lower precision.
    names_openvino: bool = False
    # The settings ask for this precision, but the CPU lacks it.
    missing_precision: str | None = None
    # 0 means that requests are neither put together nor split.
    max_batch_size: int = 0
    # Whether to find out if rows are independent even so, for texts and large requests.
    checks_rows: bool = False
    max_memory_bytes: float = math.inf

    @property
    def insists_on_openvino(self) -> bool:
        return not self.fallback or self.session.device != "CPU"

    @property
    def warnings(self) -> list[str]:
        if not self.missing_precision:
            return []
        return [f"this CPU has no {self.missing_precision}, so it computes in f32"]

    def in_f32(self) -> "Tuning":
        """Returns what the settings would give without a lower precision on the CPU."""
        if self.session.precision == "f32" or self.session.device != "CPU":
            return self
        session = replace(self.session, precision="f32")
        return replace(self, session=session, accepts_drift=self.names_openvino)

    def for_verification(self) -> "Tuning":
        """Returns a copy without the serving options, to keep them out of the cache's
        key.
        """
        checks_rows = self.checks_rows or bool(self.max_batch_size)
        return replace(
            self,
            cpus=1,
            max_batch_size=0,
            checks_rows=checks_rows,
            max_memory_bytes=math.inf,
        )

    def instances(self, weight_bytes: int) -> int:
        """Each instance holds compiled weights of its own, so large models get few."""
        if self.chosen_instances:
            return self.chosen_instances
        room = _WEIGHT_BYTES_OF_ALL_INSTANCES // max(weight_bytes, 1)
        most = max(1, min(self.threads, _MAX_INSTANCES, room))
        # All instances get equally many threads, so pick the count that wastes fewest.
        return max(
            range(1, most + 1)[most // 2 :], key=lambda n: (-(self.threads % n), n)
        )


def tune(options: ModelOptions, cpus: int, max_batch_size: int) -> Tuning:
    """`cpus` is this process's share of the machine."""
    providers = _providers(options)
    options, passed_on, properties = _read_provider_options(
        options, providers.get(OPENVINO, {})
    )
    if providers.get(CPU):
        raise LoadError(
            f"provider_options: {CPU} takes none, got {list(providers[CPU])}"
        )
    entries = {k: str(v) for k, v in (options.session_config_entries or {}).items()}
    if ASSIGNMENT_ENTRY in entries:
        raise LoadError(
            f"session_config_entries: remove {ASSIGNMENT_ENTRY!r}; it is always on, "
            "because it tells where the model really runs"
        )
    session = SessionConfig(
        device=options.device,
        precision=options.precision,
        provider_options=passed_on,
        properties=properties,
        session_options=options.session_options or {},
        config_entries=entries,
        run_options=options.run_options or {},
    )
    check_attributes(session)
    tuning = Tuning(
        session=session,
        cpus=cpus,
        threads=max(options.threads or cpus, options.instances or 1),
        chosen_instances=options.instances
        or (1 if options.optimize_for == "latency" else None),
        fallback=options.fallback,
        verify=options.verify,
        native_operators=options.native_operators,
        max_batch_size=max(0, max_batch_size),
        # The other half is for the weights, the requests and the other models.
        max_memory_bytes=options.max_memory_bytes or memory_limit() // 2,
    )
    if next(iter(providers)) == OPENVINO:
        is_named = bool(
            options.providers or options.provider_options or tuning.insists_on_openvino
        )
        is_chosen = is_named or options.precision != "f32"
        tuning = replace(tuning, accepts_drift=is_chosen, names_openvino=is_named)
        if options.device == "CPU" and not has_precision(options.precision):
            # OpenVINO might emulate it, which is both slower and less precise.
            return replace(tuning.in_f32(), missing_precision=options.precision)
        return tuning
    if tuning.insists_on_openvino:
        raise LoadError(
            f"providers: put {OPENVINO} first, or remove `fallback: false` and `device`"
        )
    return replace(tuning, use_openvino=False)


def _providers(options: ModelOptions) -> dict[str, dict[str, Any]]:
    """Returns the providers that were asked for and that we can use, with their
    options.
    """
    names = options.providers or [OPENVINO]
    provider_options = options.provider_options or [{} for _ in names]
    per_provider = (
        [provider_options] if isinstance(provider_options, dict) else provider_options
    )
    if len(per_provider) != len(names):
        raise LoadError(
            f"provider_options: expected a list of {len(names)}, one for each of "
            f"providers, got {len(per_provider)}"
        )
    usable = {}
    for name, values in zip(names, per_provider, strict=True):
        if name in (OPENVINO, CPU):
            usable[name] = values
        elif name in onnxruntime.get_all_providers():
            logger.warning("providers: %s is not available here, and is left out", name)
        else:
            raise LoadError(unknown_key("providers", name, [OPENVINO, CPU]))
    if not usable:
        raise LoadError(f"providers: expected {OPENVINO} or {CPU} among {names}")
    return usable


def _read_provider_options(
    options: ModelOptions, provider_options: dict[str, Any]
) -> tuple[ModelOptions, dict[str, str], dict[str, dict[str, str]]]:
    settings = options.model_dump(exclude_unset=True)
    passed_on = {}
    properties = {}
    for key, value in provider_options.items():
        _refuse_if_unsafe(key)
        if key in _ALIASES:
            name = _ALIASES[key]
            setting = _PRECISIONS.get(str(value).upper(), value)
            setting = getattr(parse_options(ModelOptions, {name: setting}, key), name)
            if settings.setdefault(name, setting) != setting:
                raise LoadError(f"provider_options: {key} contradicts `{name}`")
        elif key == "load_config":
            properties = _read_load_config(value)
        elif key in _PASSED_ON:
            passed_on[key] = str(value)
        else:
            known = [*_ALIASES, *_PASSED_ON, "load_config"]
            raise LoadError(unknown_key("provider_options", key, known))
    return parse_options(ModelOptions, settings), passed_on, properties


def _read_load_config(value: Any) -> dict[str, dict[str, str]]:
    try:
        config = json.loads(value) if isinstance(value, str) else value
        properties = {
            device: {key: str(setting) for key, setting in values.items()}
            for device, values in config.items()
        }
    except (ValueError, AttributeError):
        raise LoadError(
            'provider_options: expected load_config like {"CPU": {"KEY": "VALUE"}}'
        ) from None
    for values in properties.values():
        for key in values:
            _refuse_if_unsafe(key)
    return properties


def _refuse_if_unsafe(key: str) -> None:
    if key in _REFUSED:
        raise LoadError(f"provider_options: {key} is not allowed: {_REFUSED[key]}")
