"""The trust stores that a real guest starts with."""

import pytest

from casemate.guest import identity, nss, truststore
from tests.rigs.host import sh

pytestmark = pytest.mark.guest


def test_each_store_has_the_authority(sandbox):
    def read_file(path):
        return bytes(sandbox.files.read(path, format="bytes", user="root"))

    authority = read_file(identity.AUTHORITY)
    (certificate,) = truststore.parse_certificates(authority)
    assert authority in read_file(sh(sandbox, "printenv HTTPLIB2_CA_CERTS").stdout.strip())
    assert certificate in read_file(identity.JAVA_BUNDLE)
    for home in ("/home/user", "/root"):
        for directory in (nss.LEGACY_DIRECTORY, nss.XDG_DIRECTORY):
            database = read_file(f"{home}/{directory}/cert9.db")
            assert database == nss.build_certificate_database(certificate)
    assert sh(sandbox, "find ~ ! -user user").stdout == ""
