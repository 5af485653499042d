# shellcheck shell=bash
# Installers for the CI scripts. Each does nothing when its work is already done.

install_packages() {
  local package missing=()
  for package in "$@"; do
    [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
  done
  [ "${#missing[@]}" -gt 0 ] || return 0
  apt-get update -q
  DEBIAN_FRONTEND=noninteractive apt-get install -y -q --no-install-recommends \
    -o DPkg::Lock::Timeout=300 "${missing[@]}"
}

# install_python FOLDER REQUIREMENTS
install_python() {
  cmp -s "$2" "$1/requirements.txt" && return 0
  python3 -m venv --clear "$1"
  "$1/bin/pip" install -q -r "$2"
  cp "$2" "$1/requirements.txt"
}

# install_npm FOLDER PACKAGE@VERSION...
install_npm() {
  local folder=$1
  shift
  [ "$(cat "$folder/wanted" 2>/dev/null)" != "$*" ] || return 0
  npm install --silent --no-audit --no-fund --prefix "$folder" "$@"
  echo "$*" >"$folder/wanted"
}
