"""Codex CLI finishes a task in a real guest, under a spend limit."""

import shlex
from pathlib import Path

import pytest

from tests.rigs.agents import AGENTS, TASK_FILES, check_task
from tests.rigs.clients import require_program
from tests.rigs.host import Host, eventually, sh
from tests.rigs.providers.model import list_charges
from tests.rigs.upstream import Upstream

pytestmark = [pytest.mark.clients, pytest.mark.guest, pytest.mark.timeout(1200)]
API_KEY = "sk-canary-0123456789"
POLICY = """\
version: 1
credentials:
  llm: {preset: openai}
upstream:
  ca: ca.pem
  addresses: {api.openai.com: 127.0.0.1}
profiles:
  base:
    image: coding
    memory: 2GiB
    disk: 2GiB
    limits: {spend: 1 USD}
    egress:
      - {host: api.openai.com, credential: llm, networks: [127.0.0.1]}
"""


def list_codex_executables():
    """Return the native programs that the npm package's script starts."""
    scope_directory = Path(require_program("codex")).resolve().parents[2]
    return list(scope_directory.glob("codex-linux-*/vendor/*/bin/*"))


def test_codex_finishes_its_task_in_a_guest(tmp_path):
    agent, executables = AGENTS["codex"], list_codex_executables()
    host = Host(tmp_path, POLICY)
    with Upstream(agent.host, port=443) as upstream:
        (host.policies / "ca.pem").write_text(upstream.authority.certificate_pem)
        host.cli("secret", "set", "lab/llm", stdin=API_KEY.encode())
        with host.serving():
            sandbox = host.create(timeout=1200)
            for path in executables:
                sandbox.files.write(f"bin/{path.name}", path.read_bytes(), request_timeout=900)
            for name, content in TASK_FILES.items():
                sandbox.files.write(name, content)
            model = agent.serve_task(upstream, API_KEY, sh(sandbox, "pwd").stdout.strip())

            command = f"chmod +x bin/*; bin/{shlex.join(agent.command)} </dev/null"
            result = sh(sandbox, command, timeout=600)

            assert result.exit_code == 0, result.stderr
            check_task(model, result.stdout, sandbox.files.read("output.txt"))
            eventually(lambda: len(host.records("--event", "net.spend")) >= len(model.turns))
            assert list_charges(host.records("--event", "net.spend")) == model.calculate_charges()
