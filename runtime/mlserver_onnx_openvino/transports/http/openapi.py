"""Adds our routes, with the bodies that they really take, to MLServer's OpenAPI."""

import copy
import re
from typing import Any

from pydantic import BaseModel

from ...generation.text.parameters import ALIASES
from ...protocols.openai.base import OpenAiCodec
from ...tasks.registry import TASKS
from .routes import CODECS, OPENAI_PREFIXES
from .routing import MODEL_PATHS

Json = dict[str, Any]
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


def with_our_routes(stock: Json) -> Json:
    document = copy.deepcopy(stock)
    paths = document["paths"]
    schemas = document["components"]["schemas"]

    def add(
        path: str,
        summary: str,
        body: Json | None,
        takes_files: bool,
        content_type: str = "application/json",
    ) -> None:
        in_path = {"in": "path", "required": True, "schema": {"type": "string"}}
        operation: Json = {
            "summary": summary,
            "parameters": [
                {"name": n, **in_path} for n in re.findall(r"{(\w+)}", path)
            ],
            "responses": {
                "200": {"description": "The answer"},
                "default": {"description": "A JSON object whose `error` has the cause"},
            },
        }
        if body:
            content = {content_type: {"schema": body}} | (_FILE if takes_files else {})
            operation["requestBody"] = {"required": True, "content": content}
        # MLServer's own description of the reply still holds.
        method = "post" if body else "get"
        path_item = paths.setdefault(path, {})
        operation["responses"] |= path_item.get(method, {}).get("responses", {})
        operation["responses"].pop("422", None)
        path_item[method] = operation

    for action, (summary, body) in _MODEL_ROUTES.items():
        for path in MODEL_PATHS:
            add(f"{path}/{action}", summary, body, True)
    add("/infer:raw", "infer:raw, on the server's only model", _V2, True)
    add("/v2/models/stats", "Triton's statistics of all models", None, False)
    for prefix in OPENAI_PREFIXES:
        add(f"{prefix}/models", "The names that `model` may have", None, False)
        add(f"{prefix}/models/{{name}}", "One of those names", None, False)
    for path, codec in CODECS.items():
        summary = f"For a model that serves {' or '.join(codec.tasks)}"
        add(path, summary, _body_of(codec, schemas), False, codec.body_format)
    return document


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
