# shellcheck shell=bash
# What the lab needs of this machine, and fetching what is missing.

INSTALLED=(binutils ca-certificates curl dbus e2fsprogs iproute2 iptables lintian openssl procps python3-grpcio rpm rpmlint
  shellcheck systemd xfsprogs)
# Unpacked, not installed: these would start services on this machine.
UNPACKED=(busybox-static containerd containernetworking-plugins etcd-server runc)

check_machine() {
  grep -qsx 'VERSION_CODENAME=bookworm' /etc/os-release ||
    die "the lab is built from Debian 12's packages and this machine's /usr; run it in a Debian 12 VM"
  findmnt -nt cgroup2 >/dev/null ||
    die "the lab needs cgroup v2 mounted, alone or beside v1; boot without systemd.legacy_systemd_cgroup_controller"
  [ -w "$(findmnt -nfo TARGET -t cgroup2)" ] ||
    die "the lab needs to make cgroups, and they are read-only here; use a VM or a privileged container"
  losetup -f >/dev/null 2>&1 ||
    die "the lab needs loop devices; run 'modprobe loop', or use a VM or a privileged container"
  unshare --mount --net --pid --cgroup --time --fork true 2>/dev/null ||
    die "the lab needs mount, network, PID, cgroup and time namespaces; use a VM or a privileged container"
  local filesystem
  for filesystem in xfs overlay; do
    grep -qw $filesystem /proc/filesystems || modprobe $filesystem 2>/dev/null ||
      die "the lab needs the $filesystem filesystem, which this kernel lacks"
  done
}

# Shows a command's output only if it fails.
quietly() {
  local output
  output=$("$@" 2>&1) || { echo "$output" >&2; die "failed: $*"; }
}

apt_install() { # PACKAGE...
  local package missing=()
  for package; do
    [ "$(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  say "installing Debian's ${missing[*]}"
  quietly apt-get update
  quietly env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "${missing[@]}"
}

apt_unpack() { # DIR PACKAGE...: the folder appears whole or not at all
  local dir=$1 deb
  shift
  rm -rf "$dir.new"
  mkdir -p "$dir.new/.debs"
  (cd "$dir.new/.debs" && quietly apt-get download "$@")
  for deb in "$dir.new"/.debs/*.deb; do dpkg -x "$deb" "$dir.new"; done
  rm -r "$dir.new/.debs"
  mv "$dir.new" "$dir"
}

conda_install() { # PREFIX SPEC...
  local prefix=$1
  shift
  if command -v micromamba >/dev/null; then
    quietly micromamba create -y -p "$prefix" --override-channels -c conda-forge "$@"
    return
  fi
  # Debian 12 has no conda client, so the conda project's own library stands in.
  apt_install python3-venv
  say "there is no micromamba: installing PyPI's py-rattler in $TOOLS/rattler"
  quietly /usr/bin/python3 -m venv "$TOOLS/rattler"
  quietly "$TOOLS/rattler/bin/pip" install 'py-rattler==0.30.*'
  quietly "$TOOLS/rattler/bin/python" -c '
import asyncio, sys, rattler
records = asyncio.run(rattler.solve(["conda-forge"], sys.argv[2:], virtual_packages=rattler.VirtualPackage.detect()))
asyncio.run(rattler.install(records, sys.argv[1], show_progress=False))' "$prefix" "$@"
}

conda_unpack() { # NAME SPEC...
  local prefix=$TOOLS/$1
  shift
  [ ! -e "$prefix/.complete" ] || return 0
  say "unpacking conda-forge's $* in $prefix"
  rm -rf "$prefix"
  conda_install "$prefix" "$@"
  touch "$prefix/.complete"
}

tools() {
  check_machine
  apt_install "${INSTALLED[@]}"
  mkdir -p "$TOOLS"
  if [ ! -d "$TOOLS/debian" ]; then
    say "unpacking Debian's ${UNPACKED[*]} in $TOOLS"
    quietly apt-get update
    apt_unpack "$TOOLS/debian" "${UNPACKED[@]}"
  fi
  conda_unpack kubernetes "kubernetes-server=$KUBERNETES" "kubernetes-client=$KUBERNETES"
  conda_unpack ruff "ruff=0.14"
  if [ ! -d "$TOOLS/promtool" ]; then
    say "unpacking Debian's prometheus in $TOOLS"
    quietly apt-get update
    apt_unpack "$TOOLS/promtool" prometheus
  fi
  conda_unpack el9 "sysroot_linux-$(uname -m | sed s/x86_64/64/)=2.34" libgcc
}

with_el9_libc() { # PROGRAM ARGUMENT...
  local loader
  loader=$(find "$TOOLS/el9" -path '*/sysroot/lib64/ld-linux*' -print -quit)
  "$loader" --library-path "${loader%/*}:$TOOLS/el9/lib" "$@"
}
