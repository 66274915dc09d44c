"""A stand-in for the jailer and Firecracker, for machines that have neither. It runs no guest.

It enters the jail as the jailer does, answers the API, and writes down each request.
"""

import argparse
import ctypes
import http.server
import json
import os
import socketserver
import struct
import sys
import threading
from pathlib import Path

PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 22, 38, 2
RETURN, ALLOW = 6, 0x7FFF0000


def install(directory, *, version="1.19.0", filters="all", refuse=None):
    """`filters` is "all", "main" (thread only) or "none". `refuse` is a path that fails."""
    directory.mkdir()
    behaviour = {"filters": filters, "refuse": refuse, "record": str(directory / "requests")}
    for name in ("firecracker", "jailer"):
        (directory / name).write_text(
            f'#!/bin/sh\n[ "$1" != --version ] || exec echo {name.title()} v{version}\n'
            f"exec {sys.executable} -IS {__file__} '{json.dumps(behaviour)}' \"$@\"\n"
        )
        (directory / name).chmod(0o755)
    return directory


def requests(directory):
    return [json.loads(line) for line in (directory / "requests").read_text().splitlines()]


def filter_this_thread():
    """With a filter that allows every call."""
    program = ctypes.create_string_buffer(struct.pack("HBBI", RETURN, 0, 0, ALLOW))
    libc = ctypes.CDLL(None)
    assert libc.prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    description = struct.pack("HP", 1, ctypes.addressof(program))
    assert libc.prctl(PR_SET_SECCOMP, ctypes.c_ulong(SECCOMP_MODE_FILTER), description) == 0


def _serve(behaviour, options, record):
    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_PUT(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            print(json.dumps([self.command, self.path, body]), file=record, flush=True)
            if self.path == behaviour["refuse"]:
                Path(options.log_path).write_text("[id:main] the log's \x1b[2J cause\n")
                self.wfile.write(b'HTTP/1.1 400 No\r\nContent-Length: 9\r\n\r\n"a fault"')
                return
            if self.path == "/snapshot/create":
                for name in ("snapshot_path", "mem_file_path"):
                    Path(body[name]).write_bytes(b"saved" + bytes(1 << 20))
            self.wfile.write(b"HTTP/1.1 204 \r\n\r\n")

        do_PATCH = do_PUT

    if behaviour["filters"] == "all":
        filter_this_thread()
    threading.Thread(target=threading.Event().wait).start()
    if behaviour["filters"] == "main":
        filter_this_thread()
    socketserver.UnixStreamServer(options.api_sock, Handler).serve_forever()


def _main(behaviour, *arguments):
    behaviour = json.loads(behaviour)
    parser = argparse.ArgumentParser()
    for name in ("id", "exec-file", "uid", "chroot-base-dir", "api-sock", "log-path"):
        parser.add_argument(f"--{name}", required=True)
    options, _ = parser.parse_known_args([word for word in arguments if word != "--"])
    with Path(behaviour["record"]).open("a") as record:
        os.chroot(Path(options.chroot_base_dir, Path(options.exec_file).name, options.id, "root"))
        os.chdir("/")
        os.chown("/", int(options.uid), -1)
        if os.fork() == 0:
            os.setuid(int(options.uid))
            _serve(behaviour, options, record)


if __name__ == "__main__":
    _main(*sys.argv[1:])
