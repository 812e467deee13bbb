# shellcheck shell=bash
# Making the cluster, and making sure that it goes.

node_is_ready() {
  kubectl wait --for=condition=Ready "node/$NODE" --timeout=0s && kubectl get serviceaccount default
}

up() {
  [ ! -e "$LAB" ] || die "$LAB exists; run 'lab/lab down' first"
  tools
  mkdir -m 700 "$LAB"
  echo "${LAB_SESSION:-by hand}" >"$LAB/.is-a-lab"
  trap 'exit 1' INT TERM HUP
  trap down EXIT
  control_plane
  LAB=$LAB unshare --mount "$SELF" _make-disk
  boot
  wait_for 120 node_is_ready || { run journalctl -n 20 -u kubelet -u containerd >&2; return 1; }
  run sync -f /
  trap - EXIT
}

# The namespace is the lab's own, so whatever is in it was started by the lab.
network_is_empty() {
  local pids
  mapfile -t pids < <(ip netns pids "$NS" 2>/dev/null)
  ((${#pids[@]} == 0)) || { kill -9 "${pids[@]}"; return 1; }
}

down() { # goes on past a step that fails
  trap '' INT TERM HUP
  [ -e "$LAB" ] || return 0
  # Its files name processes to kill, so they must be root's own.
  [[ -O $LAB && -e $LAB/.is-a-lab ]] || rmdir "$LAB" 2>/dev/null || die "$LAB was not made by 'lab up'"
  cut_power || true
  wait_for 30 network_is_empty || true
  wait_for 30 remove_cgroups || true
  ip netns delete "$NS" 2>/dev/null || true
  rm -rf --one-file-system "$LAB"
}

down_if_sessions() { if grep -qsx session "$LAB/.is-a-lab"; then down; fi; }
group_is_gone() { ! pgrep -g "$1" -r D,R,S,T; }

end_session() { # PROCESS-GROUP
  trap '' INT TERM HUP
  kill -TERM -- "-$1" 2>/dev/null || true
  wait_for 90 group_is_gone "$1" || kill -KILL -- "-$1" 2>/dev/null || true
  down_if_sessions
}

session() { # COMMAND...
  tools
  exec 9>"/run/$NS.lock"
  flock -n 9 || { say "waiting for another session on $LAB to end"; flock 9; }
  (down_if_sessions) # one that was killed outright could not clean up
  [ ! -e "$LAB" ] || die "$LAB is in use; run 'lab/lab down' first, or set LAB to another folder"
  trap 'exit 130' INT TERM HUP
  # In a process group of its own, so that all of it has stopped before the cluster is taken down.
  LAB_SESSION=session setsid "$@" 9>&- &
  # shellcheck disable=SC2064 # the pid is known now
  trap "end_session $!" EXIT
  wait $!
}
