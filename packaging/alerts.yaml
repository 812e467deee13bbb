# Example alert rules for Prometheus. They expect Relight's daemons in a scrape job named "relight".
# A node that has not joined its cluster yet sets off the second and the third.
groups:
  - name: relight
    rules:
      - alert: RelightDown
        expr: up{job="relight"} == 0
        for: 10m
        annotations:
          summary: "{{ $labels.instance }} does not answer; see systemctl status there."
      - alert: RelightNeedsAttention
        expr: relight_problems > 0
        for: 15m
        annotations:
          summary: "Run `{{ $labels.daemon }} status` on {{ $labels.instance }}."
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
