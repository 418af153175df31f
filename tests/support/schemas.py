"""JSON schemas that crash or stall the libraries that read them."""


def with_schema(schema):
    wrapped = {"type": "json_schema", "json_schema": {"schema": schema}}
    return {"response_format": wrapped}


def chain(length, link, last):
    """Each definition is `link` of a reference to the next."""
    links = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$defs": links | {f"d{length}": last}, "$ref": "#/$defs/d0"}


HARMFUL = {
    "overflows the stack": chain(
        1500, lambda inner: {"type": "array", "items": inner}, {}
    ),
    "has too many properties": {"properties": {f"p{n}": {} for n in range(9000)}},
    "is slow to validate": chain(
        40, lambda inner: {"allOf": [inner, inner]}, {"const": 1}
    ),
    "takes much memory": {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"},
    "is slow at each token": {"const": "ab" * 100_000},
}
