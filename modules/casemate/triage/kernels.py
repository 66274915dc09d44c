"""A kernel under judgement, and whether a record's files went into it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from posixpath import dirname
from typing import Literal, NamedTuple

from casemate.base.errors import CasemateError
from casemate.base.kernels import DEBIAN, MINIMAL
from casemate.image import changelog
from casemate.triage.kbuild import UNLOADED, Kbuild, Modules
from casemate.triage.versions import Version, branch, spell, upstream

_CODE = (".c", ".h", ".S", ".rs", ".dts", ".dtsi")
# Nothing here goes into a kernel.
_PAPERS = re.compile(r"Documentation/|tools/testing/|MAINTAINERS$")
# These make the kernel, and are in no list of what was compiled into it.
_TOOLS = ("scripts/", "tools/objtool/", "arch/x86/tools/")
_OTHER_MACHINE = re.compile(r"arch/(?!x86/)[^/]+/")
# Elsewhere, a file with no rule of its own is often included from another folder.
_SELF_CONTAINED = ("drivers/", "fs/", "net/", "sound/")


class Presence(NamedTuple):
    status: Literal["not_compiled", "not_loaded", "affected", "unknown"]
    reason: str
    # Whether a shared header is all that speaks for it.
    weak: bool = False


def some(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if names[1:] else "")


def options_on(config: str, values: str = "ym") -> set[str]:
    return set(re.findall(rf"(?m)^CONFIG_(\w+)=[{values}]\r?$", config))


@dataclass
class Kernel:
    """One that is known by its version and configuration alone, as a host's is."""

    component: str
    release: str
    options: set[str]
    # A build output, beside which are the source's list of files and its Makefiles.
    image: Path
    backports: dict[str, changelog.Fix] = field(default_factory=dict)
    # A guest kernel's key in KERNELS.
    name: str | None = None

    @cached_property
    def version(self) -> Version:
        return upstream(self.release)

    def _beside(self, name: str) -> str:
        return self.image.with_name(name).read_text(errors="replace")

    @cached_property
    def _tree(self) -> set[str]:
        return set(self._beside("tree").splitlines())

    @cached_property
    def _kbuild(self) -> Kbuild:
        return Kbuild(self._beside("makefiles"))

    @cached_property
    def _source(self) -> Version:
        return upstream(release_in(self._beside("config")))

    def presence(self, listed: Iterable[str]) -> Presence:
        files = [file for file in listed if not _PAPERS.match(file)]
        code = [file for file in files if file.endswith(_CODE)]
        if built := [file for file in code if self._is_built(file)]:
            bodies = [file for file in code if not file.endswith(".h")]
            if bodies and all(file.endswith(".h") for file in built):
                reason = f"the build includes {some(built)}, and leaves out {some(bodies)}"
                return Presence("affected", reason, weak=True)
            return Presence("affected", f"the build has {some(sorted(built, key=_headers_last))}")
        if not code:
            return Presence("unknown", f"the record names no source file{_only(files)}")
        if not any(file in self._tree for file in code):
            return Presence("unknown", f"this source has no {some(code)}, which may have moved")
        if doubt := next(filter(None, map(self._doubt, files)), None):
            return Presence("unknown", doubt)
        return Presence("not_compiled", f"the build leaves out {some(code)}")

    def _is_off(self, file: str) -> bool:
        """Whether no rule builds it under this configuration."""
        if _OTHER_MACHINE.match(file):
            return True
        certain = self._kbuild.has_rule(file) or file.startswith(_SELF_CONTAINED)
        return certain and not any(map(self.options.issuperset, self._kbuild.routes(file)))

    def _is_built(self, file: str) -> bool:
        return file in self._tree and self._kbuild.has_rule(file) and not self._is_off(file)

    def _doubt(self, file: str) -> str | None:
        """Why a file that was not found in the kernel might still matter to it."""
        if branch(self.version) != branch(self._source):
            return f"Makefiles of {spell(branch(self._source))} cannot rule out {file}"
        return None if self._is_off(file) else f"the configuration does not rule out {file}"

    def removed_by(self, listed: Iterable[str]) -> list[str]:
        """The options to turn off, so that none of these is compiled. Empty if there are none."""
        built = [file for file in listed if file.endswith(_CODE) and self._is_built(file)]
        options = set()
        for file in [file for file in built if not file.endswith(".h")] or built:
            for route in filter(self.options.issuperset, self._kbuild.routes(file)):
                if not route:
                    return []
                options.add(route[0])
        return sorted(options)


class BuiltKernel(Kernel):
    """One whose build listed every file that it compiled."""

    @cached_property
    def _sources(self) -> set[str]:
        return set(self._beside("sources").splitlines())

    @cached_property
    def _folders(self) -> set[str]:
        """Those with compiled files of their own, and the top."""
        return {"", *map(dirname, self._sources)}

    @cached_property
    def _kbuild(self) -> Kbuild:
        above = {str(up) for folder in self._folders for up in Path(folder).parents}
        return Kbuild(self._beside("makefiles"), within=self._folders | above)

    @cached_property
    def _all_folders(self) -> set[str]:
        return {"", *(file.rpartition("/")[0] for file in self._tree)}

    def _is_built(self, file: str) -> bool:
        return file in self._sources

    def _doubt(self, file: str) -> str | None:
        if file in self._sources or file.startswith(_TOOLS):
            return f"{file} takes part in the build"
        if _OTHER_MACHINE.match(file) or (file.endswith(_CODE) and file in self._tree):
            return None
        folder = dirname(file)
        while folder not in self._all_folders:
            folder = dirname(folder.strip("/"))
        if folder not in self._folders:
            return None
        if file in self._tree:
            return f"{file} may take part in the build"
        return f"this source has no {file}, whose code may be in a compiled file nearby"


@dataclass
class PrebuiltKernel(Kernel):
    """One that is known by its configuration, and loads only a fixed list of modules."""

    modules: Modules = field(kw_only=True)

    @cached_property
    def _kbuild(self) -> Kbuild:
        return Kbuild(self._beside("makefiles"), modules=self.modules)

    def presence(self, listed: Iterable[str]) -> Presence:
        files = list(listed)
        presence = super().presence(files)
        if presence.status == "not_compiled" and (unloaded := [*filter(self._is_modular, files)]):
            return Presence("not_loaded", f"no module that is loaded has {some(unloaded)}")
        return presence

    def _doubt(self, file: str) -> str | None:
        # For example, built-in fs/nfs_common/nfs_ssc.c includes fs/nfs/nfs4_fs.h.
        if file.endswith(".h") and self._is_modular(file):
            return f"{file} is a header of a module that is not loaded, which others may include"
        return super()._doubt(file)

    def _is_modular(self, file: str) -> bool:
        if not file.endswith(_CODE) or _OTHER_MACHINE.match(file):
            return False
        return any(set(route) - self.options == {UNLOADED} for route in self._kbuild.routes(file))


def _headers_last(file: str) -> bool:
    return file.endswith(".h")


def _only(files: Sequence[str]) -> str:
    return f", only {some(files)}" if files else ""


def release_in(config: str) -> str:
    if not (header := re.search(r"(?m)^# Linux/x86(?:_64)? (\S+) Kernel Configuration", config)):
        raise CasemateError("this is not an x86 kernel's configuration, such as /boot/config-*")
    return header[1]


def _read_release(image: Path, as_version: str | None) -> tuple[str, dict[str, changelog.Fix]]:
    """Return a guest kernel's release and Debian's backports. `as_version` has no backports."""
    if as_version is not None:
        return spell(upstream(as_version)), {}
    uploads = changelog.of_kernel(image)
    return uploads[0].version, changelog.fixes(uploads)


def guest(image: Path, as_version: str | None = None) -> BuiltKernel:
    """The minimal kernel in `image`."""
    options = options_on(image.with_name("config").read_text())
    release, backports = _read_release(image, as_version)
    return BuiltKernel("guest", release, options, image, backports, MINIMAL)


def read_prebuilt(image: Path, source: Path, as_version: str | None = None) -> PrebuiltKernel:
    """Read Debian's kernel in `image`, to be judged by the Makefiles beside `source`."""

    def read_modules(file_name: str) -> set[str]:
        paths = image.with_name(file_name).read_text().split()
        # modules.order has the path under /lib/modules/RELEASE, where kernel/ is the source root.
        prefix = "kernel/" if file_name == "modules.order" else ""
        return {re.sub(r"\.ko(\.\w+)?$", ".o", path.removeprefix(prefix)) for path in paths}

    config = image.with_name("config").read_text()
    loadable, loaded = read_modules("modules.order"), read_modules("modules.loaded")
    # A name that does not match would make a loaded module count as absent.
    if unmatched := sorted(loaded - loadable):
        raise CasemateError(
            f"{image.parent}: modules.loaded has {some(unmatched)}, which modules.order lacks"
        )
    modules = Modules(loadable, loaded, options_on(config, "m"))
    release, backports = _read_release(image, as_version)
    options = options_on(config)
    return PrebuiltKernel("guest", release, options, source, backports, DEBIAN, modules=modules)


def host(config: str, image: Path, as_version: str | None = None) -> Kernel:
    release = release_in(config)
    # One that was cut short would seem to have the rest turned off.
    if "# end of Kernel hacking" not in config:
        raise CasemateError("the host kernel's configuration is not whole")
    return Kernel("host", spell(upstream(as_version or release)), options_on(config), image)
