# What the API server records of the node, for the tests and benchmarks that must not take a daemon's word.
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
  # With the answer, which is the pod as it was then.
  - level: RequestResponse
    verbs: [delete, create]
    resources: [{group: "", resources: [pods/eviction]}]
  - level: RequestResponse
    verbs: [delete]
    resources: [{group: "", resources: [pods]}]
  - level: Metadata
    userGroups: ["system:nodes", "system:serviceaccounts:relight-system"]
