"""tenants/NAME.yaml: one tenant's hosts, credentials and profiles."""

from typing import Annotated, Self

from pydantic import Field, StrictStr, ValidationInfo, model_validator

from casemate.base.kernels import KERNELS, MINIMAL
from casemate.policy.cloud import Access, Hosts
from casemate.policy.credentials import Credential
from casemate.policy.egress import FROM_YAML, Rule
from casemate.policy.fields import (
    Address,
    AnyNumber,
    Distinct,
    Duration,
    Host,
    HostPattern,
    MachineSize,
    MayBeBlank,
    Model,
    Money,
    Name,
    Network,
    OneOrMore,
    Rate,
    Section,
    Size,
    Switch,
    Version,
    one_of,
    whole,
)
from casemate.policy.images import Image, ImageName
from casemate.policy.issuers import Url
from casemate.policy.problems import Invalid
from casemate.policy.servers import Directory, Server
from casemate.policy.units import GIB, HOUR, MIB
from casemate.policy.workspaces import Workspace

CLEARTEXT_CAUSE = "the `credential` of `upstream.proxy` would cross the network in clear text"
CLEARTEXT_REMEDY = "add `tls: true`, or accept that with `cleartext_password: true`"


class Limits(Model):
    """What one sandbox and its forks may use."""

    spend: Money | None = Field(None, description="On metered credentials, such as 5 USD.")
    upload: Size | None = Field(None, description="Bytes sent out, such as 100MiB.")
    bandwidth: Rate | None = Field(None, description="Such as 200Mbit/s or 25MiB/s.")
    download: Size | None = Field(None, description="Bytes received, such as 10GiB.")
    requests: Annotated[int, whole(0, 10**12)] | None = Field(
        None, description="HTTP requests and relayed connections."
    )
    connections: Annotated[int, whole(0, 100_000)] | None = Field(None, description="Open at once.")


class Profile(Model):
    """A kind of sandbox, which the E2B SDK calls a template."""

    image: ImageName = Field(
        "python", description="python, coding, data, or one of `images`. Default: python."
    )
    kernel: Annotated[str, one_of("kernel", KERNELS)] = Field(
        MINIMAL, description="`debian` is Debian's prebuilt, larger kernel. Default: minimal."
    )
    aliases: AnyNumber[Name] = Field((), description="Other names that callers may use for it.")
    vcpus: Annotated[int, whole(1, 32)] = Field(1, description="Processors. Default: 1.")
    memory: MachineSize = Field(512 * MIB, description="The guest's memory. Default: 512MiB.")
    disk: MachineSize = Field(4 * GIB, description="Writable space. Default: 4GiB.")
    lifetime: Duration = Field(
        HOUR,
        description="The longest that one runs. Default: 1h, or max_lifetime if that is lower.",
    )
    warm: Annotated[int, whole(0, 1000)] = Field(
        0, description="Kept ready on each host. Default: 0."
    )
    workspaces: AnyNumber[Name] = Field((), description="Those that it may mount. Default: none.")
    egress: Annotated[tuple[Rule, ...], MayBeBlank(tuple)] = Field(
        (), description="What the sandbox may reach. Default: nothing."
    )
    limits: Section[Limits] = Field(default_factory=Limits)
    read_only: Switch = Field(False, description="For planning: refuses what could change things.")
    production: Switch = Field(False, description="Lets its rules name what is marked production.")


class Production(Model):
    """What only a profile with `production: true` may reach or use."""

    hosts: AnyNumber[HostPattern] = Field((), description="A pattern covers its apex too.")
    credentials: AnyNumber[Name] = Field((), description="Names from `credentials`.")


class Quota(Model):
    """What the tenant may use at once, on all its hosts together."""

    sandboxes: Annotated[int, whole(1, 100_000)] | None = Field(None, description="Running ones.")


class Proxy(Model):
    """An HTTP proxy that takes CONNECT, through which the broker reaches upstreams."""

    host: Host = Field(description="The proxy's name.")
    port: Annotated[int, whole(1, 65535)] = Field(description="Where it listens.")
    networks: AnyNumber[Network] = Field((), description="Private ranges that it may be in.")
    bypass: AnyNumber[HostPattern] = Field((), description="Hosts that are dialled directly.")
    credential: Name | None = Field(None, description="Sent to it in Proxy-Authorization.")
    resolves: Switch = Field(
        False, description="Give it names, not checked addresses. It must then refuse private ones."
    )
    tls: Switch = Field(False, description="Connect to it over TLS, and verify its certificate.")
    cleartext_password: Switch = Field(
        False, description="Allows `credential` without `tls`, so in clear text."
    )

    @property
    def exposes_password(self) -> bool:
        return bool(self.credential) and not (self.tls or self.cleartext_password)

    @model_validator(mode="after")
    def _check_password_transport(self, info: ValidationInfo) -> Self:
        # A stored policy must still load. The broker then refuses to send the password.
        if info.context == FROM_YAML and self.exposes_password:
            raise Invalid(CLEARTEXT_CAUSE, CLEARTEXT_REMEDY)
        return self


class Upstream(Model):
    """How the broker finds and trusts the hosts that rules allow."""

    addresses: Section[Annotated[dict[Host, OneOrMore[Address]], Distinct]] = Field(
        {}, description="Fixed addresses by host name, used in place of DNS."
    )
    proxy: Proxy | None = None
    # Once compiled, this holds the certificates themselves.
    ca: StrictStr | None = Field(
        None, description="A PEM file of extra roots, relative to the policy folder."
    )


class Alerts(Model):
    """Where the host posts its alerts, as JSON."""

    webhook: Url = Field(description="An https URL. {secret} in its path is the credential's.")
    credential: Name | None = Field(None, description="Sent in its header, or in the URL.")
    networks: AnyNumber[Network] = Field((), description="Private ranges that it may be in.")


class TenantFile(Model, title="Tenant"):
    """One tenant, which is named by its file."""

    version: Version = Field(description="The version of this format: 1.")
    hosts: Hosts | None = None
    servers: AnyNumber[Server] = Field((), description="Your own machines, in place of `hosts`.")
    shared_directory: Directory | None = Field(
        None, description="Mounted on each of `servers`, for daily backups and hand-offs."
    )
    access: Section[Access] = Field(default_factory=Access)
    credentials: Section[Annotated[dict[Name, Credential], Distinct]] = Field(
        {}, description="Credentials by name."
    )
    images: Section[Annotated[dict[ImageName, Image], Distinct]] = Field(
        {}, description="The tenant's own images by name."
    )
    profiles: Section[Annotated[dict[Name, Section[Profile]], Distinct]] = Field(
        {}, description="Profiles by name."
    )
    workspaces: Section[Annotated[dict[Name, Section[Workspace]], Distinct]] = Field(
        {}, description="Disks that outlive sandboxes, by name."
    )
    production: Section[Production] = Field(default_factory=Production)
    alerts: Alerts | None = None
    quota: Section[Quota] = Field(default_factory=Quota)
    upstream: Section[Upstream] = Field(default_factory=Upstream)

    @model_validator(mode="after")
    def _check_refresh_tokens(self) -> Self:
        for name, credential in self.credentials.items():
            client = credential.oauth2
            if (
                client
                and client.grant == "refresh_token"
                and not client.reusable_refresh_token
                and self.is_fleet
            ):
                raise Invalid(
                    f"credentials.{name}: hosts do not share a rotated refresh token, and an "
                    "issuer may revoke the grant when a second host sends the old one",
                    "use one host, or if it never rotates, set `reusable_refresh_token: true`",
                )
        return self

    @property
    def is_fleet(self) -> bool:
        """Whether it has several hosts, which etcd coordinates."""
        return (self.hosts.count if self.hosts else len(self.servers)) > 1

    @property
    def etcd_servers(self) -> tuple[Server, ...]:
        """Of two servers, one: a cluster of both would stop when either did."""
        if not self.is_fleet:
            return ()
        marked = tuple(server for server in self.servers if server.etcd)
        return marked or self.servers[: 3 if len(self.servers) > 2 else 1]
