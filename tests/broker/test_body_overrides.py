"""A `_method` parameter in a POST body is judged as the request's method."""

import gzip
import json
import random
from types import SimpleNamespace
from urllib.parse import parse_qsl

import pytest

from casemate.broker.body_overrides import create_scanner
from casemate.broker.rulebook import Ask, Site
from tests.rigs.broker import eventually

FORM, JSON = "application/x-www-form-urlencoded", "application/json"
MULTIPART = "multipart/form-data; boundary=B"


def build_multipart(parameters, value):
    return f"--B\r\nContent-Disposition: form-data; {parameters}\r\n\r\n{value}\r\n--B--\r\n"


@pytest.fixture
def guest(host):
    host.publish({"host": "api.test", "methods": ["POST", "PUT"]})
    return host.guest()


def post_body(guest, content_type, body, **headers):
    headers |= {"Content-Type": content_type} if content_type else {}
    return guest.fetch(method="POST", body=body, headers=headers)


def test_a_forbidden_method_in_a_body_is_refused(guest, api):
    for content_type, body in [
        (FORM, "_method=DELETE"),
        (FORM, "a=1&%5Fmeth%6Fd=%64elete&b=2"),
        (FORM, "_method=PUT&+.method=DELETE"),
        (FORM, "_method=" + "+" * 2000 + "DELETE"),
        (None, "_method=DELETE"),
        (MULTIPART, build_multipart('name="_method"', "DELETE")),
        (MULTIPART, build_multipart("name=_method", "DELETE")),
        (JSON, '{"a": [], "\\u005fmethod" : "DELETE"}'),
    ]:
        assert post_body(guest, content_type, body).status in (400, 403), body
    compressed = gzip.compress(b"_method=DELETE")
    assert post_body(guest, FORM, compressed, **{"Content-Encoding": "gzip"}).status == 415
    assert not any(seen.complete for seen in api.requests)


def test_other_bodies_arrive_unchanged(guest, api):
    for content_type, body in [
        (FORM, "_method=put"),
        (FORM, "payment_method=card&user[_method]=DELETE&text=_method%3DDELETE&_methods=x"),
        (MULTIPART, build_multipart('name="_method"', "PUT")),
        (MULTIPART, build_multipart('name="f"', " " * 80 + '<input name="_method" value="x">')),
        (JSON, json.dumps({"input": {"_method": "DELETE"}, "text": '"_method": "DELETE"'})),
        ("text/plain", "_method=DELETE"),
    ]:
        assert post_body(guest, content_type, body).status == 200, body
        assert api.requests[-1].body == body.encode()


@pytest.mark.parametrize(
    ("content_type", "template"),
    [(FORM, "a=%s&_method=DELETE"), (JSON, '{"_method": "DELETE", "a": "%s"}')],
)
def test_a_streamed_override_never_completes_upstream(host, guest, api, content_type, template):
    assert post_body(guest, content_type, template % ("x" * (1 << 20))).status == 403
    assert "overrides its method" in eventually(lambda: host.records("net.error"))[0]["reason"]
    assert not any(seen.complete for seen in api.requests)


async def test_a_form_gives_the_same_methods_however_it_is_split():
    generator = random.Random(0)
    pairs = ["_method=PUT", "%5f%6Dethod=%44ELETE", "a_method=GET", "_method=", "a=" + "x" * 1500]
    for _ in range(200):
        body = "&".join(generator.choices(pairs, k=generator.randint(1, 5)))
        methods, ask = set(), Ask(Site("https", "api.test", 443), "POST")
        sandbox = SimpleNamespace(judge=lambda ask, methods=methods: methods.update(ask.overrides))
        out = SimpleNamespace(ask=ask, length=len(body), fields=[], sandbox=sandbox)
        scanner, step = (
            create_scanner(out, SimpleNamespace(guarded=True)),
            generator.randint(5, 2000),
        )
        for index in range(0, len(body), step):
            await scanner.check_piece(body[index : index + step].encode(), is_last=False)
        assert methods == {value for name, value in parse_qsl(body) if name == "_method"}, body
