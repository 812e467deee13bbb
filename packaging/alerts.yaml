# Example alert rules for Prometheus. monitoring.md describes them.
groups:
  # This needs only kube-state-metrics. That does not export a condition's heartbeat, so the rule
  # does not notice a daemon that has stopped. RelightDown does.
  - name: relight-nodes
    rules:
      - alert: RelightNodeNeedsAttention
        expr: kube_node_status_condition{condition=~"Relight.+Problem", status="true"} == 1
        for: 5m
        annotations:
          summary: "Run `kubectl describe node {{ $labels.node }}`: {{ $labels.condition }} says what to do."
  # These need the daemons' own metrics, in a scrape job named "relight". A node that has not joined
  # its cluster yet sets off RelightNeedsAttention and RelightHasNoFullPass.
  - name: relight
    rules:
      - alert: RelightDown
        expr: up{job="relight"} == 0
        for: 10m
        annotations:
          summary: "{{ $labels.instance }} does not answer. Run `relight status` there."
      - alert: RelightNeedsAttention
        expr: sum without (severity) (relight_open_problems{severity="error"}) > 0
        for: 15m
        annotations:
          summary: "{{ $labels.code }}: run `{{ $labels.daemon }} status` on {{ $labels.instance }}."
      - alert: RelightHasNoFullPass
        expr: time() - relight_last_success_timestamp_seconds > 900
        for: 15m
        annotations:
          summary: "{{ $labels.daemon }} on {{ $labels.instance }} cannot see all that it needs to."
      - alert: RelightPoolNearlyFull
        expr: relight_pool_available_bytes / relight_pool_size_bytes < 0.05
        for: 30m
        annotations:
          summary: "{{ $labels.instance }} has little room for new volumes."
      - alert: RelightQuarantineHoldsData
        expr: relight_quarantine_items > 0
        annotations:
          summary: "Run `orphan-reaper quarantine list` on {{ $labels.instance }}: it may hold an only copy."
