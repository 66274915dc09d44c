echo "unpacking the source"
. "$library"
unpack_source /usr/src/linux-source-*.tar.xz
mkdir objects
cd objects

export KBUILD_BUILD_USER=casemate KBUILD_BUILD_HOST=casemate KBUILD_BUILD_VERSION=1
export KBUILD_BUILD_TIMESTAMP=$(date -d "@$SOURCE_DATE_EPOCH")
kmake() { make -C /build/linux O=/build/objects --no-print-directory -j "$NIX_BUILD_CORES" "$@"; }

# tinyconfig is allnoconfig with these fragments. Adding ours at that stage keeps off whatever
# defaults to on, in this release or a later one.
echo "configuring"
sed 's/=.*/=/' "$wanted" > named
cat ../linux/{kernel,arch/x86}/configs/tiny*.config | grep -vFf named | cat - "$wanted" > fragment
kmake -s KCONFIG_ALLCONFIG=/build/objects/fragment allnoconfig
sh "$checkConfig" "$wanted" .config

kmake vmlinux
strip -o "$out/image" vmlinux
chmod -x "$out/image"

cp .config "$out/config"
cp "$tools/packages.tsv" "$out"
cp /usr/share/doc/linux-source-*/changelog.Debian.gz "$out"
# Kbuild notes each object's source and all that it included. The build's own tools are left out.
find . \( -path ./scripts -o -path ./tools -o -path ./arch/x86/tools \) -prune -o -name '.*.cmd' -print0 |
    xargs -0 grep -hE '^(source_| +/build/linux/)' | grep -oE '/build/linux/[^ ]+' | sort -u |
    xargs realpath -s --relative-to=/build/linux | sort -u > "$out/sources"
