import re
import ssl

import pytest

from casemate.base import trust
from casemate.broker import rulebook


@pytest.fixture
def system_root(tmp_path, monkeypatch):
    """A system bundle with one certificate, which no build of Python has as its default."""
    pem = re.search(r"(?s)-----BEGIN.*?END CERTIFICATE-----\n", trust.DEBIAN_BUNDLE.read_text())[0]
    (tmp_path / "roots.crt").write_text(pem)
    monkeypatch.setattr(trust, "DEBIAN_BUNDLE", tmp_path / "roots.crt")
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    return ssl.PEM_cert_to_DER_cert(pem)


def test_upstreams_are_verified_with_the_systems_roots_not_the_interpreters(system_root):
    context = rulebook._client_context.__wrapped__(None, None)
    assert context.get_ca_certs(binary_form=True) == [system_root]
