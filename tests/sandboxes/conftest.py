"""One host for the tests that boot real guests, with mock upstreams behind its broker."""

import secrets
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from casemate.base.kernels import KERNELS, MINIMAL
from tests.rigs.host import Host
from tests.rigs.upstream import Upstream

POLICY = """\
version: 1
credentials:
  billing:
    host: api.billing.example
    header: Authorization
    format: "Bearer {secret}"
    env: BILLING_TOKEN
upstream:
  ca: upstream-ca.pem
  addresses:
    api.billing.example: [127.0.0.1]
    other.billing.example: [127.0.0.1]
    python.mirror.example: [127.0.0.1]
    apt.mirror.example: [127.0.0.1]
profiles:
  base:
    image: python
    memory: 256MiB
    disk: 256MiB
    egress:
      - host: api.billing.example
        methods: [GET]
        paths: ["/v1/**"]
        credential: billing
        networks: [127.0.0.1/32]
      - host: python.mirror.example
        preset: python-index
        networks: [127.0.0.1/32]
      - host: apt.mirror.example
        preset: apt-mirror
        networks: [127.0.0.1/32]
  sealed:
    image: python
    memory: 256MiB
    disk: 256MiB
  brief:
    image: python
    memory: 256MiB
    disk: 256MiB
    lifetime: 6s
  metered:
    image: python
    memory: 256MiB
    disk: 256MiB
    lifetime: 10m
    limits: {upload: 10KiB}
    egress:
      - host: other.billing.example
        networks: [127.0.0.1/32]
  large:
    image: python
    vcpus: 2
    memory: 384MiB
    disk: 1GiB
"""
NAMES = (
    "api.billing.example",
    "other.billing.example",
    "python.mirror.example",
    "apt.mirror.example",
)


@pytest.fixture(scope="package")
def resolver(tmp_path_factory):
    """Points the host's lookups at loopback, where a test can see any that is made."""
    settings = tmp_path_factory.mktemp("resolver") / "resolv.conf"
    settings.write_text("nameserver 127.0.0.1\n")
    settings.chmod(0o644)
    if not Path("/etc/resolv.conf").exists():
        # The C library then asks loopback by itself.
        yield
        return
    subprocess.run(["mount", "--bind", settings, "/etc/resolv.conf"], check=True)
    yield
    subprocess.run(["umount", "--lazy", "/etc/resolv.conf"], check=True)


@pytest.fixture(scope="package")
def lab(tmp_path_factory, resolver):
    host = Host(tmp_path_factory.mktemp("lab"), POLICY)
    secret = f"canary-{secrets.token_hex(16)}"
    with Upstream(*NAMES, port=443) as upstream:
        (host.policies / "upstream-ca.pem").write_text(upstream.authority.certificate_pem)
        with host.serving():
            host.cli("secret", "set", "lab/billing", stdin=secret.encode())
            yield SimpleNamespace(host=host, upstream=upstream, secret=secret)


@pytest.fixture(scope="module", params=KERNELS)
def each_kernel(request, lab):
    """Runs a module's tests once with every profile on each kernel."""
    if request.param == MINIMAL:
        yield request.param
        return
    original = lab.host.policy_file.read_text()
    lab.host.policy_file.write_text(
        original.replace("    image: python\n", f"    image: python\n    kernel: {request.param}\n")
    )
    try:
        lab.host.up()
        assert list(lab.host.status()["kernels"]) == [request.param]
        yield request.param
    finally:
        lab.host.policy_file.write_text(original)
        lab.host.up()


@pytest.fixture
def host(lab):
    return lab.host


@pytest.fixture
def upstream(lab):
    lab.upstream.requests.clear()
    lab.upstream.routes.clear()
    return lab.upstream


@pytest.fixture
def create(host):
    """Makes sandboxes, and kills them after the test."""
    made = []

    def create(profile="base", **options):
        made.append(host.create(profile, **options))
        return made[-1]

    yield create
    for sandbox in made:
        sandbox.kill()


@pytest.fixture
def sandbox(create):
    return create()
