"""The addresses at which clients reach the tenant's hosts, such as a NAT's or a load balancer's."""

import asyncio
import math
import time
from ipaddress import IPv6Address

from casemate.broker.network import Network
from casemate.policy.addresses import Address
from casemate.policy.compiled import Tenant
from casemate.policy.servers import as_address

_REFRESH_SECONDS = 30.0


class PublicAddresses:
    def __init__(self, tenant: Tenant) -> None:
        names = {name for server in tenant.servers for name in (server.address, *server.names)}
        if tenant.hosts and tenant.hosts.api.domain:
            names.add(tenant.hosts.api.domain)
        self.api_ports = {server.tls_port for server in tenant.servers}
        self._addresses: dict[str, tuple[Address, ...]] = {}
        self._dns_names: list[str] = []
        for name in names:
            if address := as_address(name):
                self._addresses[name] = (address,)
            else:
                self._addresses[name] = tenant.upstream.addresses.get(name, ())
                self._dns_names += [name] * (name not in tenant.upstream.addresses)
        self._lookup: asyncio.Task[None] | None = None
        self._expiry = math.inf

    def __contains__(self, address: Address) -> bool:
        if isinstance(address, IPv6Address) and address.ipv4_mapped:
            address = address.ipv4_mapped
        return any(address in addresses for addresses in self._addresses.values())

    async def refresh(self, network: Network) -> None:
        """Resolve the names if the last answers are old. Concurrent callers share one lookup."""
        if self._dns_names:
            if self._lookup is None or time.monotonic() > self._expiry:
                self._expiry = math.inf
                self._lookup = asyncio.create_task(self._resolve_all(network))
            await asyncio.shield(self._lookup)

    async def _resolve_all(self, network: Network) -> None:
        # Not in a sandbox's lookup threads, which it could keep busy.
        lookups = (network.resolve(name, None) for name in self._dns_names)
        answers = await asyncio.gather(*lookups, return_exceptions=True)
        for name, answer in zip(self._dns_names, answers, strict=True):
            # After a failure the last answer stays. An SSH alias never resolves.
            if isinstance(answer, list):
                self._addresses[name] = tuple(answer)
        self._expiry = time.monotonic() + _REFRESH_SECONDS
