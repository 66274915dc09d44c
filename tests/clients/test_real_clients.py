"""Real clients work from a real guest with no flags, against mock upstreams."""

import base64
import shlex
import struct
import subprocess
from types import SimpleNamespace

import pytest

from tests.rigs import services, tools
from tests.rigs.host import Host, sh
from tests.rigs.upstream import TcpServer, Upstream, reply

pytestmark = [pytest.mark.guest, pytest.mark.long]
NAMES = ("api.anthropic.com", "api.openai.com", "github.com", "api.test", "py.test", "npm.test")
SECRET = "canary-0123456789abcdef"
POLICY = """\
version: 1
credentials:
  claude: {preset: anthropic}
  gpt: {preset: openai}
  hub: {preset: github, repositories: [corp/app], branches: ["agent/*"]}
  key: {host: api.test}
upstream:
  ca: ca.pem
  addresses: {%s}
profiles:
  base:
    image: coding
    memory: 1GiB
    disk: 1GiB
    limits: {spend: 1 USD}
    egress:
      - {host: api.anthropic.com, credential: claude, networks: &here [127.0.0.1]}
      - {host: api.openai.com, credential: gpt, networks: *here}
      - {host: github.com, credential: hub, networks: *here}
      - {host: api.test, credential: key, networks: *here}
      - {host: api.test, port: 8443, credential: key, networks: *here}
      - {host: api.test, port: 5432, protocol: tcp, networks: *here}
      - {host: py.test, preset: python-index, networks: *here}
      - {host: npm.test, preset: npm-registry, networks: *here}
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    assert tools.archive().exists(), "run `python -m tests.rigs.tools prepare`"
    addresses = ", ".join(f"{name}: 127.0.0.1" for name in NAMES)
    host = Host(tmp_path_factory.mktemp("clients"), POLICY % addresses)
    with Upstream(*NAMES, port=443) as upstream:
        (host.policies / "ca.pem").write_text(upstream.authority.certificate_pem)
        for name in ("claude", "gpt", "hub", "key"):
            host.cli("secret", "set", f"lab/{name}", stdin=SECRET.encode())
        with host.serving():
            sandbox = host.create(timeout=3000)

            def run(command):
                result = sh(
                    sandbox, f"PATH=$PATH:~/bin PYTHONPATH=~/python bash -ec {shlex.quote(command)}"
                )
                assert result.exit_code == 0, result.stdout + result.stderr
                return result.stdout

            sandbox.files.write("tools.tar", tools.archive().read_bytes(), request_timeout=900)
            run("tar xf tools.tar")
            yield SimpleNamespace(host=host, upstream=upstream, run=run)


def test_curl_over_both_versions(lab):
    lab.upstream.routes["/echo"] = lambda seen, peer: peer.sendall(
        reply(seen.header("authorization").encode())
    )
    curl = "curl -sS -w ' %{http_version}\\n' https://api.test/echo"
    masked = f"Bearer {'*' * len(SECRET)}"
    assert lab.run(f"{curl}; {curl} --http1.1") == f"{masked} 2\n{masked} 1.1\n"


def test_git_clones_and_pushes(lab, tmp_path):
    bare = services.serve_git(lab.upstream, tmp_path, "corp/app")
    output = lab.run(
        "git clone -q https://github.com/corp/app.git; cd app; head -c 2M /dev/urandom > blob;"
        "git add .; git -c user.name=a -c user.email=a@b commit -qm a;"
        "git push -q origin HEAD:agent/fix; ! git push origin HEAD:main 2>&1"
    )
    assert "[remote rejected] HEAD -> main (casemate:" in output
    assert subprocess.check_output(["git", "branch"], cwd=bare).split() == [b"agent/fix"]
    password = base64.b64decode(lab.upstream.requests[-1].header("authorization")[6:])
    assert password.endswith(SECRET.encode())


def test_psql(lab):
    def message(kind, body):
        return kind + struct.pack("!I", len(body) + 4) + body

    def postgres(peer):
        # A request for encryption is eight bytes, and is declined.
        while len(peer.recv(1000)) == 8:
            peer.sendall(b"N")
        peer.sendall(message(b"R", bytes(4)) + message(b"Z", b"I"))
        tag = peer.recv(1000)[5:].upper()
        peer.sendall(message(b"C", tag) + message(b"Z", b"I"))
        peer.recv(1000)

    with TcpServer(postgres, port=5432):
        assert lab.run("psql -h api.test -U me -c begin") == "BEGIN\n"


def test_uv_installs_an_older_release(lab):
    services.serve_python_project(lab.upstream, "answer", {"1.0": 30, "2.0": 1})
    assert lab.run("uv venv -q; uv pip install -q answer; .venv/bin/python -m answer") == "1.0\n"


def test_grpc(lab):
    script = (
        "import grpc\n"
        "channel = grpc.secure_channel('api.test:8443', grpc.ssl_channel_credentials())\n"
        "print(channel.unary_unary('/t.Echo/Key')(b'')[:9])\n"
        "print(*channel.stream_stream('/t.Echo/Chat')(iter([b'a', b'b'])))"
    )
    with services.grpc_server(lab.upstream.authority, "api.test", 8443):
        assert lab.run(f"python -c {shlex.quote(script)}") == "b'Bearer **'\nb'a' b'b'\n"


def test_node_and_npm(lab):
    services.serve_npm_package(lab.upstream, "npm.test", "@corp/tool", {"1.0.0": 30, "2.0.0": 1})
    script = (
        "console.log(require('@corp/tool/package.json').version);"
        "fetch('https://api.test/').then(r => r.text()).then(console.log)"
    )
    assert lab.run(f"npm install @corp/tool >&2; node -e {shlex.quote(script)}") == "1.0.0\nok\n"
    assert lab.host.records("--host", "npm.test")[-1]["package"] == "@corp/tool"


def test_the_model_sdks_are_metered(lab):
    services.serve_models(lab.upstream)
    script = (
        "import anthropic, openai\n"
        "ask = {'max_tokens': 99, 'messages': [{'role': 'user', 'content': 'hi'}]}\n"
        "claude, gpt = anthropic.Anthropic().messages, openai.OpenAI().chat.completions\n"
        "print(claude.create(model='claude-opus-4-6', **ask).content[0].text)\n"
        "with claude.stream(model='claude-opus-4-6', **ask) as s: print(*s.text_stream)\n"
        "print(gpt.create(model='gpt-5', **ask).choices[0].message.content)\n"
        "chunks = gpt.create(model='gpt-5', stream=True, **ask)\n"
        "print(*(chunk.choices[0].delta.content for chunk in chunks))"
    )
    assert lab.run(f"python -c {shlex.quote(script)}") == "hi\n" * 4
    charges = [record["usd"] for record in lab.host.records("--event", "net.spend")]
    assert charges == ["0.00175"] * 2 + ["0.000625"] * 2


def test_pip_installs_an_older_release(lab):
    services.serve_python_project(lab.upstream, "reply", {"1.0": 30, "2.0": 1})
    assert lab.run("pip install -q reply; python -m reply") == "1.0\n"


@pytest.mark.skipif("cargo" not in tools.extras(), reason="needs cargo")
def test_cargo_downloads_a_crate(lab):
    services.serve_crate(lab.upstream, "api.test", "answer")
    # Cargo asks the compiler for its version alone.
    version = subprocess.check_output(["rustc", "-vV"], text=True)
    script = f"#!/bin/sh\necho {shlex.quote(version)}"
    lab.run(f"echo {shlex.quote(script)} > bin/rustc; chmod +x bin/rustc")
    assert "version: 1.0.0" in lab.run("cargo info answer --index sparse+https://api.test/")
    assert lab.upstream.requests[-1].target == "/crates/answer/1.0.0/download"


@pytest.mark.skipif("jlink" not in tools.extras(), reason="needs a JDK")
def test_a_java_runtime_with_its_own_keystore(lab):
    assert lab.run("java/bin/java -cp java Fetch https://api.test/") == "ok"
