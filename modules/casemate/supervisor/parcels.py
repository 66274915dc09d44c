"""Packs what a host keeps into encrypted streams, for another host or for a backup.

A parcel is a `crypto.streams` stream: its label as JSON, and then an `archive` of

records/ID        a saved machine's record, and the broker's account of it
saved/ID/         its folder
workspaces/NAME/  a workspace's folder
images/DIGEST     what the machines run on
"""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import AsyncIterator, Collection, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal

from pydantic import BaseModel, StringConstraints, ValidationError

from casemate.base.errors import CasemateError
from casemate.base.files import file_sha256, sync_directory
from casemate.base.layout import HostLayout
from casemate.crypto import streams
from casemate.runtime.ipc import CallError
from casemate.runtime.sandbox import SandboxId
from casemate.supervisor import archive
from casemate.supervisor.groups import Group, groups
from casemate.supervisor.kernels import Kernels
from casemate.supervisor.sandboxes import Sandboxes
from casemate.supervisor.saving import MAX_SAVED
from casemate.supervisor.store import Kernel, Saved
from casemate.supervisor.workspace_folder import DRAFTS, Folder, discard
from casemate.supervisor.workspaces import Workspaces

__all__ = ["Group", "Parcels"]


class _Label(BaseModel):
    v: Literal[1] = 1
    saved: list[SandboxId] = []
    workspaces: list[Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")]] = []
    # All that it needs, whether or not it holds them.
    images: set[Annotated[str, StringConstraints(pattern="^[0-9a-f]{64}$")]] = set()
    kernels: dict[str, Kernel] = {}


class _Record(BaseModel):
    saved: Saved
    account: dict[str, Any]


def _images_of(saved: Saved) -> set[str]:
    """With no memory, it boots on the kernel of the day."""
    return {each.sha256 for each in (saved.shape.artifacts if saved.fit else [saved.shape.root])}


class Parcels:
    """Its methods take the workspaces' locks, so a caller must not hold them.

    A failure is a `CasemateError`, or a `CallError` for what the host refuses.
    """

    def __init__(
        self, layout: HostLayout, sandboxes: Sandboxes, workspaces: Workspaces, kernels: Kernels
    ) -> None:
        self._drafts = layout.workspaces / DRAFTS
        self._sandboxes = sandboxes
        self._shelf = sandboxes.shelf
        self._wiring = sandboxes.wiring
        self._workspaces = workspaces
        self._kernels = kernels

    async def groups(self) -> list[Group]:
        budgets = await self._wiring.budgets()
        saved = self._shelf.saved.values()
        live = [(each.cell.name, each.entry.sandbox) for each in self._sandboxes.every()]
        live += [(x.id, x.sandbox) for x in saved if x.kind == "fork" or self._shelf.is_read(x)]
        lasting = [each for each in saved if each.kind != "fork"]
        return groups(lasting, self._workspaces.names(), live, budgets)

    def holdings(self) -> Group:
        """Every id and name that is taken here, with the sandboxes that run."""
        started = (x.cell.name for x in self._sandboxes.every() if x.entry.sandbox.started)
        ids = sorted({*self._shelf.saved, *started})
        return Group(saved=tuple(ids), workspaces=tuple(self._workspaces.names()))

    def needs(self, group: Group) -> set[str]:
        """The digests of its images."""
        machines = filter(None, map(self._shelf.saved.get, group.saved))
        return {digest for saved in machines for digest in _images_of(saved)}

    def images(self) -> set[str]:
        """The digests of those that a parcel for this host can do without."""
        return self._sandboxes.images.digests()

    @contextlib.asynccontextmanager
    async def draft(self) -> AsyncIterator[Path]:
        """A private folder, which a restart removes too."""
        draft = self._drafts / secrets.token_hex(8)
        try:
            draft.mkdir(mode=0o700, parents=True)
            yield draft
        except OSError as error:
            raise CasemateError(str(error)) from error
        finally:
            await asyncio.shield(asyncio.to_thread(discard, draft))

    @contextlib.asynccontextmanager
    async def _locking(self, names: Iterable[str]) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            for name in sorted(set(names)):
                await stack.enter_async_context(self._workspaces.locks[name])
            yield

    async def pack(
        self, group: Group, sink: BinaryIO, key: bytes, without: Collection[str] = ()
    ) -> None:
        """What is left of it, as it is at one moment. `without` is the receiver's `images()`."""
        async with self.draft() as draft:
            for part in ("records", "saved", "workspaces", "images"):
                (draft / part).mkdir()
            async with self._locking(group.workspaces):
                names = [n for n in group.workspaces if self._workspaces.folder(n).disk.exists()]
                for name in names:
                    await self._copy_workspace(name, Folder(draft / "workspaces" / name))
                machines = [self._shelf.saved[n] for n in group.saved if n in self._shelf.saved]
                label = self._link_machines(machines, draft, without)
            label.workspaces = names
            for saved in machines:
                record = _Record(saved=saved, account=await self._wiring.account(saved.id))
                (draft / "records" / saved.id).write_text(record.model_dump_json())
            for name in names:
                folder, copy = self._workspaces.folder(name), Folder(draft / "workspaces" / name)
                async with self._workspaces.history.locks[folder.history]:
                    await asyncio.to_thread(folder.link_history, copy.history)
            tree = archive.describe(draft, _chains(draft, names, machines))
            messages = itertools.chain([label.model_dump_json().encode()], tree)
            await asyncio.to_thread(streams.write, sink, key, messages)

    async def _copy_workspace(self, name: str, copy: Folder) -> None:
        folder = self._workspaces.folder(name)
        (copy.path / "checkpoints").mkdir(parents=True)
        for checkpoint in folder.checkpoints():
            (copy.path / checkpoint.relative_to(folder.path)).hardlink_to(checkpoint)
        await self._workspaces.copy(name, copy.disk)

    def _link_machines(
        self, machines: list[Saved], draft: Path, without: Collection[str]
    ) -> _Label:
        """None of these files ever changes, so a link holds each as it is."""
        label = _Label(saved=[saved.id for saved in machines])
        for saved in machines:
            (draft / "saved" / saved.id).mkdir()
            for path in self._shelf.folder(saved).iterdir():
                (draft / "saved" / saved.id / path.name).hardlink_to(path)
            label.images |= _images_of(saved)
        for digest in label.images.difference(without):
            (draft / "images" / digest).hardlink_to(self._sandboxes.images.own(digest).path)
        label.kernels = self._kernels.known(label.images)
        return label

    async def unpack(self, source: BinaryIO, key: bytes, only: Group | None = None) -> Group:
        """It replaces what has the same id or name, unless that is in use or in quarantine.

        With `only`, it takes no more than that, and replaces nothing.
        """
        async with self.draft() as draft:
            try:
                label = await asyncio.to_thread(self._extract, streams.read(source, key), draft)
                machines = [_record(draft, name).saved for name in label.saved]
            except ValidationError:
                raise CasemateError("a later release packed it; upgrade this host") from None
            async with self._locking(label.workspaces):
                if only is not None:
                    machines = self._narrow(label, machines, only)
                await self._install(label, machines, draft)
        quarantined = any(saved.kind == "quarantined" for saved in machines)
        return Group(
            saved=tuple(label.saved), workspaces=tuple(label.workspaces), quarantined=quarantined
        )

    def _extract(self, messages: Iterator[bytes], draft: Path) -> _Label:
        label = _Label.model_validate_json(next(messages, b""))
        (draft / "images").mkdir()
        wanted = {draft / "images" / digest for digest in label.images}
        held = {path for path in wanted if self._sandboxes.images.link(path.name, path)}
        archive.extract(messages, draft, self._sandboxes.room.require_disk, held)
        for path in wanted - held:
            if not path.exists() or file_sha256(path) != path.name:
                raise CasemateError(f"neither the parcel nor this host has the image {path.name}")
        return label

    def _narrow(self, label: _Label, machines: list[Saved], only: Group) -> list[Saved]:
        here = self.holdings()
        label.saved = [x for x in label.saved if x in only.saved and x not in here.saved]
        wanted = set(only.workspaces).difference(here.workspaces)
        label.workspaces = [name for name in label.workspaces if name in wanted]
        # A snapshot's name may have passed to a newer one.
        names = {saved.name for saved in self._shelf.saved.values()}
        machines = [x.model_copy(update={"name": None}) if x.name in names else x for x in machines]
        return [
            saved if saved.sandbox.writes in label.workspaces else _forked(saved)
            for saved in machines
            if saved.id in label.saved
        ]

    async def _install(self, label: _Label, machines: list[Saved], draft: Path) -> None:
        """No machine is ever here without its limits, nor a database's copy without its machine."""
        self._require_replaceable(label, machines)
        try:
            for name in label.saved:
                await self._wiring.adopt(name, _record(draft, name).account, databases=False)
            self._require_replaceable(label, machines)
            self._kernels.learn(label.kernels)
            self._move_in(label, machines, draft)
        finally:
            for name in label.saved:
                if name not in self._shelf.saved and not self._sandboxes.named(name):
                    await self._wiring.detach(name)
        for name in label.saved:
            if name in self._shelf.saved or self._sandboxes.named(name):
                await self._wiring.adopt(name, _record(draft, name).account, databases=True)

    def _require_replaceable(self, label: _Label, machines: list[Saved]) -> None:
        self._require_idle(label.saved, label.workspaces)
        kinds = {saved.id: saved.kind for saved in machines}
        for kept in self._shelf.of_kind("quarantined"):
            mount = kept.sandbox.workspace
            touched = kept.id in kinds or (mount and mount.name in label.workspaces)
            if touched and kinds.get(kept.id) != "quarantined":
                raise CallError("failed_precondition", f"{kept.id} is in quarantine here")
        if len(self._shelf.saved.keys() | label.saved) > MAX_SAVED:
            raise CallError("resource_exhausted", f"a host keeps {MAX_SAVED} saved machines")

    def _require_idle(self, ids: Collection[str], workspaces: Collection[str]) -> None:
        for live in self._sandboxes.every():
            mount = live.entry.sandbox.workspace
            if live.cell.name in ids or (mount and mount.name in workspaces):
                raise CallError("failed_precondition", f"sandbox {live.cell.name} is using it")
        for name in ids:
            if (saved := self._shelf.saved.get(name)) and self._shelf.is_read(saved):
                raise CallError("failed_precondition", f"a sandbox is starting from {name}")

    def _move_in(self, label: _Label, machines: list[Saved], draft: Path) -> None:
        """Only renames, with nothing awaited between them."""
        images = self._sandboxes.images
        for name in label.workspaces:
            if isinstance(stale := self._workspaces.holder(name), Saved) and (
                stale.id not in label.saved
            ):
                self._shelf.put(_forked(stale))
            path = self._workspaces.folder(name).path
            with contextlib.suppress(FileNotFoundError):
                path.rename(draft / f"stale-{name}")
            (draft / "workspaces" / name).rename(path)
            sync_directory(path.parent)
        images.take_in(draft / "images" / digest for digest in label.images)
        arrivals = []
        for saved in machines:
            shape = saved.shape.map_images(lambda image: images.own(image.sha256))
            arrivals.append((saved.model_copy(update={"shape": shape}), draft / "saved" / saved.id))
        self._shelf.take_in(arrivals)

    async def drop(self, group: Group) -> None:
        """Remove what lives on elsewhere. Nothing has ended, so nothing is recorded."""
        async with self._locking(group.workspaces):
            self._require_idle(group.saved, group.workspaces)
            for name in group.saved:
                await self._wiring.disown(name)
            self._require_idle(group.saved, group.workspaces)
            for name in group.saved:
                self._shelf.remove(name)
            for name in group.saved:
                await self._wiring.detach(name)
            for folder in map(self._workspaces.folder, group.workspaces):
                if folder.path.exists():
                    await asyncio.to_thread(folder.remove)


def _forked(saved: Saved) -> Saved:
    """A resume would put its own disk in the workspace's place. It keeps that as a copy."""
    return saved.model_copy(update={"sandbox": saved.sandbox.forked})


def _record(draft: Path, saved_id: str) -> _Record:
    return _Record.model_validate_json((draft / "records" / saved_id).read_bytes())


def _chains(draft: Path, workspaces: list[str], machines: list[Saved]) -> list[list[Path]]:
    """Files that are likely to share blocks, in the order of their making."""
    chains: dict[str, list[Path]] = {}
    for name in workspaces:
        copy = Folder(draft / "workspaces" / name)
        chains[name] = [*copy.checkpoints(), copy.disk]
    for saved in sorted(machines, key=lambda saved: saved.sandbox.paused):
        folder = draft / "saved" / saved.id
        chains.setdefault("", []).append(folder / "disk")
        if (mount := saved.sandbox.workspace) and (folder / "workspace").exists():
            chains.setdefault(mount.name, []).append(folder / "workspace")
    return list(chains.values())
