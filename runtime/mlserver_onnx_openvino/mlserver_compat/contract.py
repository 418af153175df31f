"""The private names that we rely on, of MLServer and its metrics libraries."""

import importlib
import inspect

PRIVATE_NAMES = {
    "mlserver.server:MLServer": (
        "_add_signal_handlers _data_plane _grpc_server _inference_pool_registry "
        "_metrics_server _model_registry "
        "_model_repository _model_repository_handlers _rest_server _settings"
    ),
    "mlserver.rest.server:RESTServer": "_app _get_config _server",
    "mlserver.metrics.server:MetricsServer": "_server",
    "mlserver.settings:Settings": (
        "_custom_grpc_server_settings _custom_rest_server_settings"
    ),
    "mlserver.settings:ModelSettings": "_source",
    "mlserver.grpc.server:GRPCServer": (
        "_get_options _interceptors _model_repository_servicer _server"
    ),
    "mlserver.grpc.interceptors:PromServerInterceptor": "_interceptor",
    "mlserver.grpc.interceptors:_PromServerInterceptor": (
        "_grpc_server_handled_total_counter _metrics"
    ),
    "prometheus_client:Histogram": "_buckets _sum _upper_bounds",
    "prometheus_client:Summary": "_count _sum",
    "mlserver.handlers.dataplane:DataPlane": (
        "_ModelInferRequestDuration _ModelInferRequestFailure "
        "_ModelInferRequestSuccess _infer_contextmanager"
    ),
    "mlserver.cloudevents:CloudEventsMiddleware": "_get_headers",
    "mlserver.registry:": "_is_newer",
    "mlserver.registry:SingleModelRegistry": (
        "_clear_default _find_model _load_model _on_model_load _register _reload_model "
        "_versions"
    ),
    "mlserver.registry:MultiModelRegistry": (
        "_model_initialiser _models _on_model_load _on_model_reload _on_model_unload"
    ),
    "mlserver.parallel.model:ParallelModel": "_model",
    "mlserver.parallel.pool:InferencePool": "_responses _start_worker _workers",
    "mlserver.parallel.registry:InferencePoolRegistry": (
        "_default_pool _handle_worker_stop _pools _should_load_model"
    ),
    "mlserver.parallel.worker:Worker": "_handle_response _process_request _settings",
}


def is_present(owner: str, name: str) -> bool:
    module, _, class_name = owner.partition(":")
    try:
        holder = importlib.import_module(module)
        holder = getattr(holder, class_name) if class_name else holder
    except (ImportError, AttributeError):
        return False
    if hasattr(holder, name):
        return True
    # For an instance's attribute, some method must store it.
    return any(
        name in member.__code__.co_names
        for member in vars(holder).values()
        if class_name and inspect.isfunction(member)
    )


def require_private_names() -> None:
    missing = [
        f"{owner.replace(':', '.').rstrip('.')}.{name}"
        for owner, names in PRIVATE_NAMES.items()
        for name in names.split()
        if not is_present(owner, name)
    ]
    if missing:
        raise RuntimeError(
            f"this installation lacks {', '.join(missing)}: "
            "install the versions in constraints.txt"
        )
