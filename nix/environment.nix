# The one environment builder: every wheel of the lock, installed into one venv in the store.
# The toolchain (host.nix or nixpkgs.nix) supplies Python and the means to run a build script.
{ toolchain, lock }:
let
  inherit (builtins) attrNames concatStringsSep elemAt filter isString length split;
  inherit (builtins.fromTOML (builtins.readFile ../pyproject.toml)) project;

  pip = toolchain.run "stepbench-pip" { } ''
    ${toolchain.python} -m venv "$out"
  '';

  # The lock names no index: pip finds the file on PyPI or the machine's mirror, and the hash vouches for it.
  fetch =
    wheel:
    let
      fields = filter isString (split "-|[.]whl$" wheel.file);
      tags = fromEnd: filter isString (split "[.]" (elemAt fields (length fields - 1 - fromEnd)));
      flags = map (tag: "--platform=${tag}") (tags 1) ++ map (tag: "--abi=${tag}") (tags 2);
    in
    toolchain.run wheel.file
      {
        outputHashMode = "flat";
        outputHashAlgo = "sha256";
        outputHash = wheel.sha256;
        impureEnvVars = [
          "PIP_INDEX_URL"
          "PIP_EXTRA_INDEX_URL"
          "PIP_FIND_LINKS"
          "PIP_NO_INDEX"
          "PIP_TRUSTED_HOST"
          "PIP_CERT"
          "PIP_DEFAULT_TIMEOUT"
          "NIX_SSL_CERT_FILE"
          "http_proxy"
          "https_proxy"
          "no_proxy"
          "HTTP_PROXY"
          "HTTPS_PROXY"
          "NO_PROXY"
        ];
      }
      ''
        for bundle in "''${PIP_CERT:-}" "''${NIX_SSL_CERT_FILE:-}" ${toolchain.certificates}; do
          if [ -r "$bundle" ]; then export PIP_CERT=$bundle; break; fi
        done
        echo '${wheel.name}==${wheel.version} --hash=sha256:${wheel.sha256}' > pin.txt
        ${pip}/bin/python -m pip download --quiet --no-cache-dir --disable-pip-version-check --no-deps \
          --require-hashes --only-binary=:all: ${toString flags} --requirement pin.txt --dest fetched
        mv fetched/*.whl "$out"
      '';

  # pip reads a wheel's tags from its file name, which a store path prefixes with a hash.
  link = wheel: "ln -s ${fetch wheel} 'wheels/${wheel.file}'";

  section =
    group: entries:
    concatStringsSep "\n" ([ "[${group}]" ] ++ map (name: "${name} = ${entries.${name}}") (attrNames entries));
  entryPoints = project.entry-points // {
    console_scripts = project.scripts;
  };

  # The project goes in as a stub that imports the code from $STEPBENCH_CHECKOUT: editing the code or moving
  # the checkout rebuilds nothing.
  stub = "stepbench-${project.version}";
in
toolchain.run "stepbench-environment"
  (
    toolchain.environmentAttrs
    // {
      entryPoints = concatStringsSep "\n" (map (group: section group entryPoints.${group}) (attrNames entryPoints));
    }
  )
  ''
    mkdir wheels ${stub}.dist-info
    ${concatStringsSep "\n" (map link (lock.wheelsFor toolchain.pythonVersion))}

    printf 'Metadata-Version: 2.1\nName: stepbench\nVersion: ${project.version}\n' > ${stub}.dist-info/METADATA
    printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > ${stub}.dist-info/WHEEL
    echo "$entryPoints" > ${stub}.dist-info/entry_points.txt
    touch ${stub}.dist-info/RECORD
    echo 'import os, sys; sys.path.extend(filter(None, [os.environ.get("STEPBENCH_CHECKOUT")]))' > stepbench.pth
    ${toolchain.python} -m zipfile --create wheels/${stub}-py3-none-any.whl ${stub}.dist-info stepbench.pth

    ${toolchain.python} -m venv "$out"
    "$out/bin/python" -m pip --isolated install --quiet --no-cache-dir --disable-pip-version-check \
      --no-index --no-deps --no-compile --no-warn-script-location wheels/*.whl

    # The store resets file times, which would void ordinary bytecode and slow every import.
    # Some wheels carry files that are not valid Python 3, so errors are passed over.
    "$out/bin/python" -m compileall -qq -f -j "$NIX_BUILD_CORES" --invalidation-mode unchecked-hash "$out/lib" || true
    ${toolchain.environmentFixup}
  ''
