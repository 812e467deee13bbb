# shellcheck shell=bash
# The node's disk: an XFS image that holds everything but /usr's lower layers.

busybox_image() { # OUT: the pods' image, and the sandbox's too
  local d=$LAB/image applet
  mkdir -p "$d"/root/{bin,tmp}
  cp "$(find "$TOOLS/debian" -type f -path '*/bin/busybox')" "$d/root/bin/"
  for applet in $("$d/root/bin/busybox" --list | grep -vx busybox); do ln -s busybox "$d/root/bin/$applet"; done
  tar -C "$d/root" -cf "$d/layer.tar" .
  cat >"$d/config.json" <<JSON
{"architecture":"$(dpkg --print-architecture)","os":"linux",
 "config":{"Env":["PATH=/bin"],"Cmd":["sh","-c","trap exit TERM; sleep 2000000 & wait"]},
 "rootfs":{"type":"layers","diff_ids":["sha256:$(sha256sum <"$d/layer.tar" | cut -d' ' -f1)"]}}
JSON
  echo '[{"Config":"config.json","RepoTags":["lab/busybox:1"],"Layers":["layer.tar"]}]' >"$d/manifest.json"
  tar -C "$d" -cf "$1" manifest.json config.json layer.tar
}

make_disk() { # runs in a mount namespace of its own
  local r=$LAB/root unit
  umask 022
  truncate -s "${LAB_DISK:-20G}" "$LAB/disk.img"
  mkfs.xfs -q "$LAB/disk.img"
  mkdir -p "$r"
  mount -o loop "$LAB/disk.img" "$r"
  cd "$r" || return
  echo "$NS" >.is-a-lab-node
  cp -r --no-preserve=all "$HERE/node/." .
  mkdir -p usr .usr/{upper,work} proc sys dev run tmp root opt/kubernetes var/{lib,log/journal,tmp} \
    etc/{kubernetes/manifests,systemd/system/multi-user.target.wants}
  ln -s usr/bin usr/sbin usr/lib usr/lib64 .
  ln -s ../run var/run
  cp -a /etc/{passwd,group,nsswitch.conf,os-release,alternatives,dbus-1,mke2fs.conf,ld.so.conf,ld.so.conf.d,ld.so.cache} etc/
  echo "$NODE" >etc/hostname
  echo "127.0.0.1 localhost $NODE" >etc/hosts
  tr -d - </proc/sys/kernel/random/uuid >etc/machine-id
  : >etc/resolv.conf
  cp "$LAB"/{admin.conf,kubelet.conf,ca.crt} etc/kubernetes/
  busybox_image etc/containerd/busybox.tar
  ln -s ../containerd.service ../kubelet.service etc/systemd/system/multi-user.target.wants/
  # These would reach past the node, into the kernel or the console that it shares with this machine.
  for unit in systemd-{sysctl,binfmt,modules-load,udevd,udev-trigger,timesyncd,random-seed,pstore,logind,firstboot,repart}.service \
    systemd-udevd-{control,kernel}.socket systemd-journald-audit.socket proc-sys-fs-binfmt_misc.automount \
    sys-kernel-{debug,tracing,config}.mount getty.target console-getty.service; do
    ln -s /dev/null "etc/systemd/system/$unit"
  done
  cd / && umount "$r"
}

disk_device() { losetup -nO NAME -j "$LAB/disk.img"; }
disk_is_free() { [ -z "$(disk_device)" ]; }

on_disk() { # COMMAND...
  dead node || die "cut the power first"
  local status=0
  # shellcheck disable=SC2016 # the inner shell expands these
  unshare --mount sh -c 'mount -o loop "$0/disk.img" "$0/root" && cd "$0/root" && "$@"' "$LAB" "$@" || status=$?
  wait_for 30 disk_is_free
  return $status
}

save_disk() { # FILE
  dead node || die "cut the power first"
  cp --sparse=always "$LAB/disk.img" "$1"
}
