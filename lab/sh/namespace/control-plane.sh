# shellcheck shell=bash
# Sets up the namespace node's network, certificates and control plane. The control plane runs beside the node, so a
# power cut does not reach it.

NODE_IP=10.88.0.1

certificate() { # NAME SUBJECT
  quietly openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 -subj "$2" \
    -CA "$LAB/ca.crt" -CAkey "$LAB/ca.key" -keyout "$LAB/$1.key" -out "$LAB/$1.crt" \
    -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth \
    -addext "subjectAltName=IP:127.0.0.1,IP:$NODE_IP"
  kubeconfig "$1"
}

kubeconfig() { # NAME
  cat >"$LAB/$1.conf" <<CONF
apiVersion: v1
kind: Config
clusters: [{name: lab, cluster: {server: "https://127.0.0.1:6443", certificate-authority-data: $(base64 -w0 "$LAB/ca.crt")}}]
users: [{name: $1, user: {client-certificate-data: $(base64 -w0 "$LAB/$1.crt"), client-key-data: $(base64 -w0 "$LAB/$1.key")}}]
contexts: [{name: lab, context: {cluster: lab, user: $1}}]
current-context: lab
CONF
}

# Signing a request that has no extensions gives an X.509 version 1 certificate, like those of MicroK8s.
print_v1_kubeconfig() {
  quietly openssl req -newkey rsa:2048 -nodes -subj /O=system:masters/CN=v1 -keyout "$LAB/v1.key" -out "$LAB/v1.csr"
  quietly openssl x509 -req -in "$LAB/v1.csr" -CA "$LAB/ca.crt" -CAkey "$LAB/ca.key" -days 30 -out "$LAB/v1.crt"
  [[ $(openssl x509 -noout -text -in "$LAB/v1.crt") == *'Version: 1 '* ]] || die "this openssl makes no version 1 certificates"
  kubeconfig v1
  cat "$LAB/v1.conf"
}

start_etcd() {
  spawn etcd "$TOOLS/debian/usr/bin/etcd" --data-dir "$LAB/etcd" --listen-client-urls http://127.0.0.1:2379 \
    --advertise-client-urls http://127.0.0.1:2379 --listen-peer-urls http://127.0.0.1:2380
}

# etcd is paused during the copy, so that the copy is consistent.
save_etcd() {
  alive etcd || die "etcd is not running"
  rm -rf "$LAB/etcd.saved"
  kill -STOP "$(pid_of etcd)"
  trap 'kill -CONT "$(pid_of etcd)"' EXIT
  cp -a "$LAB/etcd" "$LAB/etcd.saved"
}

restore_etcd() {
  [ -d "$LAB/etcd.saved" ] || die "there is no copy; run 'lab/lab etcd save' first"
  stop_api
  stop etcd
  rm -rf "$LAB/etcd"
  cp -a "$LAB/etcd.saved" "$LAB/etcd"
  start_etcd
  start_api
}

spawn_api() {
  alive api || spawn api "$BIN/kube-apiserver" --etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 \
    --advertise-address="$NODE_IP" --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/16 \
    --tls-cert-file="$LAB/admin.crt" --tls-private-key-file="$LAB/admin.key" --client-ca-file="$LAB/ca.crt" \
    --kubelet-client-certificate="$LAB/admin.crt" --kubelet-client-key="$LAB/admin.key" \
    --kubelet-preferred-address-types=InternalIP --service-account-issuer=https://127.0.0.1:6443 \
    --service-account-key-file="$LAB/ca.key" --service-account-signing-key-file="$LAB/ca.key" \
    --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction --allow-privileged \
    --audit-policy-file="$HERE/audit-policy.yaml" --audit-log-path="$LAB/audit/log" --audit-log-maxsize=0
}

start_api() {
  spawn_api
  wait_for 90 kubectl get --raw /readyz || { tail "$LAB/api.log" >&2; return 1; }
  local common=(--kubeconfig "$LAB/admin.conf" --leader-elect=false --secure-port=0)
  alive controllers || spawn controllers "$BIN/kube-controller-manager" "${common[@]}" --root-ca-file="$LAB/ca.crt" \
    --service-account-private-key-file="$LAB/ca.key" --flex-volume-plugin-dir="$LAB/flex" --pvclaimbinder-sync-period=1s
  alive scheduler || spawn scheduler "$BIN/kube-scheduler" "${common[@]}"
}

# Also stops the controller manager and the scheduler, which in a real cluster exit when they cannot renew their lease.
# Left running, they would back off for up to a minute.
stop_api() {
  stop api
  stop controllers
  stop scheduler
}

# It does not wait for the API server, so that the node can boot meanwhile. 'start_api' does the rest.
begin_control_plane() {
  in_net ip link add cni0 type bridge
  in_net ip address add "$NODE_IP/16" dev cni0
  in_net ip link set cni0 up
  quietly openssl req -x509 -newkey rsa:2048 -nodes -days 30 -subj /CN=lab -keyout "$LAB/ca.key" -out "$LAB/ca.crt"
  certificate admin /O=system:masters/CN=admin
  certificate kubelet "/O=system:nodes/CN=system:node:$NODE"
  start_etcd
  spawn_api
}
