"""A loopback mock of Firecracker's releases on GitHub."""

import hashlib
import http.server
import io
import tarfile
import threading

from casemate.firecracker import pin


def build_archive(version="1.18.0", machine="x86_64", programs=pin.PROGRAMS, links=()):
    """Laid out as an official release is."""
    top, data = f"release-v{version}-{machine}", io.BytesIO()
    files = {"../outside": b"x", f"{top}/firecracker-v{version}-{machine}.debug": b"symbols"}
    for name in programs:
        script = f"#!/bin/sh\necho {name.title()} v{version}\n"
        files[f"{top}/{name}-v{version}-{machine}"] = script.encode()
    with tarfile.open(fileobj=data, mode="w:gz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o6777
            tar.addfile(member, io.BytesIO(content))
        for name in links:
            member = tarfile.TarInfo(f"{top}/{name}-v{version}-{machine}")
            member.type, member.linkname = tarfile.SYMTYPE, "/bin/sh"
            tar.addfile(member)
    return data.getvalue()


def get_archive_path(version):
    return f"/download/v{version}/firecracker-v{version}-x86_64.tgz"


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        location, body = self.server.redirects.get(self.path), self.server.files.get(self.path)
        self.send_response(302 if location else 404 if body is None else 200)
        if location:
            self.send_header("Location", location)
        self.end_headers()
        self.wfile.write(body or b"")

    def log_message(self, *_):
        pass


class ReleaseServer(http.server.HTTPServer):
    """Serves inside `with`. `files` and `redirects` are keyed by path."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.redirects = {}, {}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def publish(self, version, archive=None):
        """Make `version` the latest release, and return its archive's SHA-256."""
        archive, path = archive or build_archive(version), get_archive_path(version)
        sha256 = hashlib.sha256(archive).hexdigest()
        self.files[path] = archive
        self.files[f"{path}.sha256.txt"] = f"{sha256}  {path.rpartition('/')[2]}\n".encode()
        self.files[f"/tag/v{version}"] = b"<html>"
        self.redirects["/latest"] = f"{self.url}/tag/v{version}"
        return sha256
