# Debian's prebuilt cloud kernel. Nothing here runs a compiler.
debian:
let
  tools = debian.unpack "kernel-debian-tools" (debian.packages "kernel-debian-tools");
  packages = debian.unpack "kernel-debian-package" (debian.packages "kernel-debian");
in
rec {
  kernel-debian = debian.build "kernel-debian" tools ./kernel.sh {
    inherit packages;
    initramfs = initramfs-debian;
  };

  initramfs-debian = debian.build "initramfs-debian" tools ./initramfs.sh {
    inherit packages;
    busybox = debian.unpack "busybox-package" (debian.packages "seed");
    init = ./init;
    modules = ./modules;
  };

  # For triage of a kernel that was not compiled here.
  kernel-source = debian.build "kernel-source" tools ./source.sh {
    library = ../kernel/source.sh;
    packages = debian.unpack "kernel-source-package" {
      inherit (debian.packages "kernel") "linux-source-6.12";
    };
  };
}
