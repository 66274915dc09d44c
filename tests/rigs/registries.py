"""Mock registries for the routes of an `Upstream`: Go, Cargo, a Hugging Face hub and OCI.

Ages are in days. Each mock checks the host, the signature or the token that its real service does.
"""

import base64
import gzip
import hashlib
import io
import json
import tarfile
import time
import zipfile
from urllib.parse import parse_qs, urlsplit

from nacl.signing import SigningKey

from tests.rigs.services import days_ago
from tests.rigs.upstream import reply

SIGNATURE_QUERY = "Expires=4102444800&Signature=a%2Bb%3D"


def build_response(body=b"", status="200 OK", headers=()):
    if not isinstance(body, bytes):
        body, headers = json.dumps(body).encode(), ["Content-Type: application/json", *headers]
    return reply(body, status, headers)


NOT_FOUND = build_response(b"not found", "404 Not Found")


class VirtualHosts(dict):
    """Replaces `Upstream.routes`. It dispatches on Host, and answers 404 by default."""

    def __init__(self, upstream):
        super().__init__(upstream.routes)
        self._handlers = {}
        upstream.routes = self

    def add_route(self, url, response):
        """`response` is bytes from `build_response`, or a function of the request."""
        parts = urlsplit(url)
        self._handlers[parts.netloc, parts.path] = response

    def get(self, path, default=None):
        def handle_request(request, peer):
            response = self._handlers.get((request.header("host"), path), NOT_FOUND)
            response = response(request) if callable(response) else response
            head, separator, body = response.partition(b"\r\n\r\n")
            peer.sendall(head + separator + (b"" if request.method == "HEAD" else body))

        return super().get(path, handle_request)

    def add_signed_file(self, url, data):
        """Serve `data` as an object store does. Return its signed URL."""

        def handle_request(request):
            is_signed = parse_qs(urlsplit(request.target).query) == parse_qs(SIGNATURE_QUERY)
            if not is_signed or request.header("authorization"):
                return build_response(status="403 Forbidden")
            if byte_range := request.header("range"):
                first, _, last = byte_range.removeprefix("bytes=").partition("-")
                first, last = int(first), int(last or len(data) - 1)
                header = f"Content-Range: bytes {first}-{last}/{len(data)}"
                return build_response(data[first : last + 1], "206 Partial Content", [header])
            return build_response(data)

        self.add_route(url, handle_request)
        return f"{url}?{SIGNATURE_QUERY}"


def build_redirect(url, status="307 Temporary Redirect", headers=()):
    return build_response(status=status, headers=[f"Location: {url}", *headers])


def compute_sha256(data):
    return hashlib.sha256(data).hexdigest()


def encode_base64(data):
    return base64.b64encode(data).decode()


def build_tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path, text in files.items():
            member = tarfile.TarInfo(path)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


def _compute_go_hash(files):
    lines = (f"{compute_sha256(text.encode())}  {path}\n" for path, text in sorted(files.items()))
    return "h1:" + encode_base64(hashlib.sha256("".join(lines).encode()).digest())


def _escape_go_path(path):
    return "".join(f"%21{c.lower()}" if c.isupper() else c for c in path)


def serve_go_module(hosts, module, ages, *, files_url=None):
    """Serve a module on goproxy.test. Return its checksum records, by escaped MODULE@VERSION."""
    records = {}
    # The go command encodes "!", and other clients need not.
    for escaped in {_escape_go_path(module), _escape_go_path(module).replace("%21", "!")}:
        url = f"https://goproxy.test/{escaped}"
        hosts.add_route(f"{url}/@v/list", build_response("\n".join(ages).encode()))
        for version, age in ages.items():
            go_mod = f"module {module}\n\ngo 1.21\n"
            source = f'package answer\n\nconst Version = "{version}"\n'
            prefix, buffer = f"{module}@{version}", io.BytesIO()
            files = {f"{prefix}/go.mod": go_mod, f"{prefix}/answer.go": source}
            with zipfile.ZipFile(buffer, "w") as archive:
                for path, text in files.items():
                    archive.writestr(path, text)
            info = build_response({"Version": version, "Time": days_ago(age)})
            for path in (f"@v/{version}.info", "@v/main.info", "@latest"):
                hosts.add_route(f"{url}/{path}", info)
            hosts.add_route(f"{url}/@v/{version}.mod", build_response(go_mod.encode()))
            response = build_response(buffer.getvalue())
            if files_url:
                object_url = f"{files_url}/{compute_sha256(prefix.encode())}"
                response = build_redirect(hosts.add_signed_file(object_url, buffer.getvalue()))
            hosts.add_route(f"{url}/@v/{version}.zip", response)
            records[f"{escaped}@{version}"] = (
                f"{module} {version} {_compute_go_hash(files)}\n"
                f"{module} {version}/go.mod {_compute_go_hash({'go.mod': go_mod})}\n"
            )
    return records


def _compute_tree_hash(leaves):
    if len(leaves) == 1:
        return leaves[0]
    split = 1 << (len(leaves) - 1).bit_length() - 1
    children = _compute_tree_hash(leaves[:split]) + _compute_tree_hash(leaves[split:])
    return hashlib.sha256(b"\1" + children).digest()


def serve_go_checksums(hosts, url, records):
    """Serve a signed transparency log named sum.test. Return the value for GOSUMDB."""
    key = SigningKey(bytes(32))
    public_key = b"\1" + bytes(key.verify_key)
    key_hash = hashlib.sha256(b"sum.test\n" + public_key).digest()[:4]
    leaves = [hashlib.sha256(b"\0" + text.encode()).digest() for text in records.values()]
    tree = f"go.sum database tree\n{len(leaves)}\n{encode_base64(_compute_tree_hash(leaves))}\n"
    signature = encode_base64(key_hash + key.sign(tree.encode()).signature)
    note = f"{tree}\n\N{EM DASH} sum.test {signature}\n"
    hosts.add_route(f"{url}/supported", build_response())
    hosts.add_route(f"{url}/latest", build_response(note.encode()))
    hosts.add_route(f"{url}/tile/8/0/000.p/{len(leaves)}", build_response(b"".join(leaves)))
    for index, (name, text) in enumerate(records.items()):
        hosts.add_route(f"{url}/lookup/{name}", build_response(f"{index}\n{text}\n{note}".encode()))
    return f"sum.test+{key_hash.hex()}+{encode_base64(public_key)}"


def serve_cargo_crate(hosts, name, ages, *, token=None):
    """Serve a crate on index.test, with its files on files.test. `name` has 4 or more letters."""

    def require_token(response):
        unauthorized = build_response(status="401 Unauthorized")
        return lambda request: (
            response if not token or request.header("authorization") == token else unauthorized
        )

    entries = []
    for version, age in ages.items():
        manifest = f'[package]\nname = "{name}"\nversion = "{version}"\nedition = "2021"\n'
        files = {f"{name}-{version}/Cargo.toml": manifest, f"{name}-{version}/src/lib.rs": ""}
        data = gzip.compress(build_tar(files))
        entry = {"name": name, "vers": version, "deps": [], "features": {}, "yanked": False}
        entries.append(entry | {"cksum": compute_sha256(data), "pubtime": days_ago(age)})
        url = f"https://files.test/crates/{name}/{version}/download"
        hosts.add_route(url, require_token(build_response(data)))
    config = {"dl": "https://files.test/crates", "auth-required": bool(token)}
    hosts.add_route("https://index.test/config.json", require_token(build_response(config)))
    listing = build_response("".join(json.dumps(entry) + "\n" for entry in entries).encode())
    hosts.add_route(f"https://index.test/{name[:2]}/{name[2:4]}/{name}", require_token(listing))


XET_TOKEN = "xet-access-token-0123456789"


def get_commit_id(label):
    return compute_sha256(label.encode())[:40]


def _serve_xet_file(hosts, data):
    """Serve `data` as one uncompressed chunk of one xorb. Return the file's hash."""
    file_hash, size = compute_sha256(b"file" + data), len(data).to_bytes(3, "little")
    xorb = b"\0" + size + b"\0" + size + data
    xorb_hash, chunks = compute_sha256(xorb), {"start": 0, "end": 1}
    url = hosts.add_signed_file(f"https://files.test/xorbs/default/{xorb_hash}", xorb)
    ranges = [{"chunks": chunks, "bytes": {"start": 0, "end": len(xorb) - 1}}]
    reconstruction = {
        "offset_into_first_range": 0,
        "terms": [{"hash": xorb_hash, "unpacked_length": len(data), "range": chunks}],
        "xorbs": {xorb_hash: [{"url": url, "ranges": ranges}]},
    }

    def handle_request(request):
        if request.header("authorization") != f"Bearer {XET_TOKEN}":
            return build_response(status="401 Unauthorized")
        first_byte = (request.header("range") or "0-").removeprefix("bytes=").partition("-")[0]
        if int(first_byte) >= len(data):
            return build_response(status="416 Range Not Satisfiable")
        return build_response(reconstruction)

    hosts.add_route(f"https://cas.test/v2/reconstructions/{file_hash}", handle_request)
    return file_hash


def serve_hub_model(hosts, name, ages):
    """Serve a model on hub.test with one commit for each label of `ages`, oldest first.

    Each label is also a tag. config.json is stored in git, and model.bin in LFS and Xet.
    """
    api_url, history = f"https://hub.test/api/models/{name}", []
    for label, age in ages.items():
        commit = get_commit_id(label)
        history = [{"id": commit, "date": days_ago(age), "title": label}, *history]
        config, weights = json.dumps({"label": label}).encode(), f"weights {label}".encode()
        sha256, xet_hash = compute_sha256(weights), _serve_xet_file(hosts, weights)
        commit_header = f"X-Repo-Commit: {commit}"
        cache_path = f"/api/resolve-cache/models/{name}/{commit}/config.json"
        config_headers = [commit_header, f'ETag: "{get_commit_id(f"config {label}")}"']
        hosts.add_route(f"https://hub.test{cache_path}", reply(config, headers=config_headers))
        weights_url = hosts.add_signed_file(f"https://files.test/lfs/{sha256}", weights)
        weights_headers = [
            commit_header,
            f'X-Linked-ETag: "{sha256}"',
            f"X-Linked-Size: {len(weights)}",
            f"X-Xet-Hash: {xet_hash}",
            f'Link: <{api_url}/xet-read-token/{commit}>; rel="xet-auth"',
        ]
        lfs = {"oid": sha256, "size": len(weights), "pointerSize": 130}
        tree = [
            {"type": "file", "oid": commit, "size": len(config), "path": "config.json"},
            {"type": "file", "oid": commit, "size": len(weights), "path": "model.bin"}
            | {"lfs": lfs, "xetHash": xet_hash},
        ]
        grant = {"casUrl": "https://cas.test", "accessToken": XET_TOKEN}
        grant["exp"] = int(time.time()) + 900
        info = build_response({"id": name, "sha": commit})
        hosts.add_route(api_url, info)
        for revision in (commit, label, "main"):
            file_url = f"https://hub.test/{name}/resolve/{revision}"
            hosts.add_route(f"{file_url}/config.json", build_redirect(f"{cache_path}?etag=1"))
            redirect = build_redirect(weights_url, "302 Found", weights_headers)
            hosts.add_route(f"{file_url}/model.bin", redirect)
            hosts.add_route(f"{api_url}/revision/{revision}", info)
            hosts.add_route(f"{api_url}/tree/{revision}", build_response(tree))
            token_header = f"X-Xet-Access-Token: {XET_TOKEN}"
            token_response = build_response(grant, headers=[token_header])
            hosts.add_route(f"{api_url}/xet-read-token/{revision}", token_response)
            commits_url = f"{api_url}/commits/{revision}"
            hosts.add_route(commits_url, _paginate_commits(commits_url, history))


def _paginate_commits(url, history):
    """One commit in each page, so that every fallback follows a link."""

    def handle_request(request):
        page = int(parse_qs(urlsplit(request.target).query).get("p", [0])[0])
        links = [f'Link: <{url}?p={page + 1}>; rel="next"'] * (page + 1 < len(history))
        return build_response(history[page : page + 1], headers=links)

    return handle_request


class OciRegistry:
    """Serves registry.test, with its blobs on files.test and its token service at `realm`."""

    def __init__(self, hosts, *, password=None, realm="https://auth.test/token"):
        self._hosts, self._realm = hosts, realm
        self._basic = password and "Basic " + encode_base64(f"robot:{password}".encode())
        # As at some registries, a token contains the encoded password.
        self.token_suffix = (self._basic or "anonymous").split()[-1]
        # The scope of each token that was issued.
        self.scopes = {}
        hosts.add_route(realm, self._issue_token)
        hosts.add_route("https://registry.test/v2/", self._require_token("", build_response({})))

    def _issue_token(self, request):
        query = parse_qs(urlsplit(request.target).query)
        if request.header("authorization") != self._basic or query["service"] != ["registry"]:
            return build_response(status="401 Unauthorized")
        token = f"token{len(self.scopes)}.{self.token_suffix}"
        self.scopes[token] = query["scope"]
        return build_response({"token": token, "expires_in": 300})

    def _require_token(self, name, response):
        challenge = f'realm="{self._realm}",service="registry",scope="repository:{name}:pull,push"'
        unauthorized = reply(b"", "401 Unauthorized", [f"WWW-Authenticate: Bearer {challenge}"])

        def handle_request(request):
            token = (request.header("authorization") or "").removeprefix("Bearer ")
            is_authorized = f"repository:{name}:pull" in self.scopes.get(token, ())
            return response if is_authorized else unauthorized

        return handle_request

    def add_image(self, name, tag):
        """Return the digest and the data of the image's one layer."""
        url, tar = f"https://registry.test/v2/{name}", build_tar({"name": name})

        def add_blob(data, media_type):
            digest = f"sha256:{compute_sha256(data)}"
            location = self._hosts.add_signed_file(f"https://files.test/blobs/{digest[7:]}", data)
            response = self._require_token(name, build_redirect(location))
            self._hosts.add_route(f"{url}/blobs/{digest}", response)
            media_type = f"application/vnd.oci.image.{media_type}"
            return {"mediaType": media_type, "digest": digest, "size": len(data)}

        layer = gzip.compress(tar)
        config = {"architecture": "amd64", "os": "linux"}
        config["rootfs"] = {"type": "layers", "diff_ids": [f"sha256:{compute_sha256(tar)}"]}
        manifest = {"schemaVersion": 2, "mediaType": "application/vnd.oci.image.manifest.v1+json"}
        manifest["config"] = add_blob(json.dumps(config).encode(), "config.v1+json")
        manifest["layers"] = [add_blob(layer, "layer.v1.tar+gzip")]
        response = reply(
            json.dumps(manifest).encode(), headers=[f"Content-Type: {manifest['mediaType']}"]
        )
        self._hosts.add_route(f"{url}/manifests/{tag}", self._require_token(name, response))
        tags = self._require_token(name, build_response({"name": name, "tags": [tag]}))
        self._hosts.add_route(f"{url}/tags/list", tags)
        return manifest["layers"][0]["digest"], layer


def serve_python_release_pages(hosts, index_host, name, listing):
    """Serve the JSON API's page of each file in `listing`, a PEP 691 page."""
    for version, file in zip(listing["versions"], listing["files"], strict=True):
        info = {"name": name, "version": version, "summary": "", "requires_python": None}
        entry = {"packagetype": "bdist_wheel", "digests": file["hashes"], "url": file["url"]}
        entry |= {"filename": file["filename"], "upload_time_iso_8601": file["upload-time"]}
        page = {"info": info | {"requires_dist": None}, "urls": [entry]}
        hosts.add_route(f"https://{index_host}/pypi/{name}/{version}/json", build_response(page))


def read_route(upstream, path):
    """Return the JSON that a static route of `upstream` serves."""
    peer = type("Peer", (list,), {"sendall": list.append})()
    upstream.routes[path](None, peer)
    return json.loads(peer[0].partition(b"\r\n\r\n")[2])


GO_RULES = (
    {"host": "goproxy.test", "preset": "go-proxy"},
    {"host": "sum.test", "preset": "go-sumdb"},
    {"host": "files.test", "preset": "go-files"},
)
CARGO_RULES = (
    {"host": "index.test", "preset": "cargo-registry"},
    {"host": "files.test", "preset": "cargo-files"},
)
HUB_RULES = (
    {"host": "hub.test", "preset": "huggingface-hub"},
    {"host": "cas.test", "preset": "huggingface-files"},
    {"host": "files.test", "preset": "huggingface-files"},
)
OCI_RULES = (
    {"host": "registry.test", "preset": "oci-registry"},
    {"host": "auth.test", "preset": "oci-auth"},
    {"host": "files.test", "preset": "oci-files"},
)
HOST_NAMES = sorted({rule["host"] for rule in (*GO_RULES, *CARGO_RULES, *HUB_RULES, *OCI_RULES)})
OCI_PASSWORD = "registry-password-0123"


def publish_rules(host, rules, **packages):
    """Publish `rules`, with `packages` on the first."""
    host.publish(rules[0] | {"packages": packages}, *rules[1:])


def publish_private_oci(host, *extra_rules, bound_hosts=("registry.test", "auth.test")):
    host.publish(
        OCI_RULES[0] | {"credential": "robot"},
        *OCI_RULES[1:],
        *extra_rules,
        credentials={"robot": {"host": bound_hosts, "basic_user": "robot"}},
        secrets={"robot": OCI_PASSWORD},
    )
