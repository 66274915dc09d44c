"""The multipart parser, against the encoders of E2B's Python and JavaScript SDKs."""

import asyncio
import contextlib
import json
import re
import shutil
import subprocess

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from casemate.api.multipart import MAX_PART_HEADER_BYTES, iterate_parts
from casemate.runtime.ipc import CallError

CONTENT_TYPE = "multipart/form-data; boundary=b"
NAMES = [f"/a{chr(code)}z" for code in range(1, 256)] + ["\\", "a\\\\b", '\\"', " a ", '%41 "q"']
NODE_ENCODER = """
const form = new FormData();
for (const name of JSON.parse(process.argv[1])) form.append("file", new Blob([name]), name);
const response = new Response(form);
console.log(response.headers.get("content-type"));
response.arrayBuffer().then((body) => process.stdout.write(Buffer.from(body)));
"""


def parse_files(content_type, body, chunk_size=1000):
    async def iterate_chunks():
        for offset in range(0, len(body), chunk_size):
            yield body[offset : offset + chunk_size]

    async def collect_files():
        return [
            (part.file_name, b"".join([chunk async for chunk in part.chunks]))
            async for part in iterate_parts(content_type, iterate_chunks())
        ]

    return asyncio.run(collect_files())


def encode_with_httpx(files):
    request = httpx.Request("POST", "http://api.test", files=[("file", file) for file in files])
    return request.headers["Content-Type"], request.read()


def test_names_from_httpx():
    files = [(name, name.encode()) for name in NAMES]
    assert parse_files(*encode_with_httpx(files)) == files


@pytest.mark.skipif(not shutil.which("node"), reason="NOT RUN: node is not on PATH")
def test_names_from_node():
    names = [*NAMES, "literal%09"]
    output = subprocess.check_output(["node", "-e", NODE_ENCODER, json.dumps(names)])
    content_type, _, body = output.partition(b"\n")
    assert parse_files(content_type.decode(), body) == [(name, name.encode()) for name in names]


def test_url_encoded_name_is_refused_only_if_ambiguous():
    assert parse_files(*encode_with_httpx([("a%20b", b"")])) == [("a%20b", b"")]
    with pytest.raises(CallError, match="by itself"):
        parse_files(*encode_with_httpx([("q%3D%22a%22", b"")]))


NAME_STRATEGY = st.text(st.characters(codec="utf-8", min_codepoint=1), min_size=1).filter(
    lambda name: not re.search("%[0-9A-F]{2}", name)
)
CONTENT_STRATEGY = st.lists(st.sampled_from([b"\r\n", b"--", b"\r", b"x"])).map(b"".join)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    st.lists(st.tuples(NAME_STRATEGY, CONTENT_STRATEGY), min_size=1, max_size=3), st.integers(1, 99)
)
def test_round_trip_at_any_chunk_size(files, chunk_size):
    assert parse_files(*encode_with_httpx(files), chunk_size) == files


def test_truncated_body_is_refused():
    content_type, body = encode_with_httpx([("a", b"text")])
    for size in range(len(body.rstrip())):
        with pytest.raises(CallError, match="closing boundary"):
            parse_files(content_type, body[:size])


def test_oversize_header_is_refused():
    with pytest.raises(CallError, match="exceeds"):
        parse_files(CONTENT_TYPE, b"--b\r\n" + b"x" * 2 * MAX_PART_HEADER_BYTES)


FRAGMENTS = b"--b|--|\r\n|\r\n\r\n|; filename=|; filename*=utf-8''|\"|\\|%22|\xff|;| |x".split(b"|")


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map(b"".join))
def test_malformed_input_raises_only_call_error(fragment):
    body = b"--b\r\nContent-Disposition: form-data" + fragment + b"\r\n\r\nx\r\n--b--"
    with contextlib.suppress(CallError):
        assert parse_files(CONTENT_TYPE, body, 7)
