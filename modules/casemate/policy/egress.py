"""Egress rules."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field, ValidationInfo, model_validator
from pydantic.json_schema import SkipJsonSchema

from casemate.policy.fields import (
    AnyNumber,
    HostPattern,
    Method,
    Model,
    Name,
    Network,
    OneOrMore,
    PathGlob,
    Switch,
    Text,
    amount,
    get_keyword,
    matching,
    one_of,
    whole,
)
from casemate.policy.mcp import Mcp
from casemate.policy.paths import path_glob
from casemate.policy.presets import RULE_PRESETS
from casemate.policy.problems import Invalid, show
from casemate.policy.units import format_duration, parse_duration

DEFAULT_PORTS = {"https": 443, "http": 80, "postgres": 5432}
# The validation context of a YAML file, as against the compiled form.
FROM_YAML = "yaml"


def _base_path(text: str) -> str:
    path = path_glob(text)
    if "*" in path:
        raise Invalid(f"{show(text)} holds a wildcard", "give one path, such as /simple")
    return path.rstrip("/") or "/"


def _compiled_only(value: object, info: ValidationInfo) -> object:
    if info.context == FROM_YAML:
        raise Invalid("unknown key", "remove it")
    return value


_DATABASE = matching(r"[A-Za-z0-9_.-]{1,63}", "a database's name", "write it like app_template")
_PACKAGE = r"@?[A-Za-z0-9_.~*/-]{1,214}"
_NAMES = matching(_PACKAGE, "a package", "write a name, or a pattern like '@corp/*'")
_EXEMPTION = matching(
    rf"{_PACKAGE}(?:(?:==|@)[A-Za-z0-9.!+_-]+)?", "a package", "write NAME, NAME==1.2 or NAME@1.2.3"
)


class Packages(Model):
    """Which of an index's packages a sandbox may install."""

    allow: OneOrMore[Annotated[str, _NAMES]] | None = Field(
        None, description="The only ones served. Default: any."
    )
    deny: AnyNumber[Annotated[str, _NAMES]] = Field((), description="Never served.")
    min_age: Annotated[int, amount(parse_duration, format_duration, "0s", "3650d")] = Field(
        7 * 86400, description="Younger releases are hidden and refused. Default: 7d."
    )
    exempt: AnyNumber[Annotated[str, _EXEMPTION]] = Field(
        (), description="Names, patterns or single versions that may be of any age."
    )


class Rule(Model):
    """Something that a sandbox may reach. Rules add up, in any order."""

    host: HostPattern = Field(description="A name, '*.name' (one label) or '**.name' (any depth).")
    protocol: Annotated[str, one_of("protocol", ("https", "http", "tcp", "postgres"))] = Field(
        "https", description="tcp is relayed, and not inspected. Default: https."
    )
    port: Annotated[int, whole(1, 65535)] = Field(
        443, description="tcp needs one. Default: 443 for https, 80 for http and 5432 for postgres."
    )
    methods: OneOrMore[Method] | None = Field(
        None, description="GET does not imply HEAD. Default: any."
    )
    paths: OneOrMore[PathGlob] | None = Field(
        None, description="Globs: * within a segment, ** for any depth. Default: any."
    )
    networks: AnyNumber[Network] = Field(
        (), description="Ranges that are not public, in which the host may be."
    )
    credential: Name | None = Field(None, description="The credential to attach.")
    preset: Annotated[str, one_of("rule preset", RULE_PRESETS)] | None = Field(
        None, description="Allows reading only, and points the guest's tools at this host."
    )
    base_path: Annotated[str, Text(_base_path)] | None = Field(
        None,
        description="Where a preset's registry is on the host. The preset has a default.",
    )
    packages: Packages | None = None
    passthrough: Annotated[Switch | None, AfterValidator(lambda on: on or None)] = Field(
        None, description="Leaves TLS unopened, for clients that pin certificates."
    )
    template: Annotated[str, _DATABASE] | None = Field(
        None, description="For postgres: the database of which each sandbox gets a copy."
    )
    mcp: Mcp | None = None
    file: SkipJsonSchema[Annotated[str, AfterValidator(_compiled_only)]] = ""
    line: SkipJsonSchema[Annotated[int, AfterValidator(_compiled_only)]] = 0

    @model_validator(mode="before")
    @classmethod
    def _defaults(cls, data: Any) -> Any:
        if isinstance(data, dict):
            port = DEFAULT_PORTS.get(get_keyword(data, "protocol"), 443)
            data = {"port": port} | RULE_PRESETS.get(get_keyword(data, "preset"), {}) | data
        return data

    @property
    def origin(self) -> str:
        """Such as tenants/research.yaml:12, from the policy folder."""
        return f"{self.file}:{self.line}"

    @property
    def meaning(self) -> str:
        """Equal for rules that say the same, wherever and however they were written."""
        return self.model_dump_json(exclude={"file", "line"}, exclude_none=True)

    @property
    def handling(self) -> str:
        """The protocol, or "passthrough"."""
        return "passthrough" if self.passthrough else self.protocol

    @property
    def endpoint(self) -> str:
        return endpoint(self.protocol, self.host, self.port)


def endpoint(protocol: str, host: str, port: int) -> str:
    return f"{protocol}://{host}" + ("" if DEFAULT_PORTS.get(protocol) == port else f":{port}")


def format_site_keys(protocol: str, host: str, port: int) -> str:
    """Return the keys that select this site in a rule, in YAML's flow style."""
    keys = [f"host: {host}"] + [f"protocol: {protocol}"] * (protocol != "https")
    return ", ".join(keys + [f"port: {port}"] * (DEFAULT_PORTS.get(protocol) != port))
