"""A made-up kernel, changelog and CVE records, in the forms that the real ones have."""

import gzip
import json

MAKEFILES = """\
==> Kbuild <==
obj-y += kernel/ fs/ drivers/
obj-$(CONFIG_NET) += net/

==> kernel/Makefile <==
obj-y = fork.o \\
	sched.o # obj-y += gone.o
ifdef CONFIG_BPF
obj-y += bpf.o
endif

==> fs/Makefile <==
obj-$(CONFIG_EXT4_FS) += ext4/

==> fs/ext4/Makefile <==
obj-$(CONFIG_EXT4_FS) += ext4.o
ext4-y := inode.o
ext4-$(CONFIG_FS_VERITY) += verity.o

==> net/Makefile <==
obj-y := socket.o
obj-$(CONFIG_TLS) += tls/

==> drivers/Makefile <==
obj-$(CONFIG_WLAN) += wifi/
"""
COMPILED = (
    *("kernel/fork.c", "kernel/sched.c", "kernel/rt.c", "kernel/bpf.c", "fs/ext4/inode.c"),
    *("net/socket.c", "include/net/tls.h"),
)
LEFT_OUT = (
    *("fs/ext4/verity.c", "net/tls/main.c", "drivers/wifi/main.c", "drivers/wifi/Kconfig"),
    *("kernel/Makefile", "arch/arm64/boot.S", "scripts/sorttable.c", "Documentation/a.rst"),
)


def config(version, *options):
    lines = [f"# Linux/x86 {version} Kernel Configuration", *(f"CONFIG_{o}=y" for o in options)]
    return "\n".join([*lines, "# end of Kernel hacking", ""])


def changelog(*uploads, package="linux"):
    """Each upload is a version, a day of August 2026 and its lines. The newest comes first."""
    text = "".join(
        f"{package} ({version}) trixie-security; urgency=high\n\n{lines}\n\n"
        f" -- A Maintainer <a@example.com>  Mon, {day:02} Aug 2026 00:00:00 +0000\n\n"
        for version, day, lines in uploads
    )
    return gzip.compress(text.encode())


def kernel(folder, *uploads):
    folder.mkdir(parents=True)
    files = {
        "image": "",
        "config": config("6.12.50", "NET", "EXT4_FS", "BPF"),
        "sources": "\n".join(COMPILED),
        "tree": "\n".join(COMPILED + LEFT_OUT),
        "makefiles": MAKEFILES,
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    uploads = uploads or [("6.12.50-1", 1, "  * New upstream stable update.")]
    (folder / "changelog.Debian.gz").write_bytes(changelog(*uploads))
    return folder / "image"


MODULE_MAKEFILES = """\
==> Kbuild <==
obj-y += lib/ io_uring/

==> io_uring/Makefile <==
obj-$(CONFIG_IO_URING) += rw.o

==> fs/Makefile <==
obj-$(CONFIG_EROFS_FS) += erofs/
obj-$(CONFIG_XFS_FS) += xfs/
obj-$(CONFIG_BINFMT_MISC) += binfmt_misc.o
obj-$(subst m,y,$(CONFIG_NFS_FS)) += nfs/

==> fs/erofs/Makefile <==
obj-$(CONFIG_EROFS_FS) += erofs.o
erofs-objs := super.o ../../lib/shared.o

==> fs/xfs/Makefile <==
obj-$(CONFIG_XFS_FS) += xfs.o
xfs-y += xfs_file.o ../../lib/shared.o $(addprefix libxfs/, xfs_ag.o)
xfs-$(CONFIG_XFS_RT) += xfs_rtalloc.o

==> fs/nfs/Makefile <==
obj-$(CONFIG_NFS_FS) += nfs.o
nfs-y := dir.o
ifdef CONFIG_NFS_FS
obj-y += nfsroot.o
endif
"""
MODULE_FILES = (
    *("io_uring/rw.c", "fs/binfmt_misc.c", "fs/erofs/super.c", "lib/shared.c", "fs/xfs/xfs_file.c"),
    *("fs/xfs/libxfs/xfs_ag.c", "fs/xfs/xfs_rtalloc.c", "fs/xfs/xfs.h", "fs/erofs/internal.h"),
    *("fs/nfs/dir.c", "fs/nfs/nfsroot.c", "fs/nfs/internal.h"),
)
DEBIAN_PACKAGE = "linux-image-6.12.51+deb13-cloud-amd64-unsigned"


def _write_output(directory, files):
    directory.mkdir(parents=True)
    for name, text in {"image": "", **files}.items():
        (directory / name).write_text(text)
    return directory / "image"


def write_kernel_source(directory):
    files = {
        "config": config("6.12.50"),
        "tree": "\n".join(COMPILED + LEFT_OUT + MODULE_FILES),
        "makefiles": f"{MAKEFILES}\n{MODULE_MAKEFILES}",
    }
    return _write_output(directory, files)


def write_debian_kernel(directory, *uploads):
    """Write a prebuilt kernel that loads EROFS alone of its modules."""
    options = "EROFS_FS", "XFS_FS", "BINFMT_MISC", "NFS_FS", "TLS"
    modules = "fs/erofs/erofs", "fs/xfs/xfs", "fs/binfmt_misc", "fs/nfs/nfs", "net/tls/tls"
    built_in = config("6.12.51", "NET", "EXT4_FS", "BPF", "IO_URING")
    files = {
        "config": built_in + "".join(f"CONFIG_{option}=m\n" for option in options),
        "modules.order": "".join(f"kernel/{module}.ko\n" for module in modules),
        "modules.loaded": "fs/erofs/erofs.ko\n",
        "packages.tsv": f"{DEBIAN_PACKAGE}\t6.12.51-1\tlinux\t6.12.51-1\n",
    }
    image = _write_output(directory, files)
    uploads = uploads or [("6.12.51-1", 1, "  * New upstream stable update.")]
    image.with_name("changelog.Debian.gz").write_bytes(changelog(*uploads))
    return image


def record(*files, since="5.0", fixes=("6.12.60", "7.0"), score=None, title="a flaw"):
    versions = [
        {"version": since, "status": "affected"},
        {"version": "0", "lessThan": since, "status": "unaffected"},
    ]
    for fix in fixes:
        end = f"{fix.rpartition('.')[0]}.*" if fix.count(".") == 2 else "*"
        versions.append({"version": fix, "lessThanOrEqual": end, "status": "unaffected"})
    block = {"defaultStatus": "affected", "programFiles": list(files), "versions": versions}
    metrics = [{"cvssV3_1": {"baseScore": score}}] if score else []
    cna = {"title": title, "affected": [block], "metrics": metrics}
    return {"containers": {"cna": cna}, "cveMetadata": {"state": "PUBLISHED"}}


def write(checkout, records, kind="published"):
    for name, content in records.items():
        path = checkout / "cve" / kind / name.split("-")[1] / f"{name}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(content))
    return checkout
