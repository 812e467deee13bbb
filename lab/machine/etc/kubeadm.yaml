apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: 192.0.2.10}
nodeRegistration: {taints: [], ignorePreflightErrors: [NumCPU, SystemVerification]}
# This kernel has no IPv4 packet filter, so kube-proxy cannot run, and CoreDNS needs it.
skipPhases: [addon]
timeouts: {controlPlaneComponentHealthCheck: 8m}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v@KUBERNETES@
etcd: {local: {imageTag: "@ETCD@"}}
apiServer:
  extraArgs:
    - {name: audit-policy-file, value: /etc/audit-policy.yaml}
    - {name: audit-log-path, value: /audit/log}
    - {name: audit-log-maxsize, value: "0"}
  extraVolumes:
    - {name: audit-policy, hostPath: /etc/audit-policy.yaml, mountPath: /etc/audit-policy.yaml, readOnly: true, pathType: File}
    - {name: audit, hostPath: /audit, mountPath: /audit, pathType: Directory}
