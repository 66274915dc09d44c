"""Fixed limits that keep one sandbox from hurting the host. docs/limits.md lists them."""

from casemate.broker.pace import Rate

# For each sandbox.
NAMES = 10_000
CONNECTIONS = 256
# Open HTTP/2 streams, in all and on one connection.
ALL_STREAMS = 512
STREAMS = 100
IDLE_UPSTREAMS = 256
LOOKUPS = 4
ACCEPTS = Rate(500, 5000)
QUERIES = Rate(500, 2000)
CERTIFICATES = Rate(20, 200)
DENIALS = Rate(2, 200)
LOG_BYTES = Rate(64 << 10, 64 << 20)
# Of such bodies, and lists of packages, as are kept whole.
HELD_BYTES = 256 << 20
# Seconds of each pass of the event loop.
QUANTUM = 0.005

# For each message.
HEAD_BYTES = 64 << 10
FIELDS = 256
# A request's body that must be read before it is sent, to be priced or signed.
BODY_BYTES = 32 << 20
# On a credential's host: the ranges in a request, the bytes that are read only to reach them, and
# how much of a compressed body is searched before its head is sent.
RANGE_COUNT = 200
RANGE_SKIP_BYTES = 256 << 20
ENCODED_PREFETCH_BYTES = 4 << 20

# In seconds. Nothing limits a pause in a reply or a relay: models think for minutes.
HEAD_TIME = 30.0
IDLE_TIME = 300.0
DIAL_TIME = 30.0
# How long a port with no rule waits to learn whether the client could read an explanation.
SNIFF_TIME = 2.0
# Once the guest has closed its side, a reply may stay silent for IDLE_TIME. After this long, it
# gives way to a new connection that a limit would otherwise refuse.
ORPHAN_TIME = 5.0
# How long a client that is still sending has to notice the last reply.
LINGER_TIME = 30.0
FLOOD_DELAY = 0.25
SUMMARY_TIME = 10.0
