# Sourced by the nixpkgs toolchain, whose loader looks in none of the system's folders.

system_driver_folder() {
  local line
  while read -r line; do
    if [[ $line == "libcuda.so.1 ("*x86-64* ]]; then
      line=${line##*=> }
      echo "${line%/*}"
      return
    fi
  done < <(/sbin/ldconfig -p 2>/dev/null)
}

# Uses the first of the given folders that holds the driver. Only the driver's own libraries are linked into
# a private folder: the system's libc lies beside them, and would break every program from nixpkgs.
use_nvidia_driver() {
  local folder library private
  for folder in "$@"; do
    [[ -e $folder/libcuda.so.1 ]] || continue
    private=${XDG_CACHE_HOME:-$HOME/.cache}/stepbench/driver/${folder//\//_}
    mkdir -p "$private" || return 0
    for library in "$folder"/lib{cuda.so,nvidia-,nvcuvid.so,dxcore.so}*; do
      if [[ -e $library && ! -L $private/${library##*/} ]]; then ln -sf "$library" "$private/"; fi
    done
    export LD_LIBRARY_PATH=$private${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    export TRITON_LIBCUDA_PATH=$private # or Triton would call /sbin/ldconfig
    return 0
  done
}
