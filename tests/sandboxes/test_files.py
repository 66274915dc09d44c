"""Files through the SDK."""

import asyncio
import hashlib
import io
import random
from functools import partial

import httpx
import pytest
from e2b import (
    AsyncSandbox,
    FileNotFoundException,
    FileType,
    InvalidArgumentException,
    NotEnoughSpaceException,
    Sandbox,
)

from tests.rigs.host import eventually, sh

pytestmark = pytest.mark.guest


def test_write_list_move_and_remove(host, sandbox):
    files = sandbox.files
    odd = 'a/b/ü "q" %41.txt'
    assert files.write(odd, "one", metadata={"by": "me"}).path == f"/home/user/{odd}"
    files.write_files([{"path": "a/two", "data": b"\0\xff"}, {"path": "/tmp/three", "data": ""}])
    paths = ["/tmp/x;y;ü.txt", "/tmp/back\\slash"]
    assert [
        each.path for each in files.write_files([{"path": p, "data": p} for p in paths])
    ] == paths
    sh(sandbox, "ln -s b a/link; touch $'a/not\\xffutf8'")
    listed = {entry.path.removeprefix("/home/user/a/"): entry for entry in files.list("a", depth=3)}
    assert list(listed) == ["b", odd[2:], "link", "not\ufffdutf8", "two"]
    assert (listed["b"].type, listed["b"].owner) == (FileType.DIR, "user")
    assert (listed[odd[2:]].size, listed[odd[2:]].metadata) == (3, {"by": "me"})
    assert listed["link"].symlink_target == "/home/user/a/b"
    files.write("a/not\ufffdutf8", "restored")
    assert sh(sandbox, "cat $'a/not\\xffutf8'; touch $'a/not\\xfeutf8'").stdout == "restored"
    with pytest.raises(InvalidArgumentException, match="matches 2 names"):
        files.read("a/not\ufffdutf8")
    names = [f"a{chr(code)}b" for code in (1, 9, 10, 13, 27, 34, 37, 43, 92, 127)] + [
        " é\\",
        "x" * 255,
    ]
    files.write_files([{"path": f"batch/{name}", "data": name} for name in names])
    assert {entry.name: files.read(entry.path) for entry in files.list("batch")} == {
        name: name for name in names
    }
    long_path = "/tmp" + f"/{'é' * 127}" * 15
    assert files.write(long_path, "long").path == long_path
    assert files.read(long_path) == "long"
    files.rename("a/two", "~/c/two")
    assert files.read("c/two", format="bytes") == b"\0\xff"
    assert files.read("/tmp/three") == ""
    assert files.read("/proc/sys/kernel/ostype") == "Linux\n"
    assert (files.make_dir("d"), files.make_dir("d")) == (True, False)
    files.remove("a")
    assert not files.exists("a")
    assert {"api.file.write", "api.file.read", "api.file.remove"} <= set(host.events(sandbox))


def test_errors_say_what_is_wrong(sandbox):
    sh(sandbox, "mkfifo pipe")
    with pytest.raises(FileNotFoundException, match="/home/user/missing"):
        sandbox.files.read("missing")
    for path in ("pipe", "/dev/zero"):
        with pytest.raises(InvalidArgumentException, match="not a regular file"):
            sandbox.files.read(path)
    files = sandbox.files
    files.write("file", "original")
    for call, message in (
        (partial(files.read, "/etc"), "path '/etc' is a directory"),
        (partial(files.read, "file/child"), "not a directory"),
        (partial(files.write, "/etc", ""), "path is a directory: /etc"),
        (partial(files.write, "file/a/b", ""), "path is a file: /home/user/file"),
        (partial(files.write, "pipe", ""), "no such device or address"),
        (partial(files.make_dir, "file"), "path already exists but it is not a directory"),
        (partial(files.make_dir, "file/child"), "path is a file"),
        (partial(files.list, "file"), "path is not a directory"),
        (partial(files.rename, "file", "/dev/shm/file"), "invalid cross-device link"),
        (partial(files.rename, "/home", "/home/a/b"), "invalid (argument|cross-device link)"),
        (partial(files.remove, "/dev/shm"), "device or resource busy"),
    ):
        with pytest.raises(InvalidArgumentException, match=message):
            call()
    for headers in (
        {"Content-Encoding": "gzip"},
        {"Content-Encoding": "br"},
        {"Content-Type": "multipart/form-data; boundary=b"},
        {"X-Metadata-key": "x" * 5000},
        {"X-Metadata-key": b"\xff"},
    ):
        response = httpx.post(sandbox.upload_url("file"), content="replaced", headers=headers)
        assert response.status_code == 400
    assert files.read("file") == "original"
    sh(sandbox, "fallocate -l $(($(df --output=avail . | tail -1) - 500))K ballast")
    with pytest.raises(NotEnoughSpaceException):
        sandbox.files.write("large", bytes(5 << 20))


@pytest.mark.parametrize("options", [{}, {"use_octet_stream": False}, {"gzip": True}])
def test_large_file_arrives_whole_both_ways(sandbox, options):
    data = random.Random(0).randbytes(9_000_001)
    sandbox.files.write("large", io.BytesIO(data), **options)
    back = hashlib.sha256()
    for piece in sandbox.files.read("large", format="stream"):
        back.update(piece)
    assert back.hexdigest() == hashlib.sha256(data).hexdigest()


def test_download_that_is_cut_is_an_error(sandbox):
    sh(sandbox, "truncate -s 100G sparse")
    with httpx.stream("GET", sandbox.download_url("sparse"), timeout=120) as response:
        pieces = response.iter_bytes()
        next(pieces)
        sandbox.kill()
        with pytest.raises(httpx.TransportError):
            sum(map(len, pieces))


def test_signed_url_opens_one_file_for_a_time(sandbox):
    upload = httpx.post(
        sandbox.upload_url("page.html"), files={"file": "<script>"}, data={"a": "b"}
    )
    assert upload.json() == [{"name": "page.html", "path": "/home/user/page.html", "type": "file"}]
    url = sandbox.download_url("page.html", use_signature_expiration=60)
    response = httpx.get(url)
    assert response.text == "<script>"
    assert response.headers["content-type"] == "application/octet-stream"
    for method, forged in (
        ("GET", url.replace("page.html", ".bashrc")),
        ("GET", url + "0"),
        ("POST", url),
        ("GET", sandbox.download_url("page.html", use_signature_expiration=-1)),
    ):
        assert httpx.request(method, forged).status_code == 401


def test_signed_url_works_for_a_key_that_did_not_make_the_sandbox(host, sandbox):
    sandbox.files.write("note", "text")
    key = host.cli("key", "create", "lab/visitor").stdout.decode().strip()
    url = Sandbox.connect(sandbox.sandbox_id, **host.sdk | {"api_key": key}).download_url("note")
    assert httpx.get(url).text == "text"
    host.cli("key", "revoke", "lab/visitor")
    assert httpx.get(url).status_code == 401


def test_polled_watch_follows_new_directories(sandbox):
    watch = sandbox.files.watch_dir("~", recursive=True)
    sh(sandbox, "mkdir -p a/b && echo hi > a/b/c")
    seen = {(event.type.value, event.name) for event in watch.get_new_events()}
    assert {("create", "a"), ("create", "a/b"), ("create", "a/b/c")} <= seen
    sh(sandbox, "mv a z && rm z/b/c")
    assert ("rename", "a") in {(event.type.value, event.name) for event in watch.get_new_events()}
    watch.stop()


async def test_streamed_watch(host):
    async with await AsyncSandbox.create("base", **host.sdk) as sandbox:
        events = []
        watch = await sandbox.files.watch_dir("~", events.append, include_entry=True)
        await sandbox.files.write("new", "text")
        await asyncio.to_thread(eventually, lambda: len(events) >= 3)
        await watch.stop()
    assert [event.type.value for event in events] == ["create", "chmod", "write"]
    assert events[-1].entry.path == "/home/user/new"


def test_a_single_write_ignores_the_multipart_file_name(sandbox):
    for path in ('/tmp/a"b%20c.txt', "/tmp/q%22a%20b.txt"):
        sandbox.files.write(path, "content")
        assert sandbox.files.read(path) == "content"
