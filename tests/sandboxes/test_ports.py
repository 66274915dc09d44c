"""A guest's own servers, through the api."""

import json
import shutil
import time

import aiohttp
import httpx
import pytest

from tests.rigs.browser import page_at
from tests.rigs.host import eventually

pytestmark = pytest.mark.guest

# It listens on loopback alone, as most development servers do.
SERVER = r"""
import base64, hashlib, http.server, json, threading

# The second event follows the page's acknowledgement of the first, so buffering would deadlock.
acknowledged, finished = threading.Event(), threading.Event()
PAGE = b'''<img src="/delay-load"><script>
new EventSource("/events").onmessage = ({data}) => { document.body.append(data); fetch("/" + data) }
</script>'''

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if key := self.headers["Sec-WebSocket-Key"]:
            digest = hashlib.sha1(f"{key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode()).digest()
            self.wfile.write(b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
                             b"Sec-WebSocket-Accept: " + base64.b64encode(digest) + b"\r\n\r\n")
            size, mask = self.rfile.read(2)[1] & 127, self.rfile.read(4)
            text = bytes(c ^ mask[i % 4] for i, c in enumerate(self.rfile.read(size)))
            return self.wfile.write(bytes([0x81, size]) + text.upper())
        if self.path == "/page":
            return self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n" + PAGE)
        if self.path == "/events":
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
            self.wfile.write(b"data: first\n\n")
            acknowledged.wait()
            return self.wfile.write(b"data: second\n\n")
        if self.path in ("/first", "/second"):
            (acknowledged if self.path == "/first" else finished).set()
        if self.path == "/delay-load":
            finished.wait(60)
        if self.path == "/disconnect":
            return
        body = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
        self.send_response(200)
        self.send_header("Set-Cookie", "theirs=1; Domain=localhost; Path=/")
        self.end_headers()
        self.wfile.write(json.dumps([self.path, dict(self.headers), body]).encode())

    do_POST = do_GET

for address in ("127.0.1.1", 8002), ("192.0.0.2", 8003):
    threading.Thread(target=http.server.ThreadingHTTPServer(address, Handler).serve_forever).start()
http.server.ThreadingHTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
"""


@pytest.fixture
def served(host, sandbox):
    sandbox.files.write("server.py", SERVER)
    sandbox.commands.run("python3 server.py", background=True, timeout=0)
    headers = {
        "Host": sandbox.get_host(8000),
        "E2B-Traffic-Access-Token": sandbox.traffic_access_token,
    }
    eventually(lambda: httpx.get(host.url, headers=headers, timeout=60).status_code == 200)
    return headers


def link(host, sandbox, port):
    return host.cli("link", f"lab/{sandbox.sandbox_id}", str(port)).stdout.decode().strip()


def test_port_is_private(host, sandbox, served, create):
    response = httpx.post(f"{host.url}/sandboxes/a%2Fb?c=%20", headers=served, content="sent")
    path, headers, body = response.json()
    assert (path, body) == ("/sandboxes/a%2Fb?c=%20", "sent")
    assert sandbox.traffic_access_token not in json.dumps(headers)
    assert response.headers["set-cookie"] == "theirs=1; Path=/"
    assert "content-type" not in response.headers
    for token in ("", sandbox._envd_access_token, create().traffic_access_token):
        headers = {**served, "E2B-Traffic-Access-Token": token}
        assert httpx.get(host.url, headers=headers).status_code == 403

    application_headers = {"X-API-Key": "app", "X-Access-Token": "app", "Content-Encoding": "br"}
    _, headers, body = httpx.post(
        host.url, headers=served | application_headers, content="x"
    ).json()
    assert (application_headers.items() <= headers.items(), body) == (True, "x")
    credentials = {
        "X-API-Key": host.key,
        "Authorization": f"Bearer {host.key}",
        "X-Access-Token": sandbox._envd_access_token,
        "Cookie": f'a={{"b": 1}}; token={sandbox.traffic_access_token}',
    }
    headers = httpx.get(host.url, headers=served | credentials).json()[1]
    assert {name: headers[name] for name in credentials if name in headers} == {
        "Cookie": 'a={"b": 1}'
    }


def test_listen_addresses_and_gateway_errors(host, sandbox, served):
    def send_request(port, path="/", **headers):
        headers = {**served, "Host": sandbox.get_host(port), **headers}
        return httpx.get(host.url + path, headers=headers, timeout=60)

    assert [send_request(port).status_code for port in (8002, 8003)] == [200, 200]
    assert send_request(8000, "/disconnect").status_code == 502
    expected = {"sandboxId": sandbox.sandbox_id, "code": 502}
    message = "The sandbox is running but port is not open"
    assert send_request(8001).json() == {**expected, "message": message, "port": 8001}
    no_token = {"E2B-Traffic-Access-Token": ""}
    before_kill = send_request(8000, **no_token)
    sandbox.kill()
    response = send_request(8000)
    assert response.status_code == 502
    assert response.json() == {**expected, "message": "The sandbox was not found"}
    after_kill = send_request(8000, **no_token)
    assert (after_kill.status_code, after_kill.text) == (403, before_kill.text)


async def test_websocket(host, served):
    async with (
        aiohttp.ClientSession() as session,
        session.ws_connect(host.url, headers=served) as ws,
    ):
        await ws.send_str("hello")
        assert await ws.receive_str() == "HELLO"


def test_link_opens_one_port_for_a_time(host, sandbox, served):
    url = httpx.URL(link(host, sandbox, 8000))
    site = {"Host": url.netloc.decode()}
    first = httpx.get(host.url, params=url.params, headers=site)
    assert (first.status_code, first.headers["location"]) == (303, str(url.copy_with(query=None)))
    opened = {**site, "Cookie": first.headers["set-cookie"].split(";")[0] + "; theirs=1"}
    assert httpx.get(host.url, headers=opened).json()[1]["Cookie"] == "theirs=1"
    for change in (
        {"Host": sandbox.get_host(8001)},
        {"Origin": "http://8000-othersandbox.localhost"},
        {"Sec-Fetch-Site": "same-site"},
    ):
        assert httpx.get(host.url, headers={**opened, **change}).status_code == 403
    request = {"json": {"port": 8000, "seconds": 1}, "headers": {"X-API-Key": host.key}}
    brief = httpx.post(f"{host.url}/sandboxes/{sandbox.sandbox_id}/links", **request).json()["url"]
    time.sleep(1)
    assert httpx.get(host.url, params=httpx.URL(brief).params, headers=site).status_code == 403


@pytest.mark.skipif(not shutil.which("chromium"), reason="NOT RUN: chromium is not on PATH")
def test_link_opens_in_a_browser(host, sandbox, served, tmp_path):
    page = page_at(link(host, sandbox, 8000), tmp_path)
    assert "HeadlessChrome" in page
    assert "casemate_link" not in page
    assert "firstsecond" in page_at(link(host, sandbox, 8000).replace("/?", "/page?"), tmp_path)
