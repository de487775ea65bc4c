"""What the user's clearml.conf and variables say of how to talk to the server, besides its address and the login."""

import re
import ssl
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import certifi

from autoscaler.config.files import Unreadable, certificates_in, find, read_certificates

# Each with the variable that overrides it, and its form. Only these forms are sent on, as the bundle is no secret.
API_SETTINGS = {
    "api.http.default_method": ("CLEARML_API_DEFAULT_REQ_METHOD", r"(?i)get|post|put"),
    "api.http.max_req_size": ("", r"[0-9]{1,18}"),
    "api.http.extra_retry_codes": ("CLEARML_API_EXTRA_RETRY_CODES", r"[0-9]{3}(\s*,\s*[0-9]{3})*"),
}
_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
_MOST_OWN_AUTHORITIES = 3


def api_setting(key: str, text: str) -> Any:
    """As clearml.conf takes it. None for what the SDK could not use either."""
    if not re.fullmatch(API_SETTINGS[key][1], text):
        return None
    numbers = [int(number) for number in re.findall("[0-9]+", text)]
    return numbers if key.endswith("codes") else numbers[0] if numbers else text.upper()


def own_authorities(environ: Mapping[str, str]) -> str | None:
    """The private authorities in the bundle that the SDK is told to trust. VMs have the public ones."""
    name = next(filter(None, map(environ.get, _CA_VARIABLES)), None)
    if name is None:
        return None
    public = set(map(ssl.PEM_cert_to_DER_cert, certificates_in(certifi.contents())))
    with suppress(Unreadable):
        theirs = certificates_in(read_certificates(find(name, Path(), environ)))
        own = [index for index, one in enumerate(theirs) if ssl.PEM_cert_to_DER_cert(one) not in public]
        if len(own) > _MOST_OWN_AUTHORITIES:
            # A system's bundle also has public authorities that certifi has dropped. Those that were added come last.
            own = [index for place, index in enumerate(own) if len(theirs) - index == len(own) - place]
        return "".join(f"{theirs[index]}\n" for index in own[-_MOST_OWN_AUTHORITIES:]) or None
    return None
