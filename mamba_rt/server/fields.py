"""Reads the fields of a request's JSON, and refuses a request in OpenAI's form."""

import reprlib
from typing import Any

from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError

REQUIRED: Any = object()
_CONTAINERS = {dict: "an object", list: "a list"}


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @property
    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
        kind = kinds.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class Fields:
    """A JSON object whose fields are taken one by one. A null counts as absent."""

    def __init__(self, values: Any, name: str = "") -> None:
        self._prefix = f"{name}." if name else ""
        self.left = {key: value for key, value in checked(dict, values, name).items() if value is not None}

    def take(self, key: str, kind: Any, default: Any = None) -> Any:
        if key in self.left:
            return checked(kind, self.left.pop(key), self._prefix + key)
        if default is REQUIRED:
            raise self.error(key, "is missing")
        return default

    def section(self, key: str) -> "Fields":
        return Fields(self.left.pop(key, {}), self._prefix + key)

    def sections(self, key: str) -> list["Fields"]:
        return [Fields(each, f"{self._prefix}{key}[{index}]") for index, each in enumerate(self.take(key, list, []))]

    def error(self, key: str, complaint: str) -> ApiError:
        name = (self._prefix + key)[:100]
        return ApiError(f"{name!r} {complaint}", name)

    def refuse_the_rest(self) -> None:
        for key in self.left:
            raise self.error(key, "is not supported")


def checked(kind: Any, value: Any, name: str) -> Any:
    """`kind` is one that `schema.convert` knows, or else dict, list or object."""
    if kind in (dict, list, object):
        if not isinstance(value, kind):
            raise ApiError(f"{name!r} must be {_CONTAINERS[kind]}, not {reprlib.repr(value)}", name)
        return value
    try:
        return schema.convert(kind, value, name)
    except MambaError as error:
        raise ApiError(str(error), name) from None
