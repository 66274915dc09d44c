# Extracts the ELF from the bzImage in $packages, since both monitors enter it directly.
bzimage=$(echo "$packages"/boot/vmlinuz-*)
# Usage: read_header OFFSET BYTE_COUNT. The offsets are in Documentation/arch/x86/boot.rst.
read_header() { od -An -j "$(($1))" -N "$2" -t "u$2" "$bzimage"; }
payload_offset=$((($(read_header 0x1f1 1) + 1) * 512 + $(read_header 0x248 4)))
# The payload's last 4 bytes hold its uncompressed size.
payload_size=$(($(read_header 0x24c 4) - 4))

mkdir "$out"
dd if="$bzimage" iflag=skip_bytes,count_bytes skip=$payload_offset count=$payload_size bs=1M \
    status=none | zstd -dq > "$out/image"

cp "$packages"/boot/config-* "$out/config"
cp "$packages"/{packages.tsv,usr/share/doc/*/changelog.Debian.gz} "$out"
cp "$packages"/usr/lib/modules/*/modules.{builtin,order} "$initramfs/modules.loaded" "$out"
