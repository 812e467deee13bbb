# shellcheck shell=bash
# Starting, finding and entering the lab's processes.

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
pid_of() { cat "$LAB/$1.pid" 2>/dev/null; }

# A recorded pid counts only while it still sits in this cluster's network namespace.
alive() { [ "/proc/$(pid_of "$1" || echo none)/ns/net" -ef "/run/netns/$NS" ]; }
dead() { ! alive "$1"; }

spawn() { # NAME COMMAND...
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

# Until the node has pivoted, its root is this machine's, and a command would run here.
has_pivoted() { alive node && [ -e "/proc/$(pid_of node)/root/.is-a-lab-node" ]; }

run() {
  has_pivoted || { say "the node is off"; return 1; }
  nsenter -t "$(pid_of node)" -m -u -i -n -p -C -T -r -w env -i PATH=/usr/sbin:/usr/bin HOME=/root "$@"
}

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
