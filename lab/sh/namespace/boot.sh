# shellcheck shell=bash
# Boots the namespace node, which is systemd in a new set of namespaces, and runs commands on it.

# The node shares the host's clock, so none of its processes may be able to set it.
WITHOUT_SYS_TIME=(setpriv --bounding-set -sys_time --inh-caps -sys_time)

node_is_on() { alive node; }

# Until the node has called pivot_root, its root is the host's, and a command would act on the host's files.
has_pivoted() { alive node && [ -e "/proc/$(pid_of node)/root/.is-a-lab-node" ]; }

run() {
  has_pivoted || { say "the node is off"; return 1; }
  "${WITHOUT_SYS_TIME[@]}" nsenter -t "$(pid_of node)" -m -u -i -n -p -C -T -r -w \
    env -i PATH=/usr/sbin:/usr/bin HOME=/root "$@"
}

boot() { # MASKED-UNIT...
  [ "${1:-}" != --clock ] || die "this node shares the host's clock; use LAB_NODE=machine"
  ! node_is_on || die "the node is already on"
  remove_cgroups
  spawn power env LAB="$LAB" LAB_TOOLS="$TOOLS" "$SELF" _power "$@"
  wait_for 60 run systemctl is-active basic.target || { tail "$LAB/power.log" >&2; return 1; }
}

# Prints each cgroup hierarchy as "MOUNTPOINT OPTIONS PARENT". The node's cgroup goes under PARENT.
hierarchies() {
  local _ controllers path v2
  v2=$(findmnt -nfo TARGET -t cgroup2)
  while IFS=: read -r _ controllers path; do
    if [ -n "$controllers" ]; then
      echo "/sys/fs/cgroup/${controllers#name=} $controllers $path" # the caller's limits hold for the node
    elif [ "$v2" = /sys/fs/cgroup ]; then
      echo "$v2 v2 /" # in v2, a cgroup that has processes cannot pass controllers on, unless it is the root
    else
      echo "$v2 v2 $path"
    fi
  done </proc/self/cgroup
}

enter_namespaces() { # MASKED-UNIT...
  # The time namespace makes the node's uptime, and so its boot time, start now.
  exec unshare --mount --uts --ipc --pid --time --boottime "-$(cut -d. -f1 /proc/uptime)" \
    --fork --kill-child "$SELF" _cgroups "$@"
}

# Moves the node's PID 1, and not its parent, into the node's cgroups. systemd could not move the parent out of the top
# cgroup, and a v2 cgroup that holds a process cannot pass controllers on to the kubelet's.
enter_cgroups() { # MASKED-UNIT...
  local mount options parent file controller
  while read -r mount options parent; do
    parent=$mount${parent%/}
    if [ "$parent" = /sys/fs/cgroup ]; then
      for controller in $(<"$parent/cgroup.controllers"); do
        echo "+$controller" >"$parent/cgroup.subtree_control" || true
      done
    fi
    echo "$parent/$NS" >>"$LAB/cgroups"
    mkdir -p "$parent/$NS"
    if [ "$options" = cpuset ]; then
      for file in cpuset.cpus cpuset.mems; do cat "$parent/$file" >"$parent/$NS/$file"; done
    fi
    echo $$ >"$parent/$NS/cgroup.procs"
  done <<<"$(hierarchies)"
  exec "${WITHOUT_SYS_TIME[@]}" unshare --cgroup "$SELF" _init "$@"
}

remove_cgroups() {
  local dir
  [ -f "$LAB/cgroups" ] || return 0
  while read -r dir; do
    [ ! -d "$dir" ] || find "$dir" -depth -type d -exec rmdir {} + || return
  done <"$LAB/cgroups"
  rm "$LAB/cgroups"
}

mount_dev() { # ROOT
  local name
  mount -t tmpfs -o mode=755 dev "$1/dev"
  for name in null zero full random urandom tty kmsg fuse loop-control kvm net; do
    [ ! -e "/dev/$name" ] || cp -a "/dev/$name" "$1/dev/"
  done
  for name in {0..255}; do mknod -m 600 "$1/dev/loop$name" b 7 "$name"; done # as devtmpfs would, on demand
  mkdir "$1"/dev/{pts,shm}
  mount -t devpts -o newinstance,ptmxmode=666 devpts "$1/dev/pts"
  ln -s pts/ptmx "$1/dev/ptmx"
}

mount_sys() { # ROOT
  local mount options _
  mount -t sysfs sys "$1/sys"
  mount -t tmpfs -o mode=755 cgroup "$1/sys/fs/cgroup"
  while read -r mount options _; do
    mkdir -p "$1$mount"
    case $options in
      # Use the host's options, because mounting v2 again with others would change them for the host too.
      v2) mount -t cgroup2 -o "$(findmnt -nfo FS-OPTIONS -t cgroup2)" cgroup2 "$1$mount" ;;
      name=*) mount -t cgroup -o "none,$options" cgroup "$1$mount" ;;
      *) mount -t cgroup -o "$options" cgroup "$1$mount" ;;
    esac
  done <<<"$(hierarchies)"
}

mount_proc() { # ROOT
  local name
  mount -t proc proc "$1/proc"
  # systemd and the kubelet write these host-wide settings: give them private copies, and a new boot ID.
  for name in fs/file-max fs/nr_open vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \
    kernel/keys/root_maxkeys kernel/keys/root_maxbytes kernel/random/boot_id; do
    [ -e "/proc/sys/$name" ] || continue
    cat "/proc/sys/${name/boot_id/uuid}" >"$1/run/.${name//\//-}"
    mount --bind "$1/run/.${name//\//-}" "$1/proc/sys/$name"
  done
}

# Runs as the node's PID 1: mounts its filesystems, and then becomes systemd.
init() { # MASKED-UNIT...
  local r=$LAB/root pid unit _
  umask 022
  read -r pid _ </proc/self/stat # /proc is still the host's, so this is the pid that the host sees
  echo "$pid" >"$LAB/node.pid"
  mount -o loop "$LAB/disk.img" "$r"
  mount -t overlay usr -o "lowerdir=$TOOLS/containerd-$CONTAINERD/usr:$TOOLS/debian/usr:/usr,upperdir=$r/.usr/upper,workdir=$r/.usr/work" "$r/usr"
  mount --bind -o ro "$BIN" "$r/opt/kubernetes"
  mount -t tmpfs -o mode=755 run "$r/run"
  mount_dev "$r"
  mount_sys "$r"
  mount_proc "$r"
  # Of the folders under /run, only this one overrides a unit in /etc.
  mkdir -p "$r/run/systemd/system.control"
  for unit; do ln -s /dev/null "$r/run/systemd/system.control/$unit.service"; done
  hostname "$NODE"
  cd "$r" || return
  pivot_root . .
  umount -l .
  cd /
  mount --make-rshared /
  exec env -i container=lab /usr/lib/systemd/systemd --unit=multi-user.target
}
