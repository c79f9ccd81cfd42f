"""Adds the API key to a server's headers, if the key is meant for that server, in the form that the server takes."""

import os
from contextlib import suppress

from yarl import URL

from tokenpace.errors import InputError
from tokenpace.http.urls import azure_deployment, http_url, is_loopback

# Only OpenAI and Microsoft run servers under these. Azure's other domains, such as cloudapp.azure.com, are for rent.
_OWN_DOMAINS = (
    "api.openai.com",
    *("openai.azure.com", "openai.azure.us", "openai.azure.cn"),
    *("cognitiveservices.azure.com", "cognitiveservices.azure.us", "cognitiveservices.azure.cn"),
    *("services.ai.azure.com", "models.ai.azure.com", "api.cognitive.microsoft.com"),
)


def with_api_key(headers: dict[str, str], variable: str | None, root: URL) -> dict[str, str]:
    """Return the user's headers, with the key in `variable` added unless they or the URL already hold credentials.

    With no `variable`, the key is OPENAI_API_KEY, and only the servers that it is meant for get it.
    """
    if not (variable or takes_the_default_key(root)):
        return headers
    key = os.environ.get(variable or "OPENAI_API_KEY", "").strip()
    if variable and not key:  # The message does not name it, in case the key itself was typed there.
        raise InputError("the variable that --api-key-env names is not set")
    if not key.isprintable():
        raise InputError("the API key has a line break or a control character in it")
    given = {name.lower() for name in headers}
    if not key or root.user or "authorization" in given:
        return headers
    is_azure = azure_deployment(root) or "api-version" in root.query
    if is_azure and "api-key" in given:
        return headers
    # Azure takes a key in a header of its own, and only an Entra token, which is a JWT, as a bearer.
    if is_azure and key.count(".") != 2:
        headers = headers | {"api-key": key}
    return headers | {"Authorization": f"Bearer {key}"}


def takes_the_default_key(url: URL) -> bool:
    """Return whether a URL is OpenAI's, Azure's, on the host in OPENAI_BASE_URL, or on loopback.

    A key that is meant to travel over HTTPS is never sent over plain HTTP.
    """
    if is_loopback(url.host or ""):
        return True
    host = _host(url)
    if url.scheme == "https" and any(f".{host}".endswith(f".{domain}") for domain in _OWN_DOMAINS):
        return True
    with suppress(ValueError):
        base = http_url(os.environ.get("OPENAI_BASE_URL", "").strip())
        return host == _host(base) and url.scheme in ("https", base.scheme)
    return False


def _host(url: URL) -> str:
    """Return the host that is connected to: in lower case and in ASCII, without the dot of a fully qualified name."""
    return (url.raw_host or "").removesuffix(".")
