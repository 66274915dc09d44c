"""A mock S3 bucket on an `Upstream`, and `build_range_response` for any route.

It verifies Signature Version 4 with botocore, and checks the CRC32 of every upload. It serves one
range for each request, and returns an object's checksum only with the complete object, as S3 does.
"""

import base64
import hashlib
import re
import zlib
from dataclasses import dataclass, field
from urllib.parse import parse_qs, urlsplit

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from tests.rigs.upstream import reply

REGION = "us-west-2"
LAST_MODIFIED = "Fri, 01 Jan 2027 00:00:00 GMT"


def select_ranges(header, size):
    """Return the satisfiable (start, stop) pairs of a Range header, in its order."""
    pairs = []
    for spec in header.removeprefix("bytes=").split(","):
        first, last = spec.strip().split("-")
        if first:
            pairs.append((int(first), min(int(last) + 1, size) if last else size))
        else:
            pairs.append((max(size - int(last), 0), size))
    return [(start, stop) for start, stop in pairs if start < stop]


def compute_etag(content):
    return f'"{hashlib.md5(content).hexdigest()}"'


def build_range_response(seen, content, headers=(), *, range_header=None, etag=None):
    """Answer a GET or HEAD for `content` as RFC 9110 section 14 specifies."""
    etag = etag or compute_etag(content)
    headers = [f"ETag: {etag}", f"Last-Modified: {LAST_MODIFIED}", "Accept-Ranges: bytes", *headers]
    range_header = seen.header("range") if range_header is None else range_header
    status, body, size = "200 OK", content, len(content)
    if range_header and seen.header("if-range") in (None, etag, LAST_MODIFIED):
        status = "206 Partial Content"
        parts = [
            (f"Content-Range: bytes {start}-{stop - 1}/{size}", content[start:stop])
            for start, stop in select_ranges(range_header, size)
        ]
        if not parts:
            status, headers = "416 Range Not Satisfiable", [f"Content-Range: bytes */{size}"]
            body = b"<Error><Code>InvalidRange</Code></Error>"
        elif len(parts) == 1:
            [(content_range, body)] = parts
            headers.append(content_range)
        else:
            headers.append("Content-Type: multipart/byteranges; boundary=PART")
            template = b"\r\n--PART\r\nContent-Type: text/plain\r\n%b\r\n\r\n%b"
            body = b"".join(template % (line.encode(), data) for line, data in parts)
            body += b"\r\n--PART--\r\n"
    wire = reply(body, status, headers)
    return wire[: len(wire) - len(body)] if seen.method == "HEAD" else wire


def compute_crc32(data):
    return base64.b64encode(zlib.crc32(data).to_bytes(4)).decode()


@dataclass
class StoredObject:
    content: bytes
    headers: list = field(default_factory=list)

    def __post_init__(self):
        self.etag = compute_etag(self.content)


class Bucket:
    """Replaces the routes of `upstream`. `secret` is in the form of an `aws` credential's."""

    def __init__(self, upstream, secret):
        self.objects = {}
        self.sent_byte_count = 0
        self._credentials = Credentials(*secret.split(":"))
        self._parts = {}
        upstream.routes = self

    def get(self, path, default):
        return self._handle_request

    def _handle_request(self, seen, peer):
        url = urlsplit(seen.target)
        key, query = url.path[1:], parse_qs(url.query, keep_blank_values=True)
        if not self._verify_signature(seen):
            wire = _build_error("403 Forbidden", "SignatureDoesNotMatch")
        elif seen.method in ("GET", "HEAD"):
            wire = self._get_object(seen, key)
        elif seen.method == "PUT":
            wire = self._put_object(seen, key, query)
        else:
            wire = self._handle_multipart(seen, key, query)
        self.sent_byte_count += len(wire)
        peer.sendall(wire)

    def _verify_signature(self, seen):
        match = re.search(
            r"SignedHeaders=(\S+), Signature=(\w+)", seen.header("authorization") or ""
        )
        signed = {name: seen.header(name) for name in match[1].split(";")} if match else {}
        required = {name for name, _ in seen.headers if name.startswith("x-amz-")} | {"host"}
        if required - set(signed) or seen.header("x-amz-security-token") != self._credentials.token:
            return False
        request = AWSRequest(seen.method, f"https://{seen.header('host')}{seen.target}", signed)
        request.context["timestamp"] = seen.header("x-amz-date")
        signer = S3SigV4Auth(self._credentials, "s3", REGION)
        string_to_sign = signer.string_to_sign(request, signer.canonical_request(request))
        return signer.signature(string_to_sign, request) == match[2]

    def _get_object(self, seen, key):
        if not (stored := self.objects.get(key)):
            return reply(status="404 Not Found")
        if seen.header("if-match") not in (None, stored.etag):
            return _build_error("412 Precondition Failed", "PreconditionFailed")
        range_header, headers = seen.header("range") or "", list(stored.headers)
        # S3 ignores a Range with several ranges.
        range_header = "" if "," in range_header else range_header
        size = len(stored.content)
        is_complete = not range_header or select_ranges(range_header, size) == [(0, size)]
        if is_complete and seen.header("x-amz-checksum-mode") == "ENABLED":
            headers.append(f"x-amz-checksum-crc32: {compute_crc32(stored.content)}")
        return build_range_response(
            seen, stored.content, headers, range_header=range_header, etag=stored.etag
        )

    def _put_object(self, seen, key, query):
        content, checksum = bytes(seen.body), seen.header("x-amz-checksum-crc32")
        codings = [each.strip() for each in (seen.header("content-encoding") or "").split(",")]
        if "aws-chunked" in codings:
            content, checksum = _decode_aws_chunked(content)
        if checksum != compute_crc32(content):
            return _build_error("400 Bad Request", "BadDigest")
        headers = [
            f"Content-Encoding: {each}" for each in codings if each not in ("", "aws-chunked")
        ]
        stored = StoredObject(content, headers)
        if "partNumber" in query:
            self._parts[key, int(query["partNumber"][0])] = stored
        else:
            self.objects[key] = stored
        return reply(headers=[f"ETag: {stored.etag}", f"x-amz-checksum-crc32: {checksum}"])

    def _handle_multipart(self, seen, key, query):
        if "uploads" in query:
            tag = b"InitiateMultipartUploadResult"
            return reply(b"<%b><UploadId>1</UploadId></%b>" % (tag, tag))
        numbers = re.findall(rb"<PartNumber>(\d+)<", seen.body)
        parts = [self._parts.pop((key, int(number))) for number in numbers]
        if not all(part.etag.strip('"').encode() in seen.body for part in parts):
            return _build_error("400 Bad Request", "InvalidPart")
        self.objects[key] = StoredObject(b"".join(part.content for part in parts))
        return reply(b"<CompleteMultipartUploadResult/>")


def _build_error(status, code):
    return reply(f"<Error><Code>{code}</Code></Error>".encode(), status)


def _decode_aws_chunked(body):
    """Return the content and its trailing CRC32."""
    chunks, index = [], 0
    while size := int(body[index : (line_end := body.index(b"\r\n", index))], 16):
        chunks.append(body[line_end + 2 : line_end + 2 + size])
        index = line_end + size + 4
    return b"".join(chunks), re.search(rb"crc32:(\S+)", body[line_end:])[1].decode()
