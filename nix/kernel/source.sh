# Usage: unpack_source ARCHIVE. Unpacks it into ./linux, and writes what triage reads to $out:
# the list of its files, and the Makefiles that say what builds each.
unpack_source() {
    mkdir linux "$out"
    tar -xf "$1" -C linux --strip-components=1
    find linux ! -type d -printf '%P\n' | sort > "$out/tree"
    grep -E '(^|/)(Makefile|Kbuild)$' "$out/tree" |
        grep -vP '^(Documentation/|samples/|scripts/|tools/|arch/(?!x86/))' |
        (cd linux; xargs tail -vn+1) > "$out/makefiles"
}
