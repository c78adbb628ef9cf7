"""The row that `Record` writes, and a buffer handle that knows what a first step cannot show of it."""

from functools import partial
from typing import Any

import numpy as np

from ...buffer import Buffer
from ...protocol.schema.field import Field, infer_field
from ...protocol.schema.schema import Schema
from .infos import InfoKeys
from .spaces import Form

_NAMES = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


def step_of(*values: Any, info: dict[str, Any] | None = None) -> dict[str, Any]:
    step = dict(zip(_NAMES, values, strict=True))
    if info:
        step["info"] = info
    return step


def fields_of(observation: Form, action: Form) -> dict[str, Any]:
    flag = Field((), "bool")
    return step_of(observation.fields, action.fields, Field((), "float32"), observation.fields, flag, flag)


def with_known_fields(buffer: Buffer, observation: Form, action: Form, info_keys: InfoKeys) -> Buffer:
    """`buffer`, with writers that take the varying lengths from the spaces, and wide dtypes from the defaults."""
    declared = Schema.declare(fields_of(observation, action)).fields
    varying = {name: field for name, field in declared.items() if field.varies}
    least_dtypes = {}
    for path, default in info_keys.defaults.items():
        if default is not None and not isinstance(default, tuple):
            name = ".".join(map(str, ("info", *path)))
            least_dtypes[name] = infer_field(default, name, batched=False).dtype
    return buffer._proposing(partial(_amended, varying, least_dtypes))


def _amended(varying: dict[str, Field], least_dtypes: dict[str, np.dtype[Any]], inferred: Schema) -> Schema:
    fields = inferred.fields | varying
    for name, least in least_dtypes.items():
        field = fields.get(name)
        if field is not None and not field.text:
            fields[name] = Field(field.describe()["shape"], np.promote_types(field.dtype, least))
    return Schema(fields, inferred.paths)
