# shellcheck shell=bash
# Creates the machine: Debian 14 on user-mode Linux, set up by 'kubeadm init'. Its disk is built once and kept with the
# tools, and each cluster starts from a copy.

PACKAGES=busybox-static,ca-certificates,containerd,containernetworking-plugins,curl,dbus,e2fsprogs,etcd-client,etcd-server
PACKAGES+=,iproute2,iptables,kmod,openssh-server,procps,python3-grpcio,runc,systemd,systemd-sysv,udev,user-mode-linux,xfsprogs
BUILT=$TOOLS/relight-machine # the kernel, the disk, and the keys to both the machine and its cluster

# Prints a checksum of the files that the machine is built from. It is rebuilt when they change.
recipe() {
  (cd "$HERE" && find machine sh/machine/create.sh sh/images.sh audit-policy.yaml -type f | sort | xargs cat | cksum)
}

node_tools() {
  [ "$(uname -m)" = x86_64 ] || die "the machine is user-mode Linux, which runs on x86-64 alone"
  [ -c /dev/net/tun ] || die "the machine needs /dev/net/tun; run 'modprobe tun', or use a VM or a privileged container"
  apt_install openssh-client patchelf
  SYSTEM=$TOOLS/system-$(cksum <<<"$PACKAGES" | cut -d' ' -f1) # the root folder that the machine is built from
  bootstrap "$SYSTEM" --variant=minbase --include="$PACKAGES"
  # Also rebuild it after 300 days, because kubeadm's certificates expire after a year.
  [[ $(cat "$BUILT/recipe" 2>/dev/null) = "$(recipe)" && -z $(find "$BUILT/recipe" -mtime +300) ]] || (build)
}

create() {
  add_network
  cp "$BUILT"/{admin.conf,key} "$LAB/"
  copy_disk "$BUILT/disk.img" "$LAB/disk.img"
  boot
}

# Connects the machine to the lab's network namespace, which has no route out.
add_network() {
  in_net ip tuntap add tap0 mode tap
  in_net ip address add 192.0.2.1/24 dev tap0
  in_net ip link set tap0 up
}

build() {
  say "building the machine in $BUILT"
  umask 022
  begin_cluster
  rm -rf "$BUILT"
  mkdir -m 700 "$BUILT"
  make_kernel
  make_disk
  add_network
  boot kubelet
  wait_for 60 run systemctl is-active containerd
  import_images
  unmask
  quietly run kubeadm init --config /etc/kubeadm.yaml --skip-token-print
  run cat /etc/kubernetes/admin.conf >"$LAB/admin.conf"
  wait_for 300 node_is_ready
  # Kill the API server first. In a shutdown it would wait a minute for etcd, which stops at the same time.
  run sh -c 'systemctl stop kubelet; pkill -KILL kube-apiserver; systemctl poweroff' || true
  wait_for 120 dead node
  mv "$LAB"/{disk.img,admin.conf,key} "$BUILT/"
  sync -f "$BUILT"
  recipe >"$BUILT/recipe"
}

# The kernel runs as a program of this host, but needs Debian 14's C library.
make_kernel() {
  cp "$SYSTEM"/usr/lib/x86_64-linux-gnu/{libc.so.6,ld-linux-x86-64.so.2} "$BUILT/"
  cp "$SYSTEM/usr/bin/linux.uml" "$BUILT/linux"
  patchelf --set-interpreter "$BUILT/ld-linux-x86-64.so.2" --set-rpath "$BUILT" "$BUILT/linux"
}

etcd_tag() { chroot "$SYSTEM" etcd --version | awk '/^etcd Version/ {print $3 "-0"}'; }

make_disk() {
  local r=$LAB/system program
  cp -a "$SYSTEM" "$r"
  rm -f "$r"/{etc/resolv.conf,root/.bashrc}
  cp -r --preserve=mode "$HERE/machine/." "$r/"
  mkdir -p "$r"/{audit,opt/kubernetes,root/.ssh,usr/lib/modules,var/log/journal}
  mv "$r"/usr/lib/uml/modules/* "$r/usr/lib/modules/"
  for program in kubeadm kubectl kubelet; do
    cp "$BIN/$program" "$r/usr/bin/"
    ln -s "/usr/bin/$program" "$r/opt/kubernetes/"
  done
  cp "$HERE/audit-policy.yaml" "$r/etc/"
  sed -i "s/@KUBERNETES@/$KUBERNETES/; s/@ETCD@/$(etcd_tag)/" "$r/etc/kubeadm.yaml"
  echo "$NS" >"$r/.is-a-lab-node"
  echo "$NODE" >"$r/etc/hostname"
  echo "127.0.0.1 localhost $NODE" >"$r/etc/hosts"
  tr -d - </proc/sys/kernel/random/uuid >"$r/etc/machine-id"
  : >"$r/etc/resolv.conf"
  ssh-keygen -q -t ed25519 -N '' -C lab -f "$LAB/key"
  cp "$LAB/key.pub" "$r/root/.ssh/authorized_keys"
  systemctl -q --root "$r" enable containerd kubelet ssh
  systemctl -q --root "$r" mask etcd.service getty@.service serial-getty@.service apt-daily{,-upgrade}.timer
  quietly mke2fs -t ext4 -E lazy_itable_init=0,lazy_journal_init=0 -d "$r" "$LAB/disk.img" 12G
  rm -r "$r"
}

import_image() { run ctr -n k8s.io images import - >/dev/null; }

# The control plane's images get the names that kubeadm and containerd expect.
import_images() {
  local dir=$LAB/layer repository name
  repository=$("$BIN/kubeadm" config print init-defaults | awk '/^imageRepository:/ {print $2}')
  for name in kube-apiserver kube-controller-manager kube-scheduler; do
    install -Dt "$dir/usr/local/bin" "$BIN/$name"
    # These programs need no libraries, but their ELF headers still name the dynamic loader.
    install -Dt "$dir/lib64" "$BUILT/ld-linux-x86-64.so.2"
    pack_image "$dir" "[\"$name\"]" "$repository/$name:v$KUBERNETES" | import_image
  done
  install -Dt "$dir/usr/local/bin" "$SYSTEM"/usr/bin/{etcd,etcdctl,etcdutl}
  add_libraries "$dir" "$SYSTEM" /usr/bin/etcd
  pack_image "$dir" '["etcd"]' "$repository/etcd:$(etcd_tag)" | import_image
  add_busybox "$dir"
  pack_image "$dir" "$IDLE" "$(chroot "$SYSTEM" containerd config default | awk -F"'" '/ sandbox = / {print $2}')" \
    "$("$BIN/kubeadm" config images list --kubernetes-version "v$KUBERNETES" 2>/dev/null | grep pause)" | import_image
  print_image busybox | import_image
}
