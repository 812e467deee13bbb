# shellcheck shell=bash
# Starts, finds and stops the lab's processes.

say() { echo "lab: $*" >&2; }
die() { say "$@"; exit 1; }

wait_for() { # SECONDS COMMAND...
  local end=$((SECONDS + $1))
  shift
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < end)) || { say "timed out waiting for: $*"; return 1; }
    sleep 0.1
  done
}

in_net() { nsenter --net="/run/netns/$NS" "$@"; }
export GOGC=800 # kubectl otherwise spends a third of its short life collecting garbage
KUBECTL=(nsenter --net="/run/netns/$NS" "$TOOLS/kubernetes/bin/kubectl" --kubeconfig "$LAB/admin.conf" --cache-dir "$LAB/cache")
kubectl() { "${KUBECTL[@]}" "$@"; }

pid_of() {
  local pid
  read -r pid 2>/dev/null <"$LAB/$1.pid" && echo "$pid"
}

# A pid can be reused, so a recorded one counts only while its process is in this cluster's network namespace.
alive() { [ "/proc/$(pid_of "$1" || echo none)/ns/net" -ef "/run/netns/$NS" ]; }
dead() { ! alive "$1"; }

spawn() { # NAME [VARIABLE=VALUE...] COMMAND...
  local name=$1
  shift
  setsid nsenter --net="/run/netns/$NS" env -i --default-signal PATH="$PATH" "$@" >>"$LAB/$name.log" 2>&1 </dev/null &
  echo $! >"$LAB/$name.pid"
}

stop() { # NAME
  if alive "$1"; then
    kill -9 "$(pid_of "$1")" 2>/dev/null || true
    wait_for 30 dead "$1"
  fi
  rm -f "$LAB/$1.pid"
}

# Kills the processes in the lab's network namespace, and succeeds if there were none. Only the lab starts processes
# there.
network_is_empty() {
  local pids
  mapfile -t pids < <(ip netns pids "$NS" 2>/dev/null)
  ((${#pids[@]} == 0)) || { kill -9 "${pids[@]}"; return 1; }
}

# The machine runs on the last processor that this script may use.
machines_processor() { taskset -cp $$ | grep -o '[0-9]*$'; }

# The machine hands its processor from one host process to another at each system call, and any other work there delays
# each of those. So this moves the script, and what it starts, to the other processors, if the host has any.
avoid_machines_processor() { taskset -cp "0-$(($(machines_processor) - 1))" $$ >/dev/null 2>&1 || true; }
