apiVersion: v1
kind: ServiceAccount
metadata:
  name: csi-node-NODE
  namespace: relight-system
automountServiceAccountToken: false
---
# This kind of token does not expire, so a node that was off for a year still has its credential.
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: csi-node-NODE
  namespace: relight-system
  annotations:
    kubernetes.io/service-account.name: csi-node-NODE
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: relight-csi-node-NODE
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: relight-csi-node
subjects:
  - kind: ServiceAccount
    name: csi-node-NODE
    namespace: relight-system
---
# The daemon keeps a count here, which only a restore of etcd takes back.
apiVersion: v1
kind: ConfigMap
metadata:
  name: csi-node-NODE
  namespace: relight-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: csi-node-NODE
  namespace: relight-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [csi-node-NODE]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: csi-node-NODE
  namespace: relight-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: csi-node-NODE
subjects:
  - kind: ServiceAccount
    name: csi-node-NODE
    namespace: relight-system
---
# The Node owns its CSIStorageCapacity objects, so the driver has to know its UID.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: relight-csi-own-node-NODE
rules:
  - apiGroups: [""]
    resources: [nodes]
    resourceNames: ["NODE"]
    verbs: [get]
  # For the daemon's condition. The policy relight-csi-nodes allows no other change.
  - apiGroups: [""]
    resources: [nodes/status]
    resourceNames: ["NODE"]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: relight-csi-own-node-NODE
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: relight-csi-own-node-NODE
subjects:
  - kind: ServiceAccount
    name: csi-node-NODE
    namespace: relight-system
