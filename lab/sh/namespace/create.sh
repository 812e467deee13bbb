# shellcheck shell=bash
# Creates the namespace node. Its disk is an XFS image that holds everything but /usr's lower layers.

node_tools() {
  findmnt -nt cgroup2 >/dev/null ||
    die "the lab needs cgroup v2 mounted, alone or beside v1; boot without systemd.legacy_systemd_cgroup_controller"
  [ -w "$(findmnt -nfo TARGET -t cgroup2)" ] ||
    die "the lab needs to make cgroups, and they are read-only here; use a VM or a privileged container"
  unshare --pid --cgroup --time --fork true 2>/dev/null ||
    die "the lab needs PID, cgroup and time namespaces; use a VM or a privileged container"
  local filesystem
  for filesystem in xfs overlay; do
    grep -qw $filesystem /proc/filesystems || modprobe $filesystem 2>/dev/null ||
      die "the lab needs the $filesystem filesystem, which this kernel lacks"
  done
  apt_install dbus iptables openssl python3-grpcio systemd xfsprogs
  apt_unpack debian containernetworking-plugins etcd-server runc
  if [ "$CONTAINERD" = 1 ]; then apt_unpack containerd-1 containerd; else unpack_containerd_2; fi
}

create() {
  begin_control_plane
  LAB=$LAB unshare --mount "$SELF" _make-disk
  # Keep the kubelet masked until the image is imported, or it would try to pull it.
  boot kubelet
  wait_for 60 run systemctl is-active containerd
  print_image busybox | run ctr -n k8s.io images import - >/dev/null
  unmask
  start_api
  run systemctl start kubelet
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
  cp -r --no-preserve=all "$HERE/namespace/." .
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
  ln -s ../containerd.service ../kubelet.service etc/systemd/system/multi-user.target.wants/
  # Mask the units that would change the kernel or the console, which the node shares with the host.
  for unit in systemd-{sysctl,binfmt,modules-load,udevd,udev-trigger,timesyncd,random-seed,pstore,logind,firstboot,repart}.service \
    systemd-udevd-{control,kernel}.socket systemd-journald-audit.socket proc-sys-fs-binfmt_misc.automount \
    sys-kernel-{debug,tracing,config}.mount getty.target console-getty.service; do
    ln -s /dev/null "etc/systemd/system/$unit"
  done
  cd / && umount "$r"
}
