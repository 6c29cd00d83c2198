# requirements.lock as Nix values. tools/lock.py writes the lines that are matched here.
file:
let
  inherit (builtins) concatMap elem elemAt filter head isList isString match readFile split;

  lines = filter (line: isString line && line != "") (split "\n" (readFile file));
  isComment = line: match "#.*" line != null;
  groups = pattern: text: concatMap (part: if isList part then part else [ ]) (split pattern text);
  header = key: head (concatMap (groups "^# ${key}: (.*)$") (filter isComment lines));
  pythons = groups "([0-9.]+)" (header "pythons");

  parse =
    line:
    let
      parts = match "([^= ]+)==([^ ]+)( ; [^#]*)? --hash=sha256:([0-9a-f]{64}) +# ([^ ]+[.]whl)" line;
      marker = elemAt parts 2;
    in
    if parts == null then
      throw "${baseNameOf file}: this line is damaged; restore it or run `./noxw -s lock`: ${line}"
    else
      {
        name = elemAt parts 0;
        version = elemAt parts 1;
        pythons = if marker == null then pythons else groups ''"([0-9.]+)"'' marker;
        sha256 = elemAt parts 3;
        file = elemAt parts 4;
      };
  wheels = map parse (filter (line: !isComment line) lines);
in
{
  inherit pythons;
  system = header "system";
  glibc = header "glibc";
  wheelsFor = python: filter (wheel: elem python wheel.pythons) wheels;
  versionOf = name: (head (filter (wheel: wheel.name == name) wheels)).version;
}
