#!/bin/sh
# Runs a command with swiftc and Swift's run-time libraries at hand.
#
#   with-swift.sh --install     gets Swift if it is missing (530 MB to download, 3.2 GB on disk)
#   with-swift.sh COMMAND...
#
# Debian 12 has no Swift, so there the command runs in a Debian 13 chroot, which takes root. It sees the
# checkout, the temporary folder and Bun, through mounts that vanish when it ends.
set -eu

checkout=$(CDPATH='' cd -- "$(dirname -- "$0")/../../.." && pwd -P)
root=${XDG_CACHE_HOME:-$HOME/.cache}/mlxfast/swift-root

die() {
  echo "with-swift.sh: $*" >&2
  exit 1
}

install_swift() {
  command -v debootstrap >/dev/null || die "debootstrap is missing. Run apt-get install debootstrap."
  rm -rf --one-file-system "$root"
  mkdir -p "$root"
  unshare --mount debootstrap --variant=minbase trixie "$root"
  DEBIAN_FRONTEND=noninteractive chroot "$root" apt-get install -y --no-install-recommends \
    swiftlang swiftlang-dev libc6-dev libstdc++-14-dev binutils
  chroot "$root" apt-get clean
  touch "$root/.ready"
}

enter() {
  for folder in /proc /dev "${TMPDIR:-/tmp}" "$checkout"; do
    mkdir -p "$root$folder"
    mount --rbind "$folder" "$root$folder"
  done
  touch "$root/usr/local/bin/bun"
  mount --bind "$(command -v bun)" "$root/usr/local/bin/bun"
  exec chroot "$root" /usr/bin/env -C "$checkout" PATH=/usr/local/bin:/usr/bin:/bin "$@"
}

[ "$#" -gt 0 ] || die "Give a command, or --install."
if [ "$1" = -h ] || [ "$1" = --help ]; then
  echo "Usage: with-swift.sh --install | COMMAND..."
  echo "Runs a command with swiftc at hand. --install gets Swift if it is missing, which takes root and 3.2 GB."
elif command -v swiftc >/dev/null; then
  [ "$1" = --install ] || exec "$@"
elif [ "$(id -u)" -ne 0 ]; then
  die "swiftc is not on PATH, and a chroot takes root. Install Swift 6, or run this as root."
elif [ "$1" = --install ]; then
  [ -e "$root/.ready" ] || install_swift
elif [ "$1" = --unshared ]; then
  shift
  enter "$@"
else
  [ -e "$root/.ready" ] || die "Swift is not installed. Run $0 --install."
  exec unshare --mount "$0" --unshared "$@"
fi
