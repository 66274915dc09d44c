"""Builds the images that guests boot from, and checks that they rebuild to the same bytes."""

import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from casemate.base.files import file_sha256
from casemate.base.home import cache_dir
from casemate.base.kernels import KERNELS, MINIMAL
from casemate.image.cache import BuiltImage, Cache
from casemate.image.recipe import Recipe
from casemate.image.tools import Progress

__all__ = [
    "BuiltImage",
    "Comparison",
    "build",
    "build_kernel",
    "build_kernel_source",
    "check_builder",
    "find_images",
    "find_kernel",
    "prune",
    "verify",
]


@dataclass(frozen=True)
class Comparison:
    # Of the file that is in use, as it is on disk now.
    sha256: str
    rebuilt_sha256: str

    @property
    def same(self) -> bool:
        return self.sha256 == self.rebuilt_sha256


def build(
    roots: Iterable[str],
    progress: Progress,
    policies: Path | None = None,
    kernels: Collection[str] = (MINIMAL,),
) -> dict[str, BuiltImage]:
    """The images of `kernels`, "agent", and "root-NAME" for each root. It builds what changed."""
    recipe = Recipe.read(policies)
    return _build(recipe, recipe.image_names(roots, kernels), Cache(cache_dir()), progress)


def find_images(names: Collection[str], policies: Path | None) -> dict[str, BuiltImage] | None:
    """The named images if all are in the cache, and otherwise None. It builds nothing."""
    recipe, cache = Recipe.read(policies), Cache(cache_dir())
    images = {name: image for name in names if (image := cache.find(recipe.key(name)))}
    return images if len(images) == len(names) else None


def find_kernel(kernel_name: str, policies: Path | None) -> dict[str, BuiltImage] | None:
    return find_images(KERNELS[kernel_name].names, policies)


def build_kernel(
    kernel_name: str, progress: Progress, policies: Path | None
) -> dict[str, BuiltImage]:
    return _build(Recipe.read(policies), KERNELS[kernel_name].names, Cache(cache_dir()), progress)


def build_kernel_source(progress: Progress, policies: Path | None) -> BuiltImage:
    """The kernel source's file list and Makefiles, which take no compile."""
    name = "kernel-source"
    return _build(Recipe.read(policies), [name], Cache(cache_dir()), progress)[name]


def check_builder() -> None:
    """Raises `CasemateError` unless the cache, the mirror and Nix's sandbox all work."""
    from casemate.image.store import Store

    with Cache(cache_dir()).building() as scratch:
        Store(scratch / "store", scratch, lambda _: None).build(Recipe.read(), [])


def verify(
    roots: Iterable[str],
    progress: Progress,
    policies: Path | None = None,
    kernels: Collection[str] = (MINIMAL,),
) -> dict[str, Comparison]:
    """Build the images again in an empty store, from the pinned packages alone."""
    from casemate.image.store import Store

    recipe, cache = Recipe.read(policies), Cache(cache_dir())
    names = recipe.image_names(roots, kernels)
    images = _build(recipe, names, cache, progress)
    with cache.building() as scratch:
        progress(f"rebuilding {', '.join(names)} from nothing")
        outputs = Store(scratch / "nix", scratch, progress).build(recipe, names, donor=cache.store)
        return {
            name: Comparison(file_sha256(images[name].path), file_sha256(output / "image"))
            for name, output in zip(names, outputs, strict=True)
        }


def _build(
    recipe: Recipe, names: list[str], cache: Cache, progress: Progress
) -> dict[str, BuiltImage]:
    images = {name: image for name in names if (image := cache.find(recipe.key(name)))}
    if missing := [name for name in names if name not in images]:
        # Importing this takes longer than finding that nothing has changed.
        from casemate.image.store import Store

        progress(f"building {', '.join(missing)}")
        waiting = functools.partial(progress, "waiting for another build to end")
        with cache.building() as scratch, cache.store_to_itself(waiting):
            outputs = Store(cache.store, scratch, progress).build(recipe, missing)
            for name, output in zip(missing, outputs, strict=True):
                images[name] = cache.publish(recipe.key(name), output, scratch)
        prune(cache, progress)
    return {name: images[name] for name in names}


def prune(cache: Cache, progress: Progress) -> None:
    from casemate.image.store import Store

    with cache.pruning() as kept:
        if kept is not None:
            Store(cache.store, cache.root / "tmp", progress).collect_garbage(kept)
