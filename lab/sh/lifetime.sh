# shellcheck shell=bash
# Creates and removes the cluster. A session removes it however its command ends.

# Checks the boot ID too, because a new machine's API server still shows the Node as Ready from when its disk was built.
node_is_ready() {
  [ "$(kubectl get "node/$NODE" -o 'jsonpath={.status.nodeInfo.bootID}')" = "$(run cat /proc/sys/kernel/random/boot_id)" ] &&
    kubectl wait --for=condition=Ready "node/$NODE" --timeout=0s && kubectl get serviceaccount default
}

# Creates the cluster's folder and network. They are removed again if this process exits before 'trap - EXIT'.
begin_cluster() {
  [ ! -e "$LAB" ] || die "$LAB exists; run 'lab/lab down' first"
  mkdir -m 700 "$LAB"
  # A cut happens above the host's files, so it loses the same writes wherever they lie.
  [ -z "${LAB_IN_MEMORY:-}" ] || mount -t tmpfs -o mode=700 "$NS" "$LAB"
  echo "${LAB_SESSION:-by hand}" >"$LAB/.is-a-lab"
  echo "$KIND" >"$LAB/kind"
  echo "$CONTAINERD" >"$LAB/containerd"
  # Sync the markers, so that the next session recognises the folder even if this host crashes.
  sync "$LAB"/{.is-a-lab,kind,containerd,}
  trap 'exit 1' INT TERM HUP
  trap down EXIT
  mkdir "$LAB"/{root,audit}
  ip netns add "$NS"
  in_net ip link set lo up
}

up() {
  tools
  begin_cluster
  create
  wait_for 300 node_is_ready || { run journalctl -n 20 -u kubelet -u containerd >&2; return 1; }
  run sync -f /
  trap - EXIT
}

down() { # continues even if a step fails
  trap '' INT TERM HUP
  [ -e "$LAB" ] || return 0
  # The folder's files name processes to kill, so only trust a folder that root owns and the lab has marked.
  [[ -O $LAB && -e $LAB/.is-a-lab ]] || rmdir "$LAB" 2>/dev/null || die "$LAB was not made by 'lab up'"
  cut_power || true
  wait_for 30 network_is_empty || true
  [ ! -e "$LAB/cgroups" ] || wait_for 30 remove_cgroups || true
  ip netns delete "$NS" 2>/dev/null || true
  [ "$(findmnt -nfo SOURCE -M "$LAB")" != "$NS" ] || umount -l "$LAB"
  rm -rf --one-file-system "$LAB"
}

down_if_made_by_session() { if grep -qsx session "$LAB/.is-a-lab"; then down; fi; }
group_is_gone() { ! pgrep -g "$1" -r D,R,S,T; }

end_session() { # PROCESS-GROUP
  trap '' INT TERM HUP
  kill -TERM -- "-$1" 2>/dev/null || true
  wait_for 90 group_is_gone "$1" || kill -KILL -- "-$1" 2>/dev/null || true
  down_if_made_by_session
}

session() { # COMMAND...
  exec 9>"/run/$NS.lock"
  flock -n 9 || { say "waiting for another session on $LAB to end"; flock 9; }
  (down_if_made_by_session) # an earlier session may have been killed before it could clean up
  rmdir "$LAB" 2>/dev/null || true # a cluster in memory leaves an empty folder when this host restarts
  [ ! -e "$LAB" ] || die "$LAB is in use; run 'lab/lab down' first, or set LAB to another folder"
  trap 'exit 130' INT TERM HUP
  # The command gets its own process group, so that all of it can be stopped before the cluster is removed.
  LAB_SESSION=session setsid "$@" 9>&- &
  # shellcheck disable=SC2064 # the pid is known now
  trap "end_session $!" EXIT
  wait $!
}
