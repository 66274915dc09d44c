. "$library"
unpack_source "$packages"/usr/src/linux-source-*.tar.xz
release=$(sed -nE 's/^(VERSION|PATCHLEVEL|SUBLEVEL) = //p' linux/Makefile | paste -sd.)
echo "# Linux/x86 $release Kernel Configuration" > "$out/config"
# The cache identifies an output by the digest of this file.
cat "$out"/{config,tree,makefiles} | sha256sum > "$out/image"
