"""Builds and verifies the images that tenants declare, and gathers what one tenant's hosts run."""

import functools
import json
from collections.abc import Collection, Mapping
from pathlib import Path

from casemate.base.errors import CasemateError
from casemate.base.files import file_sha256
from casemate.base.home import cache_dir
from casemate.image.build import BuiltImage, Comparison, build, find_images, prune
from casemate.image.cache import Cache
from casemate.image.declared import Declared, declared_by
from casemate.image.recipe import Recipe, list_image_names
from casemate.image.tools import Progress
from casemate.policy.compiled import Tenant


def _list_roots(tenant: Tenant) -> list[str]:
    return sorted({profile.image for profile in tenant.profiles.values()} - tenant.images.keys())


def _list_declared(policies: Path, tenant: Tenant) -> list[Declared]:
    used = {profile.image for profile in tenant.profiles.values()}
    return [each for each in declared_by(policies, tenant) if each.name in used]


def is_built(policies: Path, tenant: Tenant, kernels: Collection[str]) -> bool:
    """Whether `equip` would find all of its images in the cache."""
    cache = Cache(cache_dir())
    keys = (each.recipe().key(each.output) for each in _list_declared(policies, tenant))
    shipped = find_images(list_image_names(_list_roots(tenant), kernels), policies)
    return shipped is not None and all(map(cache.find, keys))


def equip(
    folder: Path,
    tenant: Tenant,
    progress: Progress,
    at_hand: Mapping[str, BuiltImage] = {},
    kernels: Collection[str] = (),
) -> tuple[Tenant, dict[str, BuiltImage]]:
    """The tenant with its images' ENV folded in, and the images that its profiles need.

    `at_hand` are shipped images. A declared one is never taken from there, or from another tenant.
    `kernels` defaults to those that the profiles declare.
    """
    own = {each.name: build_declared(each, progress) for each in _list_declared(folder, tenant)}
    roots, kernels = _list_roots(tenant), kernels or tenant.kernels
    names = list_image_names(roots, kernels)
    shipped = at_hand if at_hand.keys() >= set(names) else build(roots, progress, folder, kernels)
    env = {name: json.loads(i.path.with_name("env.json").read_bytes()) for name, i in own.items()}
    images = {name: shipped[name] for name in names} | {f"root-{n}": i for n, i in own.items()}
    return tenant.model_copy(update={"image_env": env}), images


def build_declared(declared: Declared, progress: Progress) -> BuiltImage:
    recipe, cache = declared.recipe(), Cache(cache_dir())
    key = recipe.key(declared.output)
    if image := cache.find(key):
        return image
    progress(f"building {declared.title}")
    waiting = functools.partial(progress, "waiting for another build to end")
    with cache.building() as scratch, cache.store_to_itself(waiting):
        output = realise(declared, recipe, cache.store, scratch, progress)
        image = cache.publish(key, output, scratch)
    prune(cache, progress)
    return image


def verify_declared(declared: Declared, progress: Progress) -> Comparison:
    """Build it again in an empty store. An OCI image is fetched and converted again."""
    image, cache = build_declared(declared, progress), Cache(cache_dir())
    with cache.building() as scratch:
        progress(f"rebuilding {declared.title} from nothing")
        store = scratch / "nix"
        output = realise(declared, declared.recipe(), store, scratch, progress, cache.store)
        return Comparison(file_sha256(image.path), file_sha256(output / "image"))


def realise(
    declared: Declared,
    recipe: Recipe,
    root: Path,
    scratch: Path,
    progress: Progress,
    donor: Path | None = None,
) -> Path:
    """The image's output in the Nix store at `root`."""
    from casemate.image.store import Store

    try:
        recipe, layers = declared.fetch(recipe, scratch)
        store = Store(root, scratch, progress)
        for layer in dict.fromkeys(layers):
            store.add(layer)
            layer.unlink()
        return store.build(recipe, [declared.output], donor)[0]
    except CasemateError as error:
        raise CasemateError(f"the image {declared.title} cannot be built: {error}") from None
