"""Why each of E2B's unsupported sandbox options is refused, and what to use instead."""

_RESOURCES = "A sandbox's size comes from its profile: set `vcpus` and `memory` in the policy"
_CREDENTIALS = "Declare a credential in the policy, and the broker adds it to matching requests"

REFUSAL_REASONS = {
    "allowPublicTraffic": (
        "Ports are private. Omit the option, and send the sandbox's traffic access token in the "
        "E2B-Traffic-Access-Token header, or create a link with POST /sandboxes/ID/links"
    ),
    "denyOut": (
        "Egress rules match host names and deny all else, so only 0.0.0.0/0 is accepted. "
        "List the hosts to keep in allowOut"
    ),
    "dnsServers": "The broker resolves every name. Set `upstream.addresses` in the policy",
    "egressProxy": "All egress passes through the broker. Set `upstream.proxy` in the policy",
    "exposeLocalhostPorts": "Omit the option: the port proxy reaches every local address",
    "httpsPorts": "The port proxy connects without TLS. Serve plain HTTP in the sandbox",
    "maskRequestHost": (
        "The port proxy forwards Host unchanged. Allow the name from get_host() in the server"
    ),
    "rules": f"A caller cannot transform requests. {_CREDENTIALS}",
    "iam": f"Casemate issues no identity tokens. {_CREDENTIALS}",
    **dict.fromkeys(("cpuCount", "memoryMB"), _RESOURCES),
}
