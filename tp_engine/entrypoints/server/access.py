"""Who may use the server: the address that it listens on, its keys, and what a web page can send to it."""

import hashlib
import ipaddress
import re
import socket
from collections.abc import Sequence

from fastapi import Request

from tp_engine.entrypoints.server.errors import ApiError
from tp_engine.errors import InputError

BACKLOG = 2048
HOST_HEADER = re.compile(r"(?:\[(?P<ipv6>.+)\]|(?P<name>[^:]+))(?::\d+)?")


class Access:
    """Authenticates requests by API key.

    With no key, the server accepts only loopback clients, unless --allow_no_api_key is given.
    """

    def __init__(self, keys: Sequence[str], allow_no_api_key: bool) -> None:
        if not all(re.fullmatch("[!-~]+", key) for key in keys):
            raise InputError(
                "A key in --api_key or TP_ENGINE_API_KEY is empty, or is not printable ASCII without spaces."
            )
        if keys and allow_no_api_key:
            raise InputError("An API key is set, so --allow_no_api_key has no effect. Drop one of them.")
        # Only digests are compared, so the time that a comparison takes says nothing of a key.
        self._digests = frozenset(map(_digest, keys))
        self._is_local_only = not keys and not allow_no_api_key

    def listen(self, host: str, port: int) -> socket.socket:
        """Bind the listening socket. A local-only server refuses any address but a loopback one."""
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            ipv4 = [entry for entry in found if entry[0] == socket.AF_INET]
            family, kind, protocol, _, address = (ipv4 or found)[0]
            if self._is_local_only and not _is_loopback(str(address[0])):
                raise InputError(
                    f"--host {host} is open to other machines. Give --api_key, "
                    "or --allow_no_api_key to serve anyone who can reach it."
                )
            bound = socket.create_server(address, family=family, backlog=BACKLOG)
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"Cannot listen on {host} port {port}: {error}. Choose another --host or --port."
            ) from error
        # asyncio turns Nagle's algorithm off only on sockets that name TCP as their protocol.
        return socket.socket(family, kind, protocol, bound.detach())

    def tenant(self, request: Request) -> str:
        """Authenticate the request, and return its key's digest, which salts the prefix cache.

        It is empty if the server has no keys. A request that is not allowed raises ApiError.
        """
        if self._is_local_only:
            _check_host_header(request)
        if not self._digests:
            return ""
        for digest in map(_digest, _offered_keys(request)):
            if digest in self._digests:
                return digest
        raise ApiError(
            401,
            "Send a valid key as 'Authorization: Bearer KEY' or 'x-api-key: KEY'.",
            code="invalid_api_key",
        )

    def check_operator(self, request: Request) -> None:
        """Authenticate a request that changes or profiles the server, and refuse browsers.

        Any web page could post to a route that takes no body, but its browser would send an Origin header.
        """
        self.tenant(request)
        if "origin" in request.headers:
            raise ApiError(403, "A web page may not use this route.")


async def read_body(request: Request, limit: int) -> bytearray:
    """Read a JSON request body of at most `limit` bytes."""
    # A web page can post text or a form to any address, but JSON needs a CORS preflight to succeed first.
    media_type, _, _ = request.headers.get("content-type", "").partition(";")
    if media_type.strip().lower() != "application/json":
        raise ApiError(415, "Send the body with the header 'Content-Type: application/json'.")
    too_large = f"The body is larger than {limit} bytes, this server's --max_body_size."
    if int(request.headers.get("content-length", 0)) > limit:
        raise ApiError(413, too_large)
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > limit:
            raise ApiError(413, too_large)
    return body


def _check_host_header(request: Request) -> None:
    """Guard against DNS rebinding: a page can point its domain at 127.0.0.1, but Host still names it."""
    host = HOST_HEADER.fullmatch(request.headers.get("host", "localhost"))
    if not host or not _is_loopback(host["ipv6"] or host["name"]):
        raise ApiError(
            403,
            "With no API key, this server answers only to localhost and loopback addresses in the "
            "Host header. Start it with --api_key or --allow_no_api_key to use another name.",
        )


def _offered_keys(request: Request) -> list[str]:
    """OpenAI's clients send a bearer token, and Anthropic's send x-api-key."""
    keys = request.headers.getlist("x-api-key")
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        keys.append(token)
    return [key.strip() for key in keys]


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
