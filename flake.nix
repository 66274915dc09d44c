{
  description = "Casemate's guest kernel and disks, built from pinned Debian packages";

  outputs = { self }:
    let
      debian = import ./nix/debian.nix;
      images = {
        kernel = import ./nix/kernel debian;
        agent = import ./nix/agent debian ./modules/casemate;
      } // import ./nix/kernel-debian debian // import ./nix/roots debian;
    in
    {
      packages.x86_64-linux = images // {
        default = debian.withSeed "images" [ ./nix/gather.sh ] {
          images = builtins.attrValues images;
        };
      };
      checks.x86_64-linux.sandbox = debian.probe;
    };
}
