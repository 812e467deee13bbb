# shellcheck shell=bash
# Reads and writes the node's files: through a command on the node while it is on, and by mounting its disk while it is
# off.

put() { # FILE PATH
  local mode
  mode=$(stat -Lc %a "$1")
  # shellcheck disable=SC2016 # the node's shell expands these
  run sh -c 'install -D -m "$2" /dev/stdin "$1" && sync -f /' sh "$2" "$mode" <"$1"
}

install_tree() { # DIR
  tar -C "$1" -c . | run tar -C / -x --no-same-owner --no-overwrite-dir --keep-directory-symlink
  run sh -c 'systemctl daemon-reload && sync -f /'
}

unmask() { run sh -c 'rm -f /run/systemd/system.control/*.service && systemctl daemon-reload'; }

disk_device() { losetup -nO NAME -j "$LAB/disk.img"; }
disk_is_free() { [ -z "$(disk_device)" ]; }

on_disk() { # COMMAND...
  ! node_is_on || die "cut the power first"
  local status=0
  # shellcheck disable=SC2016 # the inner shell expands these
  unshare --mount sh -c 'mount -o loop "$0/disk.img" "$0/root" && cd "$0/root" && "$@"' "$LAB" "$@" || status=$?
  wait_for 30 disk_is_free
  return $status
}

copy_disk() { # FROM TO
  ! node_is_on || die "cut the power first"
  cp --sparse=always "$1" "$2"
}
