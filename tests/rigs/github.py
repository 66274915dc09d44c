"""A mock of GitHub, as routes of an `Upstream`: git, LFS, archives and part of the REST API.

It keeps these parts of the real contract: an unknown token gets 401 even for a public repository,
`Link` names /repositories/ID, archives and LFS objects are on other hosts, and an LFS upload is
complete only after `verify`, which takes a `RemoteAuth` token.
"""

import base64
import hashlib
import json
from urllib.parse import parse_qs, urlsplit

from tests.rigs.services import serve_git
from tests.rigs.upstream import reply

TOKEN = "ghp_canary0123456789abcdef"
VERIFY_TOKEN = "RemoteAuth canary-verify-token"
LFS_MEDIA_TYPE = "application/vnd.git-lfs+json"
LFS_DOWNLOAD_HOST = "github-cloud.githubusercontent.com"
LFS_UPLOAD_HOST = "github-cloud.s3.amazonaws.com"
HOSTS = (
    *("github.com", "api.github.com", "codeload.github.com", "lfs.github.com"),
    *(LFS_DOWNLOAD_HOST, LFS_UPLOAD_HOST),
)
CREDENTIAL = {"preset": "github", "repositories": ["corp/app"], "branches": ["agent/*"]}
RULES = (
    {"host": "github.com", "credential": "hub"},
    {"host": "api.github.com", "credential": "hub"},
    {"host": "codeload.github.com", "methods": ["GET"]},
    {"host": LFS_DOWNLOAD_HOST, "methods": ["GET"]},
    {"host": LFS_UPLOAD_HOST, "methods": ["PUT"]},
    {"host": "lfs.github.com", "methods": ["POST"]},
)
PUBLIC_RULES = ({"host": "github.com"}, {"host": "api.github.com"})
ISSUE_COUNT, PAGE_SIZE = 5, 2
_BASIC = "Basic " + base64.b64encode(f"x-access-token:{TOKEN}".encode()).decode()


def publish_policy(host, rules=RULES, **profile):
    host.publish(*rules, credentials={"hub": CREDENTIAL}, secrets={"hub": TOKEN}, keys=profile)


def send_json(peer, value, status="200 OK", *headers, media_type="application/json"):
    peer.sendall(
        reply(json.dumps(value).encode(), status, [f"Content-Type: {media_type}", *headers])
    )


class Repository:
    def __init__(self, upstream, name, *, is_private):
        self.name, self.is_private, self._upstream = name, is_private, upstream
        self.lfs_objects, self._unverified_objects = {}, {}
        self.add_route(f"/repos/{name}/issues", self._list_issues)
        self.add_route(f"/{name}.git/info/lfs/objects/batch", self._answer_batch)
        self.add_route(
            f"/{name}.git/info/lfs/locks/verify",
            lambda _, peer: send_json(peer, {"ours": [], "theirs": []}, media_type=LFS_MEDIA_TYPE),
        )

    def add_route(self, path, handler):
        def authenticate(seen, peer):
            authorization = seen.header("authorization")
            is_anonymous_read = authorization is None and not self.is_private
            if is_anonymous_read or authorization in (f"Bearer {TOKEN}", _BASIC):
                return handler(seen, peer)
            return send_json(peer, {"message": "Bad credentials"}, "401 Unauthorized")

        self._upstream.routes[path] = authenticate

    def add_download(self, path, content):
        """Redirect `path` to a signed URL on another host."""
        location = f"Location: https://codeload.github.com/signed{path}?token=1"
        self.add_route(path, lambda _, peer: peer.sendall(reply(b"", "302 Found", [location])))
        self._upstream.routes[f"/signed{path}"] = lambda _, peer: peer.sendall(reply(content))

    def create_git_directory(self, parent_directory):
        git_directory = serve_git(self._upstream, parent_directory, self.name)
        for route in ("info/refs", "git-upload-pack", "git-receive-pack"):
            path = f"/{self.name}.git/{route}"
            self.add_route(path, self._upstream.routes[path])
        return git_directory

    def _list_issues(self, seen, peer):
        page = int(parse_qs(urlsplit(seen.target).query).get("page", ["1"])[0])
        numbers = range(1, ISSUE_COUNT + 1)[(page - 1) * PAGE_SIZE : page * PAGE_SIZE]
        url = "https://api.github.com/repositories/1300192/issues"
        links = [f'<{url}?page={page + 1}>; rel="next"'] * (ISSUE_COUNT not in numbers)
        links.append(f'<{url}?page=1>; rel="first"')
        send_json(peer, [{"number": n} for n in numbers], "200 OK", f"Link: {', '.join(links)}")

    def _answer_batch(self, seen, peer):
        if not all(LFS_MEDIA_TYPE in seen.header(name) for name in ("accept", "content-type")):
            return send_json(peer, {"message": "Not acceptable"}, "406 Not Acceptable")
        batch = json.loads(seen.body)
        build = self._build_upload if batch["operation"] == "upload" else self._build_download
        objects = [entry | build(entry["oid"]) for entry in batch["objects"]]
        return send_json(peer, {"objects": objects}, media_type=LFS_MEDIA_TYPE)

    def _build_download(self, oid):
        if oid not in self.lfs_objects:
            return {"error": {"code": 404, "message": "Object does not exist on the server"}}
        content = self.lfs_objects[oid]
        self._upstream.routes[f"/download/{oid}"] = lambda _, peer: peer.sendall(reply(content))
        return {"actions": {"download": {"href": f"https://{LFS_DOWNLOAD_HOST}/download/{oid}"}}}

    def _build_upload(self, oid):
        signature = f"AWS4-HMAC-SHA256 Signature={oid}"

        def store_object(seen, peer):
            is_valid = seen.header("authorization") == signature
            if is_valid := is_valid and hashlib.sha256(seen.body).hexdigest() == oid:
                self._unverified_objects[oid] = bytes(seen.body)
            peer.sendall(reply(b"", "200 OK" if is_valid else "403 Forbidden"))

        def verify_object(seen, peer):
            content = self._unverified_objects.get(oid)
            is_valid = content and json.loads(seen.body) == {"oid": oid, "size": len(content)}
            if is_valid := is_valid and seen.header("authorization") == VERIFY_TOKEN:
                self.lfs_objects[oid] = content
            peer.sendall(reply(VERIFY_TOKEN.encode(), "200 OK" if is_valid else "404 Not Found"))

        verify_path = f"/{self.name}/objects/{oid}/verify"
        self._upstream.routes |= {f"/upload/{oid}": store_object, verify_path: verify_object}
        upload = {"href": f"https://{LFS_UPLOAD_HOST}/upload/{oid}"}
        upload["header"] = {"Authorization": signature}
        verify = {"href": f"https://lfs.github.com{verify_path}"}
        verify["header"] = {"Authorization": VERIFY_TOKEN, "Accept": LFS_MEDIA_TYPE}
        return {} if oid in self.lfs_objects else {"actions": {"upload": upload, "verify": verify}}
