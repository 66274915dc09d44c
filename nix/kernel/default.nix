debian:
let
  inherit (builtins) attrValues concatStringsSep fromTOML mapAttrs readFile toFile toJSON;

  options = fromTOML (readFile ./options.toml);
  lines = value: group: attrValues (mapAttrs (name: x: "CONFIG_${name}=${value x}\n") group);
  packages = debian.packages "kernel";
in
debian.build "kernel" (debian.unpack "kernel-tools" packages) ./build.sh {
  library = ./source.sh;
  checkConfig = ./check-config.sh;
  # Without the reasons, so that rewording one rebuilds nothing.
  wanted = toFile "kernel-options" (concatStringsSep "" (
    lines (_: "y") options.enable
    ++ lines (option: toJSON option.value) options.set
    ++ lines (_: "n") options.forbid
  ));
}
