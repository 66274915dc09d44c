"""The system's root certificates, whichever build of CPython is running."""

import ssl
from pathlib import Path

DEBIAN_BUNDLE = Path("/etc/ssl/certs/ca-certificates.crt")


def find_system_roots() -> Path | None:
    """OpenSSL's default file comes second: conda's builds name a private copy there."""
    candidates = (DEBIAN_BUNDLE, Path(ssl.get_default_verify_paths().openssl_cafile))
    return next((path for path in candidates if path.is_file()), None)
