"""A route as /docs shows it. FastAPI would document a body only by parsing it itself, and it parses only JSON."""

from typing import Any, get_args, get_type_hints

from typing_extensions import is_typeddict

from replaybank.protocol.arrays import DTYPES
from replaybank.protocol.limits import NAME_PATTERN

from .formats.codecs import JSON, MSGPACK
from .http.route import Route

_ERROR = {"type": "object", "properties": {"error": {"type": "string"}, "message": {"type": "string"}}}
_NAME = {"name": "name", "in": "path", "required": True, "schema": {"type": "string", "pattern": f"^{NAME_PATTERN}$"}}
_FIELD = {"dtype": {"enum": list(DTYPES)}, "shape": {"type": "array", "items": {"type": "integer", "minimum": 0}}}
_DATA = {"data": {"description": "Little-endian bytes in C order (msgpack), or a list."}}
_ARRAY = {"anyOf": [{"type": "array"}, {"type": "object", "properties": _FIELD | _DATA, "required": [*_FIELD, *_DATA]}]}
# What the routes check themselves, and an example that can be sent.
_DETAILS: dict[str, dict[str, Any]] = dict.fromkeys(("ids", "priorities", "positions"), _ARRAY) | {
    "rows": {"type": "object", "additionalProperties": _ARRAY, "examples": [{"obs": [[0.1, 0.2]], "reward": [1.0]}]},
    "schema": {"type": ["object", "null"], "additionalProperties": {"type": "object", "properties": _FIELD}},
}
_EXAMPLES = {"sample": [{"batch_size": 2, "timeout": 1}]}


def describe_route(route: Route) -> dict[str, Any]:
    schema = route.adapter.json_schema()
    definitions = schema.pop("$defs", {})
    schema = _for_users(_inlined(schema, definitions), route.message_type)
    if examples := _EXAMPLES.get(route.handler.__name__):
        schema["examples"] = examples
    description: dict[str, Any] = {
        "parameters": [_NAME] if "{name}" in route.path else [],
        "responses": {
            "200": _content({"type": "object"}),
            "4XX": {"description": "Refused. Nothing was changed.", **_content(_ERROR)},
        },
    }
    if route.method in ("GET", "DELETE"):
        fields = schema["properties"].items()
        description["parameters"] += [{"name": key, "in": "query", "schema": field} for key, field in fields]
    else:
        description["requestBody"] = _content(schema)
    return description


def _content(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {codec.media_type.decode(): {"schema": schema} for codec in (JSON, MSGPACK)}}


def _for_users(schema: dict[str, Any], message_type: Any) -> dict[str, Any]:
    """With the text of a message's fields, and without those that have none."""
    fields = {name: field | _DETAILS.get(name, {}) for name, field in schema["properties"].items()}
    if is_typeddict(message_type):
        texts = {name: _text_of(hint) for name, hint in get_type_hints(message_type, include_extras=True).items()}
        fields = {name: field | {"description": texts[name]} for name, field in fields.items() if texts[name]}
    return schema | {"properties": fields}


def _text_of(hint: Any) -> str | None:
    match get_args(hint):
        case (*_, str(text)):
            return text
        case (inner,):  # Required or NotRequired.
            return _text_of(inner)
    return None


def _inlined(node: Any, definitions: dict[str, Any]) -> Any:
    if isinstance(node, list):
        return [_inlined(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        return _inlined(definitions[node["$ref"].rpartition("/")[2]], definitions)
    return {key: _inlined(value, definitions) for key, value in node.items()}
