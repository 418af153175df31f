"""Adds our routes, with the bodies that they really take, to MLServer's OpenAPI."""

import copy
import importlib.metadata
import re
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from ...generation.text.parameters import ALIASES
from ...protocols.hugging_face.tei import MODEL_TYPES
from ...protocols.interface import ModelInterface
from ...protocols.openai.base import OpenAiCodec
from ...tasks.registry import TASKS
from .examples import flat_example, infer_example, model_for, v2_example
from .routes import CODECS, NAMED_PATH, OPENAI_PREFIXES
from .routing import MODEL_PATHS

Json = dict[str, Any]
_PACKAGE = "mlserver-onnx-openvino"
_SCHEMAS = "#/components/schemas/"
_V2 = {"$ref": f"{_SCHEMAS}InferenceRequest"}
_FLAT = {
    "type": "object",
    "description": "Each input by its name. Any other key is a request parameter.",
    "properties": {"id": {"type": "string"}, "parameters": {"type": "object"}},
    "additionalProperties": True,
}
_FILE = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
# For the last part of a model's path, this has the route's summary, and its body if it
# is a POST.
_MODEL_ROUTES: dict[str, tuple[str, Json | None]] = {
    "infer": ("V2 inference", _V2),
    "infer_stream": ("V2 inference, as server-sent events", _V2),
    "infer:raw": ("V2 inference, past the model's pipeline", _V2),
    "generate": ("Inference with a flat body", {"anyOf": [_FLAT, _V2]}),
    "generate_stream": ("The same, as server-sent events", {"anyOf": [_FLAT, _V2]}),
    "metadata:raw": ("The tensors that infer:raw takes and gives", None),
    "config": ("Triton's model configuration", None),
    "stats": ("Triton's statistics", None),
}
_HUGGING_FACE = "Hugging Face"
_KSERVE = "Under KServe's prefix"
# The document groups the routes under these names, by the package of their codec.
_PROTOCOLS = {
    "openai": "OpenAI",
    "anthropic": "Anthropic",
    "cohere": "Cohere",
    "vllm": "vLLM",
    "hugging_face": _HUGGING_FACE,
}
_GET_ROUTES = {
    "/v1/models": ("OpenAI", "The models, with their tasks and lengths"),
    "/v1/models/{name}": ("OpenAI", "One model, by a name or an alias"),
    "/openai/v1/models": (_KSERVE, "The models, with their tasks and lengths"),
    "/openai/v1/models/{name}": (_KSERVE, "One model, by a name or an alias"),
    "/info": (_HUGGING_FACE, "The embedder, reranker or classifier that is served"),
    "/health": (_HUGGING_FACE, "Whether the server is ready"),
}


def with_our_routes(
    stock: Json, models: Sequence[ModelInterface], has_key: bool
) -> Json:
    """The examples are for `models`, so that they work as they stand."""
    document = copy.deepcopy(stock)
    document["info"] = {
        "title": _PACKAGE,
        "version": importlib.metadata.version(_PACKAGE),
    }
    document["tags"] = [
        {"name": name} for name in (*_PROTOCOLS.values(), "V2", _KSERVE)
    ]
    paths = document["paths"]
    paths |= _task_paths(models, document["components"]["schemas"])
    # V2's routes have examples for one model, preferably with a version and a task.
    model = min(models, key=_unfitness, default=None)
    for action, (summary, body) in _MODEL_ROUTES.items():
        for path in MODEL_PATHS:
            _add_v2(paths, f"{path}/{action}", summary, body, model)
    _add_v2(paths, "/infer:raw", "infer:raw, on the server's only model", _V2, model)
    _add_v2(paths, "/v2/models/stats", "Triton's statistics of all models", None, model)
    index = paths["/v2/repository/index"]["post"]["requestBody"]
    index["content"]["application/json"]["example"] = {"ready": False}
    names = {}
    if model:
        names = dict.fromkeys(("model_name", "name"), model.name)
        names["model_version"] = model.version or ""
    for operation in (each for methods in paths.values() for each in methods.values()):
        operation.setdefault("tags", ["V2"])
        for parameter in operation.get("parameters", ()):
            if parameter["in"] == "path" and names.get(parameter["name"]):
                parameter.setdefault("example", names[parameter["name"]])
    if has_key:
        schemes = {"key": {"type": "http", "scheme": "bearer"}}
        document["components"]["securitySchemes"] = schemes
        document["security"] = [{"key": []}]
    return document


def _unfitness(model: ModelInterface) -> tuple[bool, bool, str]:
    task = TASKS.get(model.info.task.name) if model.info.task else None
    return not model.version, not task or bool(task.example_file), model.name


def _operation(path: str, summary: str, content: Json | None = None) -> Json:
    in_path = {"in": "path", "required": True, "schema": {"type": "string"}}
    operation: Json = {
        "summary": summary,
        "parameters": [{"name": n, **in_path} for n in re.findall(r"{(\w+)}", path)],
        "responses": {
            "200": {"description": "The answer"},
            "default": {"description": "A JSON object whose `error` has the cause"},
        },
    }
    if content:
        operation["requestBody"] = {"required": True, "content": content}
    return operation


def _add_v2(
    paths: Json,
    path: str,
    summary: str,
    body: Json | None,
    model: ModelInterface | None,
) -> None:
    content = None
    if body:
        media = {"schema": body}
        if model and path.endswith(":raw"):
            media["example"] = v2_example(model.info.graph_signature.inputs)
        elif model:
            media["example"] = (
                infer_example(model) if body is _V2 else flat_example(model)
            )
        content = {"application/json": media} | _FILE
    operation = _operation(path, summary, content)
    # MLServer's own description of the reply still holds.
    method = "post" if body else "get"
    path_item = paths.setdefault(path, {})
    operation["responses"] |= path_item.get(method, {}).get("responses", {})
    operation["responses"].pop("422", None)
    path_item[method] = operation


def _task_paths(models: Sequence[ModelInterface], schemas: Json) -> Json:
    paths: Json = {}
    for path, codec in CODECS.items():
        model = model_for(codec.tasks, models)
        example = dict(codec.example)
        is_named = path.startswith(NAMED_PATH)
        if model and not is_named:
            example["model"] = model.name
        body = _body_of(codec, schemas)
        content = {codec.body_format: {"schema": body, "example": example}}
        if codec.body_format != "application/json":
            content[codec.body_format]["schema"] = _as_form(body, schemas, example)
        if path == NAMED_PATH:
            content |= _FILE
        operation = _operation(path, codec.summary, content)
        operation["description"] = (
            f"For a model that serves {' or '.join(codec.tasks)}."
        )
        if model and is_named:
            operation["parameters"][0]["example"] = model.name
        operation["tags"] = [_protocol_of(path, codec)]
        paths[path] = {"post": operation}
    for path, (protocol, summary) in _GET_ROUTES.items():
        paths[path] = {"get": _operation(path, summary) | {"tags": [protocol]}}
    name = {"name": "model", "in": "query", "schema": {"type": "string"}}
    if model := model_for(tuple(MODEL_TYPES), models):
        name["example"] = model.name
    paths["/info"]["get"]["parameters"].append(name)
    return paths


def _protocol_of(path: str, codec: type[OpenAiCodec[Any]]) -> str:
    if path.startswith(OPENAI_PREFIXES[1]):
        return _KSERVE
    package = codec.__module__.split(".")[2]
    return _HUGGING_FACE if path.startswith(NAMED_PATH) else _PROTOCOLS[package]


def _as_form(reference: Json, schemas: Json, example: Json) -> Json:
    """A form shows each field's own example. An empty field counts as absent."""
    form = copy.deepcopy(schemas[reference["$ref"].removeprefix(_SCHEMAS)])
    for key, field in form["properties"].items():
        field["example"] = example.get(key, [] if field.get("type") == "array" else "")
    form["properties"]["file"] = {"type": "string", "format": "binary"}
    return dict(form)


def _body_of(codec: type[OpenAiCodec[Any]], schemas: Json) -> Json:
    """Returns the schema of a body: the route's keys, its task's keys, and the ignored
    keys.
    """
    body_type = codec.body_type
    body = _schema_of(body_type, schemas)
    task_properties = _schema_of(TASKS[codec.tasks[0]].parameters_type, schemas)[
        "properties"
    ]
    task_keys = {
        key: task_properties.get(ALIASES.get(key, key))
        for key in sorted(codec.task_keys())
    }
    ignored = {
        key: {"description": "Accepted, without effect"} for key in body_type.ignored
    }
    known = {key: schema for key, schema in task_keys.items() if schema}
    body["properties"] = known | ignored | body["properties"]
    schemas[body_type.__name__] = body
    return {"$ref": _SCHEMAS + body_type.__name__}


def _schema_of(body_type: type[BaseModel], schemas: Json) -> Json:
    """Two bodies may have parts of one name, so each part is named after its body."""
    schema = body_type.model_json_schema(
        ref_template=f"{_SCHEMAS}{body_type.__name__}.{{model}}"
    )
    for name, part in schema.pop("$defs", {}).items():
        schemas[f"{body_type.__name__}.{name}"] = part
    return schema
