"""Downloads an image from a host that --allowed_media_domains lists, within limits of size and time."""

import asyncio
import ipaddress
import socket
import ssl
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import httpx2

from tp_engine.errors import InputError
from tp_engine.frontend.budget import POLL_SECONDS, RequestBudget

MAX_BYTES = 32 * 2**20
MAX_SECONDS = 10.0  # For one image, from the first look-up to the last byte.
MAX_REDIRECTS = 5
DEFAULT_PORTS = {"http": 80, "https": 443}


def fetch(url: str, allowed_hosts: Collection[str], budget: RequestBudget) -> bytes:
    """Return the file at an http or https URL. An InputError's message is a predicate about the image."""
    hosts = {host.lower().strip("[]").rstrip(".") for host in allowed_hosts}
    with ThreadPoolExecutor(1, "image download") as thread:  # The caller's thread may have a running loop.
        return thread.submit(asyncio.run, _fetch_in_time(url, hosts, budget)).result()


async def _fetch_in_time(url: str, hosts: set[str], budget: RequestBudget) -> bytes:
    download = asyncio.ensure_future(asyncio.wait_for(_follow_redirects(url, hosts), MAX_SECONDS))
    while not download.done():
        budget.check_wanted()
        await asyncio.wait([download], timeout=POLL_SECONDS)
    try:
        return download.result()
    except InputError:
        raise
    except TimeoutError as error:
        raise InputError(f"was not downloaded within {MAX_SECONDS:g} seconds") from error
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
        raise InputError(f"cannot be downloaded ({type(error).__name__}: {error!s:.200})") from error


async def _follow_redirects(address: str, hosts: set[str]) -> bytes:
    url = httpx2.URL(address)
    for _ in range(1 + MAX_REDIRECTS):
        # Each hop has a connection of its own, since two names may share an address but not a certificate.
        async with httpx2.AsyncHTTPTransport(verify=_tls_context()) as transport:
            response = await _get(transport, url, await _checked_addresses(url, hosts))
            if not response.has_redirect_location:
                return await _read_body(response)
            url = url.join(response.headers["location"])
    raise InputError(f"is behind more than {MAX_REDIRECTS} redirects")


async def _checked_addresses(url: httpx2.URL, hosts: set[str]) -> list[str]:
    """Resolve a URL's host once, or refuse it.

    Whoever controls a listed name could point it into the server's own network. So an address that is not
    public must be listed itself.
    """
    host = url.raw_host.decode().rstrip(".")
    if url.scheme not in DEFAULT_PORTS or not {host, url.host} & hosts:
        raise InputError(f"is at {url.scheme:.20}://{host:.200}, which allowed_media_domains does not list")
    port = url.port or DEFAULT_PORTS[url.scheme]
    if not 0 < port < 2**16:
        raise InputError("has a URL with an impossible port")
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    addresses = [ipaddress.ip_address(entry[4][0]) for entry in found]
    allowed = [
        str(it)
        for it in addresses
        if it.is_global or str(it) in hosts or (host == "localhost" and it.is_loopback)
    ]
    if not allowed:
        raise InputError(f"is at {host}, whose address is not public and is not in allowed_media_domains")
    return allowed


async def _get(
    transport: httpx2.AsyncHTTPTransport, url: httpx2.URL, addresses: list[str]
) -> httpx2.Response:
    """Send the request to the first of the checked addresses that accepts a connection."""
    request = httpx2.Request(
        "GET",
        url.copy_with(host=addresses[0]),
        headers={"Host": url.netloc.decode(), "User-Agent": "tp-engine", "Accept-Encoding": "identity"},
        extensions={"sni_hostname": url.raw_host.decode()},
    )
    try:
        return await transport.handle_async_request(request)
    except httpx2.ConnectError:
        if len(addresses) == 1:
            raise
        return await _get(transport, url, addresses[1:])


async def _read_body(response: httpx2.Response) -> bytes:
    if not response.is_success:
        raise InputError(f"cannot be downloaded (its host answered {response.status_code})")
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        if len(body) > MAX_BYTES:
            raise InputError(f"is larger than the limit of {MAX_BYTES // 2**20} MiB for a download")
    return bytes(body)


@cache
def _tls_context() -> ssl.SSLContext:
    return httpx2.create_ssl_context()
