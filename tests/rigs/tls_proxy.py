"""A corporate proxy that speaks TLS."""

import select
import socket

from tests.rigs.broker import read_to_end
from tests.rigs.upstream import TcpServer


class TlsProxy(TcpServer):
    """Tunnels CONNECT to the rig's loopback ports. Ports 22 and 23 are served by the proxy."""

    def __init__(self, context, ports):
        self.heads, self._context, self._ports = [], context, ports
        super().__init__(self._handle_connect)

    def _wrap(self, peer):
        return self._context.wrap_socket(peer, server_side=True)

    def _handle_connect(self, peer):
        self.heads.append(head := peer.recv(1 << 16).decode())
        port = int(head.split()[1].rpartition(":")[2])
        peer.sendall(b"HTTP/1.1 200 OK\r\n\r\n" + b"greeting" * (port < 80))
        if port == 22:
            peer.sendall(read_to_end(peer))
            peer.unwrap()
        elif port != 23:
            with socket.create_connection(("127.0.0.1", self._ports[port])) as upstream:
                while True:
                    source = select.select([peer, upstream], [], [])[0][0]
                    if not (data := source.recv(1 << 16)):
                        return
                    (upstream if source is peer else peer).sendall(data)
