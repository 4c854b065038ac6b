"""The base URL and API key of a server, from what a user typed."""

import ipaddress
import os
import re
import socket
from urllib.parse import urlsplit

import psutil

from vllm_conformance.errors import ConformanceError

API_KEY_VARIABLE = "VLLM_API_KEY"

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_PASTED_ROUTE = re.compile(r"(/inference/v1/generate|/v1(/chat/completions|/completions|/models)?)?/*$", re.IGNORECASE)
# People paste passwords that hold "/" or "@". Only the colon tells those from a path, as in `host/vllm@main`.
_PASSWORD = r":(?!\d*(?:[/?#\s]|$)|\d+['\",)])[^@\n]*@"
# What looks like a port or a path may be a password too, so it goes up to the last "@", unless that begins a git ref.
_LONG_PASSWORD = r":[^\s?#]*@(?(git)(?=[^\s?#]*@|[\w-]+(?:\.[\w-]+|:\d+)+/))"
_SECRET = rf"(?:{_LONG_PASSWORD}|{_PASSWORD}|:/[^\s@]*@)"
_USER = re.compile(
    rf"(?P<scheme>(?P<git>git\+\w+)?://)(?:(?!\d+(?:\.\d+){{3}}:|localhost:)[^/\s:?\[]*{_SECRET})?(?:[^/\s?]*@)?"
    rf"|^[\w.%-]+(?!://){_SECRET}(?:[^/\s?]*@)?"
)
_QUERY = re.compile(r"(?<!\S)([^\s?/:]*[/:][^\s?]*\?)[^\s#`]*[^\s#`'\").,:]")
_PIP_FRAGMENT = r"(?:(?:sha\d+|md5|egg|subdirectory)=[^&\s]*+&?)+(?!\S)"
_FRAGMENT = re.compile(rf"(?<!\S)([^\s#:]*:[^\s#]*#)(?=\S*=)(?!{_PIP_FRAGMENT})[^\s`]*[^\s`'\").,:]")


def base_url(typed: str) -> str:
    """`host:port`, `URL/` and `URL/v1` all name the same server."""
    typed = typed.strip()
    if "@" in typed or "?" in typed:
        raise ConformanceError(
            f"--url cannot hold a password or a query, since reports show it. Put the key in {API_KEY_VARIABLE}."
        )
    try:
        parts = urlsplit(typed if "://" in typed else f"http://{typed}")
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not typed.isprintable() or " " in typed:
        raise ConformanceError(f"--url {typed!r} is not an HTTP address. It should look like http://127.0.0.1:8000.")
    return f"{parts.scheme}://{parts.netloc}{_PASTED_ROUTE.sub('', parts.path, count=1)}"


def is_this_machine(url: str) -> bool:
    """By loopback, or by any of its own names and addresses."""
    host = (urlsplit(url).hostname or "").removesuffix(".")
    if host in ("localhost", socket.gethostname().lower()):
        return True
    return any(each.is_loopback or each.is_unspecified or each in _own_addresses() for each in _addresses_of(host))


def _addresses_of(host: str) -> list[_Address]:
    try:
        return [_address(str(found[4][0])) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):  # Only a proxy may know the name.
        return []


def _own_addresses() -> list[_Address]:
    found = (each for interface in psutil.net_if_addrs().values() for each in interface)
    return [_address(each.address) for each in found if each.family in (socket.AF_INET, socket.AF_INET6)]


def _address(text: str) -> _Address:
    address = ipaddress.ip_address(text.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address


def api_key_from_environment() -> str | None:
    key = os.environ.get(API_KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise ConformanceError(f"{API_KEY_VARIABLE} holds characters that an HTTP header cannot carry.")
    return key or None


def without_passwords(text: object) -> str:
    """Each URL in it loses its user and password, and its parameters are masked, since any may be a token."""
    return _FRAGMENT.sub(r"\1***", _QUERY.sub(r"\1***", _USER.sub(r"\g<scheme>", str(text))))
