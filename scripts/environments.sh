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

# Print the interpreter that PYTHON names, or else Python 3.14, on which vLLM runs too, or else a later one.
choose_python() {
  if [[ ! ${PYTHON:-} ]] && { find_python "$(< "$root/.python-version")" || find_python 3.15; }; then
    return
  fi
  local command
  command=$(type -P "${PYTHON:-python3}") || { echo "${PYTHON:-python3} was not found" >&2; return 1; }
  [[ $command == /* ]] || command=$PWD/$command
  # Away from the clone, where a pyenv shim would insist on the release in .python-version.
  cd / && "$command" -c 'import sys
if sys.version_info < (3, 14):
    sys.exit("moequant needs Python 3.14 or later, and %s is %s" % (sys.executable, sys.version.split()[0]))
print(sys.executable)'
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
