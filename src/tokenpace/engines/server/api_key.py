"""Adds the API key to a server's headers, in the form that the server takes."""

import os

from yarl import URL

from tokenpace.client.http import azure_deployment
from tokenpace.errors import InputError


def with_api_key(headers: dict[str, str], variable: str | None, root: URL) -> dict[str, str]:
    """Return the user's headers, with the key in `variable` added unless they or the URL already hold credentials."""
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
