# Takes the arguments of nix/default.nix: nix-shell --argstr CUDA_ARCHITECTURES sm_90
{ ... }@arguments: (import ./nix (removeAttrs arguments [ "inNixShell" ])).shell
