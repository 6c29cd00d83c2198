{
  description = "A reproducible benchmark suite for PyTorch training steps";

  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixos-26.05";

  outputs =
    { self, nixpkgs }:
    let
      inherit (import ./nix/lock.nix ./requirements.lock) system;
      project = self.lib.configure { };
    in
    {
      # Takes the arguments of nix/default.nix, such as { CUDA_ARCHITECTURES = "sm_90"; }.
      lib.configure = arguments: import ./nix ({ nixpkgs = nixpkgs.outPath; } // arguments);

      devShells.${system}.default = project.shell;
      packages.${system} = {
        default = project.stepbench;
        inherit (project) environment pruned-libraries;
      };
      checks.${system} = { inherit (project) smoke; };
    };
}
