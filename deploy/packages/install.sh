#!/bin/sh
# Installs or upgrades Outboard: sh install.sh [PREFIX]
# PREFIX is /usr/local for root, and ~/.local for others. Tokens, keys and running programs are left alone.
set -eu

# `cargo xtask dist` fills these in. With no URL, the packages lie beside this script.
version=
url=

fail() {
  echo "outboard: $*" >&2
  exit 1
}

check_system() {
  [ "$(uname -s)" = Linux ] || fail "this is $(uname -s), and Outboard needs Linux; install it in a Linux container"
  machine=$(uname -m)
  case $machine in
    x86_64) loader=/lib64/ld-linux-x86-64.so.2 ;;
    aarch64) loader=/lib/ld-linux-aarch64.so.1 ;;
    *) fail "this machine is $machine; use an x86_64 or aarch64 one" ;;
  esac
  if [ ! -e $loader ]; then
    remedy="Outboard and CUDA programs need glibc 2.17 or later; use an image such as Debian, Ubuntu or Rocky Linux"
    [ ! -e "/lib/ld-musl-$machine.so.1" ] || fail "this system has musl, as Alpine does. $remedy"
    fail "this system has no $loader. $remedy"
  fi
}

fetch() {
  if [ -z "$url" ]; then
    cp "$(dirname "$0")/$1" "$stage/$1" || fail "put $1 beside this script"
  elif command -v curl >/dev/null; then
    curl -fsSL -o "$stage/$1" "$url/$1" || fail "cannot download $url/$1; check the network"
  else
    wget -q -O "$stage/$1" "$url/$1" || fail "cannot download $url/$1; check the network, or install curl or wget"
  fi
}

# All is in a function, so that a download of this script that was cut short does nothing.
main() {
  [ -n "$version" ] || fail "this is the script's template; run the copy that \`cargo xtask dist\` makes"
  case ${1:-} in -*) fail "usage: sh install.sh [PREFIX]" ;; esac
  check_system
  if [ "$(id -u)" = 0 ]; then prefix=${1:-/usr/local}; else prefix=${1:-$HOME/.local}; fi
  elsewhere="name another folder: sh install.sh PREFIX"

  # On the same file system, so that each file is replaced at once and a running program keeps the old one.
  stage=$({ mkdir -p "$prefix/bin" && mktemp -d "$prefix/bin/.outboard-XXXXXX"; } 2>/dev/null) ||
    fail "cannot write to $prefix/bin; $elsewhere"
  trap 'rm -rf "$stage"' EXIT
  trap 'exit 1' HUP INT TERM
  name=outboard-$version-linux-$machine
  fetch SHA256SUMS
  fetch "$name.tar.gz"
  sum=$(cd "$stage" && sha256sum "$name.tar.gz")
  grep -qxF "$sum" "$stage/SHA256SUMS" || fail "$name.tar.gz does not match its checksum; download it again"
  tar -xzf "$stage/$name.tar.gz" -C "$stage"
  installed=$("$stage/$name/bin/outboard" --version 2>&1) || case $? in
    126) fail "$prefix is mounted noexec, so programs cannot run there; $elsewhere" ;;
    *) fail "the program does not run here ($installed); it needs glibc 2.17 or later" ;;
  esac

  (cd "$stage/$name" && find . -type f) | while read -r file; do
    mkdir -p "$prefix/${file%/*}"
    mv -f "$stage/$name/$file" "$prefix/$file"
  done
  echo "Installed $installed as $prefix/bin/outboard"
  case :$PATH: in *":$prefix/bin:"*) ;; *) echo "Add $prefix/bin to your PATH." ;; esac
}

main "$@"
