"""On a credential's host, ranges and stored encodings give the right bytes and no secret."""

import base64
import contextlib
import email
import gzip
import random
import re
import zlib
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from casemate.broker import caps
from casemate.broker.encodings import SearchedEncodedBody
from casemate.broker.messages import Refusal
from casemate.broker.pace import Turns
from casemate.broker.ranges import format_ranges, parse_ranges, resolve_ranges, widen_ranges
from casemate.broker.scrub import Scrubber
from tests.rigs import http2
from tests.rigs.broker import ask
from tests.rigs.s3 import (
    REGION,
    Bucket,
    StoredObject,
    build_range_response,
    compute_crc32,
    compute_etag,
    select_ranges,
)
from tests.rigs.upstream import chunk, chunked_head, reply

SECRET = b"sk-canary/0123+456789abcdef"
CONTENT = random.Random(0).randbytes(50_000)
COMPRESSED = gzip.compress(CONTENT)
GZIP = ["Content-Encoding: gzip"]
AWS = {"aws": {"region": REGION, "service": "s3"}}


def publish_credential(host, secret=SECRET, limits=None, **credential):
    host.publish(
        {"host": "api.test", "credential": "key"},
        credentials={"key": {"host": "api.test", **credential}},
        secrets={"key": secret.decode()},
        limits=limits,
    )


@pytest.fixture
def guest(host):
    publish_credential(host)
    return host.guest()


def serve_object(api, content, headers=(), **options):
    api.routes["/"] = lambda seen, peer: peer.sendall(
        build_range_response(seen, content, headers, **options)
    )


def fetch_range(guest, specs, method="GET", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return guest.fetch(method=method, headers={"Range": f"bytes={specs}", **headers})


def parse_parts(response):
    """Return each part's Content-Range and data."""
    if content_range := response.getheader("content-range"):
        return [(content_range, response.data)]
    header = f"Content-Type: {response.getheader('content-type')}\r\n\r\n".encode()
    parts = email.message_from_bytes(header + response.data).get_payload()
    return [(part["content-range"], part.get_payload(decode=True)) for part in parts]


def generate_spec(generator, secret_offset, size):
    """Most ends fall in the secret, or put the edge of the widened range in it."""
    first, last = sorted(
        max(secret_offset + generator.choice([0, 0, -1024, 1024]) + generator.randint(-5, 45), 0)
        if generator.random() < 0.8
        else generator.randrange(size + 2000)
        for _ in range(2)
    )
    return generator.choice([f"{first}-{last}", f"{first}-", f"-{max(size - first, 0)}"])


@pytest.mark.parametrize("upstream_ignores_range", [False, True])
def test_every_range_is_a_slice_of_the_masked_object(guest, api, upstream_ignores_range):
    generator, client = random.Random(1), guest.http()
    for _ in range(40 if upstream_ignores_range else 90):
        spelling = generator.choice([SECRET, base64.b64encode(b"user:" + SECRET)])
        filler = bytes(generator.choices(b"abc -", k=generator.choice([0, 30, 6000])))
        offset = generator.choice([0, len(filler), generator.randint(0, len(filler))])
        content = filler[:offset] + spelling + filler[offset:]
        masked, size = Scrubber([SECRET]).clean(content), len(content)
        serve_object(api, content, range_header="" if upstream_ignores_range else None)
        specs = [generate_spec(generator, offset, size) for _ in range(generator.choice([1, 1, 3]))]
        header = "bytes=" + ", ".join(specs)
        response = ask(client, headers={"Range": header})
        expected = {index for pair in select_ranges(header, size) for index in range(*pair)}
        assert response.status == (206 if expected else 416), header
        received = []
        for content_range, data in parse_parts(response) if expected else ():
            first, last, total = map(int, re.findall(r"\d+", content_range))
            assert (data, total) == (masked[first : last + 1], size), header
            received += range(first, last + 1)
        assert sorted(received) == sorted(expected), header


def test_a_secret_cannot_be_read_one_byte_at_a_time(guest, api):
    serve_object(api, CONTENT + SECRET + CONTENT)
    client, offsets = guest.http(), range(len(CONTENT), len(CONTENT) + len(SECRET))
    for name in ("Range", "x-ms-range", "X_Amz_Range", "Request-Range"):
        api.routes["/"] = lambda seen, peer, name=name: peer.sendall(
            build_range_response(seen, CONTENT + SECRET + CONTENT, range_header=seen.header(name))
        )
        data = [ask(client, headers={name: f"bytes={index}-{index}"}).data for index in offsets]
        assert b"".join(data) == b"*" * len(SECRET)


def test_a_range_costs_one_small_request_on_a_reused_connection(guest, api):
    serve_object(api, CONTENT)
    for _ in range(2):
        response = fetch_range(guest, "20000-20007")
    assert (response.data, response.getheader("accept-ranges")) == (CONTENT[20000:20008], "bytes")
    requests = [(seen.header("range"), seen.connection) for seen in api.requests]
    assert requests == [("bytes=18976-21031", 1)] * 2


def test_a_range_works_over_http2(guest, api):
    serve_object(api, CONTENT)
    response = http2.Client(guest, "api.test").fetch(headers=[("range", "bytes=-9")])
    assert (response.status, response.body, response.complete) == (206, CONTENT[-9:], True)


@pytest.mark.parametrize("options", [{}, {"range_header": ""}], ids=["honoured", "ignored"])
def test_if_range_selects_the_range_or_the_complete_object(guest, api, options):
    serve_object(api, CONTENT, **options)
    current = fetch_range(guest, "9000-", If_Range=compute_etag(CONTENT))
    stale = fetch_range(guest, "9000-", If_Range='"stale"')
    assert (current.status, current.data) == (206, CONTENT[9000:])
    assert (stale.status, stale.data) == (200, CONTENT)


def test_head_describes_the_requested_range(guest, api):
    serve_object(api, CONTENT)
    response = fetch_range(guest, "5000-5009", "HEAD")
    described = [response.getheader(name) for name in ("content-length", "content-range")]
    assert (response.status, described) == (206, ["10", "bytes 5000-5009/50000"])
    assert fetch_range(guest, "0-1,9000-9001", "HEAD").getheader("content-length") == "50000"


@pytest.mark.parametrize("specs", ["50000-", "99999-", "-0"])
def test_an_unsatisfiable_range_gets_the_upstreams_416(guest, api, specs):
    serve_object(api, CONTENT)
    response = fetch_range(guest, specs)
    assert (response.status, response.getheader("content-range")) == (416, "bytes */50000")
    assert b"InvalidRange" in response.data


def test_a_digest_of_the_widened_range_is_dropped(guest, api):
    names = ["Content-MD5", "Content-Digest", "x-amz-checksum-crc32", "Docker-Content-Digest"]
    serve_object(api, CONTENT, [f"{name}: 1" for name in names])
    for specs, expected in [("5-9", names[3:]), ("5-", names[3:]), ("0-", names)]:
        response = fetch_range(guest, specs)
        assert [name for name in names if response.getheader(name)] == expected


@pytest.mark.parametrize(
    "wire",
    [
        reply(SECRET[:9], "206 Partial Content", ["Content-Range: bytes 5000-5008/9000"]),
        reply(SECRET[:9], "200 OK", ["Content-Range: bytes 5000-5008/9000"]),
        reply(SECRET[:9], "206 Partial Content", ["Content-Range: bytes 5000-5008/*"]),
        reply(SECRET[:9], "206 Partial Content", ["Content-Range: bytes 0-8999/9000"]),
        reply(SECRET[:9], "206 Partial Content"),
    ],
    ids=["no margin", "status 200", "no size", "wrong length", "no Content-Range"],
)
def test_a_partial_response_with_no_margin_is_refused(guest, api, wire):
    api.routes["/"] = lambda _, peer: peer.sendall(wire)
    response = fetch_range(guest, "5000-5008")
    assert response.status == 502 and SECRET[:9] not in response.data


def test_a_body_that_ends_inside_a_secret_is_not_forwarded(guest, api):
    head = chunked_head("Content-Range: bytes 0-99999/100000").replace(b"200", b"206")
    api.routes["/"] = lambda _, peer: peer.sendall(head + chunk(SECRET[:-1]) + chunk(b""))
    with pytest.raises(OSError):
        fetch_range(guest, "0-9")


def test_a_slice_with_status_200_is_not_taken_for_the_object(guest, api):
    content = CONTENT + SECRET + CONTENT

    def send_unlabelled_slice(seen, peer):
        [(start, stop)] = select_ranges(seen.header("range") or "0-", len(content))
        peer.sendall(reply(content[start:stop]))

    api.routes["/"] = send_unlabelled_slice
    first = len(CONTENT) + 1025
    assert fetch_range(guest, f"{first}-").data == content[first:]


@pytest.mark.parametrize(
    ("method", "headers"),
    [
        ("GET", {"Range": "items=0-3"}),
        ("GET", {"Range": "bytes=9-3"}),
        ("GET", {"Range": "bytes=" + "0-1," * (caps.RANGE_COUNT + 1)}),
        ("GET", {"Range": "bytes=0-3", "x-ms-range": "bytes=1-2"}),
        ("GET", {"x-ms-range": "bytes=0-3", "x-ms-range-get-content-md5": "true"}),
        ("DELETE", {"Range": "bytes=0-3"}),
    ],
)
def test_an_unsupported_range_is_refused_and_not_dropped(guest, api, method, headers):
    response = guest.fetch(method=method, headers=headers)
    assert response.status in (400, 403) and b"ange" in response.data and not api.requests


def test_fields_that_select_no_response_bytes_are_unchanged(guest, api):
    fields = {"x-ms-range": "bytes=0-511", "x-amz-copy-source-range": "bytes=5-9"}
    fields |= {"content-range": "bytes 0-1/2", "x-date-range": "1-2"}
    guest.fetch(method="PUT", headers=fields, body=b"ab")
    guest.fetch("/?comp=pagelist", headers=fields)
    assert [fields.items() <= dict(seen.headers).items() for seen in api.requests] == [True] * 2


def test_discarded_bytes_are_limited_and_counted(host, guest, api, monkeypatch):
    serve_object(api, CONTENT, range_header="")
    publish_credential(host, limits={"download": "20KiB"})
    with pytest.raises(OSError):
        fetch_range(guest, "-1")
    assert "limits.download" in host.records("net.error")[0]["reason"]
    monkeypatch.setattr(caps, "RANGE_SKIP_BYTES", 1000)
    publish_credential(host)
    assert b"ignores Range" in fetch_range(guest, "-1").data


@pytest.mark.parametrize("prefetch_bytes", [0, 1 << 20])
def test_a_stored_gzip_object_keeps_its_bytes(guest, api, monkeypatch, prefetch_bytes):
    monkeypatch.setattr(caps, "ENCODED_PREFETCH_BYTES", prefetch_bytes)
    compressed = gzip.compress(CONTENT * 20, 1)
    serve_object(api, compressed, GZIP)
    response = guest.fetch()
    assert (response.data, response.getheader("content-encoding")) == (compressed, "gzip")
    for specs in ("0-9", "700000-700009", "900000-", "-5", "0-"):
        [(start, stop)] = select_ranges(specs, len(compressed))
        assert fetch_range(guest, specs).data == compressed[start:stop]


def test_no_range_of_a_compressed_secret_is_sent(guest, api):
    serve_object(api, gzip.compress(CONTENT + SECRET * 9 + CONTENT), GZIP)
    assert [fetch_range(guest, specs).status for specs in ("0-", "50000-50050")] == [502] * 2
    assert guest.fetch().data == CONTENT + b"*" * len(SECRET) * 9 + CONTENT


@pytest.mark.parametrize("piece_size", [1, 7, 300])
async def test_a_compressed_stream_is_reset_before_any_part_of_a_secret(piece_size):
    prefix = CONTENT[:1000]
    compressed = gzip.compress(prefix + SECRET + prefix)
    pieces = (compressed[at : at + piece_size] for at in range(0, len(compressed), piece_size))

    async def read_piece():
        return next(pieces)

    out = Mock(held=0, sandbox=Mock(turns=Turns(1)))
    body = SearchedEncodedBody(Mock(trailers=None, read=read_piece), Scrubber([SECRET]), out)
    received = b""
    with pytest.raises(Refusal, match="holds a credential"):
        while True:
            received += await body.read()
    assert received and prefix.startswith(zlib.decompressobj(31).decompress(received))


def test_cloud_storage_is_asked_for_the_stored_gzip_if_the_client_accepts_it(guest, api):
    def transcode(seen, peer):
        content, headers = (
            (COMPRESSED, GZIP) if "gzip" in seen.header("accept-encoding") else (CONTENT, [])
        )
        peer.sendall(reply(content, headers=["x-goog-stored-content-encoding: gzip", *headers]))

    api.routes["/"] = transcode
    assert guest.fetch(headers={"Accept-Encoding": "gzip, br"}).data == COMPRESSED
    assert guest.fetch().data == CONTENT


@pytest.mark.parametrize(
    ("coding", "session_token"), [("br", b""), ("zstd", b":session-token"), ("gzip", b"")]
)
def test_any_stored_encoding_passes_when_no_secret_is_sent(host, api, coding, session_token):
    publish_credential(host, secret := b"AKID:" + SECRET + session_token, **AWS)
    guest = host.guest()
    bucket = Bucket(api, secret.decode())
    bucket.objects[""] = StoredObject(CONTENT, [f"Content-Encoding: {coding}"])
    response = guest.fetch(headers={"x-amz-checksum-mode": "ENABLED"})
    assert response.data == CONTENT
    assert response.getheader("x-amz-checksum-crc32") == compute_crc32(CONTENT)
    assert fetch_range(guest, "30000-30009").data == CONTENT[30000:30010]
    assert len(api.requests) == 2


@pytest.mark.parametrize("source", ["second credential", "header"])
def test_an_unsearchable_encoding_is_refused_when_any_secret_is_sent(host, api, source):
    secret = f"AKID:{SECRET.decode()}"
    credentials = {"key": {"host": "api.test"} | ({} if source == "header" else AWS)}
    secrets = {"key": secret}
    if source == "second credential":
        credentials["other"], secrets["other"] = {"host": "api.test"}, "another-secret"
    host.publish(
        {"host": "api.test", "credential": "key"}, credentials=credentials, secrets=secrets
    )
    guest = host.guest()
    serve_object(api, CONTENT, ["Content-Encoding: br"])
    for response in (guest.fetch(), fetch_range(guest, "5-9"), fetch_range(guest, "0-")):
        assert response.status == 502 and b"Content-Encoding" in response.data


def test_a_range_works_on_githubs_rest_api(host, api):
    credential = {"preset": "github", "repositories": ["corp/app"]}
    publish_credential(host, **credential)
    path = "/repos/corp/app/contents/file"
    api.routes[path] = lambda seen, peer: peer.sendall(build_range_response(seen, CONTENT))
    assert host.guest().fetch(path, headers={"Range": "bytes=5-9"}).data == CONTENT[5:10]


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.lists(st.sampled_from(["-", "-", ",", " ", "0", "7", "40", "9" * 19, "x"]), max_size=9))
def test_any_range_field_is_refused_or_widened_to_cover_itself(tokens):
    header = "bytes=" + "".join(tokens)
    with contextlib.suppress(Refusal):
        ranges = parse_ranges(header.encode())
        windows = select_ranges(format_ranges(widen_ranges(ranges, 3)).decode(), 50)
        covered = {index for pair in windows for index in range(*pair)}
        for start, stop in resolve_ranges(ranges, 50):
            assert covered.issuperset(range(max(start - 3, 0), min(stop + 3, 50)))


@pytest.mark.parametrize(
    ("method", "status", "headers"),
    [("POST", "200 OK", []), ("GET", "404 Not Found", ["Content-Range: bytes 1-9/100"])],
)
def test_a_range_that_is_not_a_206_reveals_no_part_of_a_secret(host, api, method, status, headers):
    publish_credential(host)
    api.routes["/"] = lambda _, peer: peer.sendall(
        reply(SECRET[1:10], status=status, headers=headers)
    )
    response = host.guest().fetch("/", method, headers={"Range": "bytes=2000-2008"})
    assert response.status == 502 and SECRET[1:10] not in response.data
