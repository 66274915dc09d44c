"""Fixtures for tests that run third-party clients. tests/rigs/clients.py describes them."""

import contextlib
import os

import pytest

from casemate.crypto.x509 import Authority
from tests.rigs.broker import Host
from tests.rigs.clients import ClientSandbox
from tests.rigs.upstream import Upstream


@pytest.fixture(scope="session")
def authority():
    return Authority.create("Mock upstreams")


@pytest.fixture
def broker_host(tmp_path, authority):
    with contextlib.closing(Host(tmp_path, authority.certificate_pem)) as host:
        yield host


@pytest.fixture
def start_upstream(broker_host, authority):
    """Start a mock that receives `port` of every host name. Without `names`, it has no TLS."""
    with contextlib.ExitStack() as stack:

        def start(*names, port=443):
            upstream = stack.enter_context(Upstream(*names, authority=authority))
            broker_host.network.ports[port] = upstream.port
            return upstream

        yield start


@pytest.fixture
def start_sandbox(broker_host, tmp_path):
    """Start a ClientSandbox with the policy that is published at the time."""
    if os.geteuid() != 0:
        pytest.skip("NOT RUN: a client's namespaces need root; use ./dev clients")
    with contextlib.ExitStack() as stack:

        def start(sandbox_id="sandbox1", profile="base"):
            sandbox = ClientSandbox(broker_host, tmp_path / sandbox_id, sandbox_id, profile)
            return stack.enter_context(contextlib.closing(sandbox))

        yield start
