"""Errors, in the shapes that OpenAI's and Anthropic's clients read."""

from typing import Any

from fastapi import Response

from tp_engine.entrypoints.server.json_text import to_json

HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
CLIENT_LEFT = 499  # Not sent, only counted.
# The log's word for a refusal that has no code of its own.
REASONS = {
    400: "invalid_request",
    403: "forbidden",
    404: "not_found",
    405: "method_not_allowed",
    413: "request_too_large",
    415: "not_json",
    CLIENT_LEFT: "client_left",
    500: "engine_error",
    503: "not_serving",
}


class ApiError(Exception):
    """A refusal, with its HTTP status and the parameter at fault."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @property
    def reason(self) -> str:
        """A word for the cause, which holds nothing of the request."""
        return self.code or REASONS.get(self.status, "refused")

    def body(self) -> dict[str, Any]:
        """Return the error in OpenAI's format."""
        if self.status == 429:
            kind = "rate_limit_error"
        elif self.status >= 500:
            kind = "server_error"
        else:
            kind = "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def response(self, path: str) -> Response:
        """Build the HTTP response, in the error format of the API that `path` belongs to."""
        body = self.anthropic_body() if "/v1/messages" in path else self.body()
        return json_response(body, self.status, HEADERS.get(self.status))


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, "application/json")
