"""The parsers of registries' responses."""

import contextlib
import json
import random

import pytest

from casemate.broker.listings import parse_timestamp
from casemate.broker.messages import Refusal, Response
from casemate.broker.registries import cargo, go, huggingface, npm, oci, python, redirects
from casemate.broker.registries.cache import ExpiringCache
from casemate.broker.registries.context import _PARSE_ERRORS, Document
from casemate.broker.rulebook import Site

SITE = Site("https", "index.test", 443)
KEYS = (
    *("files", "filename", "url", "urls", "upload-time", "versions", "time", "dist", "tarball"),
    *("dist-tags", "latest", "vers", "pubtime", "id", "date", "token", "expires_in", "1.0.0"),
)


def generate_value(rng, depth=4):
    match rng.randrange(4) if depth else 0:
        case 0:
            return rng.choice([None, 1, -1.5, "", "1.0.0", "a-1.0.zip", "2020-01-01", "http://["])
        case 1:
            return [generate_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    return {key: generate_value(rng, depth - 1) for key in rng.sample(KEYS, 4)}


def test_malformed_documents_raise_only_handled_errors():
    rng, parsed_count = random.Random(1), 0
    response = Response([(b"content-type", b"json")], [b"content-type"], 0, 200, b"")
    parsers = (
        lambda document: python.PythonListing("a", document).serialize(bool, b""),
        lambda document: python.ReleasePage("1", document).serialize(bool, b""),
        lambda document: npm.NpmListing(document).serialize(lambda _: False, b""),
        lambda document: cargo.CargoListing(document).serialize(bool, b""),
        lambda document: oci.parse_token_reply(document.body),
        lambda document: go._parse_list(document.body),
        huggingface._parse_commits,
    )
    for _ in range(500):
        body = json.dumps(generate_value(rng)).encode()
        for parse_document in parsers:
            with contextlib.suppress(*_PARSE_ERRORS):
                parse_document(Document("https://index.test/", response, body))
                parsed_count += 1
    assert 500 < parsed_count < 3000


@pytest.mark.parametrize("text", [None, 20200101, "", "soon", "0001-01-01T00:00:00Z"])
def test_unknown_date_is_not_old(text):
    assert parse_timestamp(text) is None


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ('Bearer realm="https://a.test/t",service="r",scope="a:b,c"', ("https://a.test/t", "r")),
        ('Basic realm="x", bearer service=r, Realm="/t"', ("/t", "r")),
        ('Basic realm="bearer realm=x"', None),
        ("Bearer ", None),
    ],
)
def test_parse_challenge(header, expected):
    assert oci.parse_challenge(header) == expected


def test_parse_token_reply():
    assert oci.parse_token_reply(b'{"token": "", "access_token": "a"}') == (b"a", 60)
    assert oci.parse_token_reply(b'{"token": "a", "expires_in": 1e9}') == (b"a", 3600)
    with pytest.raises(ValueError, match="token"):
        oci.parse_token_reply(b'{"token": "a\\r\\nHost: b"}')


@pytest.mark.parametrize(
    ("template", "path"),
    [
        ("https://files.test", "/Abcd/1.0.0+x/download"),
        ("https://files.test/{lowerprefix}/{crate}-{version}.crate", "/ab/cd/Abcd-1.0.0+x.crate"),
        ("https://files.test/{sha256-checksum}/{crate}.crate", f"/{'a' * 64}/Abcd.crate"),
    ],
)
def test_cargo_download_template(template, path):
    assert cargo.matches_download_template(template, "Abcd", "1.0.0+x", path)
    assert not cargo.matches_download_template(template, "Abcd", "1.0.0+x", f"/other{path}")


@pytest.mark.parametrize("url", ["ftp://a.test/", "https://192.0.2.1/", "https://a.test:x/"])
def test_unusable_redirect_is_refused(url):
    with pytest.raises(Refusal):
        redirects.resolve_url(SITE, "/", url)


def test_cache_evicts_by_weight_and_age():
    cache = ExpiringCache(max_weight=3)
    cache.put("a", 1, ttl=60, weight=2)
    cache.put("b", 2, ttl=0)
    cache.put("c", 3, ttl=60)
    assert [cache.get(key) for key in "abc"] == [None, None, 3]
