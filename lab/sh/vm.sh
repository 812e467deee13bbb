# shellcheck shell=bash
# A virtual machine with Debian's kernel, for what this machine's may lack: project quotas, and
# CAP_SYS_RESOURCE. It is emulated, has no network and no disk, and needs nothing installed.

VM=$TOOLS/vm

vm_tools() {
  [ ! -d "$VM" ] || return 0
  say "unpacking Debian's qemu-system-x86 and cloud kernel in $VM"
  quietly apt-get update
  local packages
  # Unpacked, because installing qemu can conflict with a backported qemu-utils.
  mapfile -t packages < <(
    apt-get -s install --no-install-recommends qemu-system-x86 | awk '/^Inst/ {print $2}'
    apt-cache depends linux-image-cloud-amd64 | awk '/Depends: linux-image/ {print $2}'
  )
  apt_unpack "$VM" qemu-system-x86 qemu-system-common qemu-system-data seabios "${packages[@]}"
}

make_initramfs() { # DIR SCRIPT PROGRAM...
  local root=$1 script=$2 busybox modules module program
  shift 2
  busybox=$(find "$TOOLS/debian" -type f -path '*/bin/busybox')
  modules=$(echo "$VM"/lib/modules/*)
  [ -e "$modules/modules.dep" ] || "$busybox" depmod -b "$VM" "${modules##*/}"
  mkdir -p "$root"/{bin,usr/bin,dev,etc,proc,sys,var/tmp} "$root${modules#"$VM"}"
  cp "$busybox" "$root/bin/"
  cp /etc/mke2fs.conf "$root/etc/"
  for program in "$@" $(type -P sh mkfs.xfs mkfs.ext4 xfs_io mount umount losetup fallocate fstrim blkdiscard); do
    cp "$program" "$root/usr/bin/"
    ldd "$program" | grep -o '/[^ ]*' | xargs cp --parents -L -t "$root"
  done
  for module in loop xfs; do
    (cd "$modules" && grep "/$module.ko:" modules.dep | tr -d : | xargs cp --parents -t "$root${modules#"$VM"}" modules.dep)
  done
  printf '%s\n' "$script" >"$root/script"
  echo "$NS" >"$root/.is-a-lab-node"
  cat >"$root/init" <<'INIT'
#!/bin/busybox sh
/bin/busybox --install -s /bin
export PATH=/usr/bin:/bin TERM=dumb
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev; mount -t tmpfs -o size=90% tmp /var/tmp
modprobe loop; modprobe xfs
echo "Linux $(uname -r)"
sh -e /script && echo "the script succeeded"
poweroff -f
INIT
  chmod +x "$root/init"
  (cd "$root" && find . | "$busybox" cpio -o -H newc 2>/dev/null) >"$root.cpio"
}

in_vm() { # SCRIPT PROGRAM...
  vm_tools
  local scratch=$TOOLS/vm-$NS libraries=$VM/usr/lib/x86_64-linux-gnu
  rm -rf "$scratch"
  # shellcheck disable=SC2064 # the folder is known now
  trap "rm -rf '$scratch'" EXIT
  make_initramfs "$scratch/root" "$@"
  LD_LIBRARY_PATH=$libraries:$VM/lib/x86_64-linux-gnu QEMU_MODULE_DIR=$libraries/qemu timeout --foreground 900 \
    "$VM/usr/bin/qemu-system-x86_64" -L "$VM/usr/share/qemu" -L "$VM/usr/share/seabios" \
    -accel tcg -smp 2 -m 2048 -nic none -nodefaults -display none -serial stdio -no-reboot \
    -kernel "$VM"/boot/vmlinuz-* -initrd "$scratch/root.cpio" -append 'console=ttyS0 loglevel=0 panic=-1 mitigations=off' \
    </dev/null | tr -d '\r' | tee "$scratch/console"
  grep -qx 'the script succeeded' "$scratch/console"
}
