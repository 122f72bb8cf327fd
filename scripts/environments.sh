# Functions for the scripts that make virtual environments. Source this file.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# find_python 3.14: print the path of that release's interpreter, or fail.
find_python() {
  local command
  # A pyenv shim runs only the release that is selected, and may hide a later entry of PATH.
  while read -r command; do
    PYENV_VERSION=$1 "$command" -c 'import sys; print(sys.executable)' 2> /dev/null < /dev/null && return
  done < <(type -aP "python$1")
  return 1
}

# is_current VENV FILE...: whether `mark_current` last saw these files as they are now.
is_current() { cat "${@:2}" | cmp -s - "$1/installed-from"; }
mark_current() { cat "${@:2}" > "$1/installed-from"; }

# make_venv VENV PYTHON: one that exists keeps its packages, unless it belongs to another interpreter.
make_venv() {
  if [[ $("$1/bin/python" -VV 2> /dev/null) != "$("$2" -VV)" ]]; then
    "$2" -m venv --clear "$1"
  fi
  "$1/bin/python" -m pip install --quiet --upgrade uv >&2
}

# install_into VENV ARGUMENT...: uv takes a fraction of pip's time over the gigabytes that torch brings.
install_into() { "$1/bin/uv" pip install --quiet --system-certs --python "$1/bin/python" --upgrade "${@:2}" >&2; }
