# An uncompressed cpio archive of $init, busybox, and $modules with their dependencies.
release=$(basename "$packages"/usr/lib/modules/*)
mkdir -p "$out" system/lib tree/{dev,modules,proc,root,sys}
cp -r --no-preserve=mode "$packages/usr/lib/modules" system/lib
depmod --basedir system --moduledir /lib/modules "$release"

# In load order. modprobe fails on an unknown name, and prints "builtin" for one that needs no file.
for name in $(grep -v '^#' "$modules"); do
    modprobe --dirname system --set-version "$release" --show-depends "$name"
done | grep -oP '^insmod .*?/kernel/\K\S+(?=\.xz)' | awk '!seen[$0]++' > "$out/modules.loaded"

index=100
while read -r path; do
    xz -dc "system/lib/modules/$release/kernel/$path.xz" > "tree/modules/$index-${path##*/}"
    index=$((index + 1))
done < "$out/modules.loaded"
install -m 755 "$init" tree/init
install -m 755 "$busybox/usr/bin/busybox" tree

cd tree
chmod -R u=rwX,go=rX .
find . -exec touch -d "@$SOURCE_DATE_EPOCH" {} +
find . | sort | cpio --create --quiet --format=newc --reproducible --owner=+0:+0 > "$out/image"
cat "$packages/packages.tsv" "$busybox/packages.tsv" > "$out/packages.tsv"
