groups:
  - name: ratelimit
    rules:
      - alert: ManyRequestsRefused
        expr: |
          sum by (policy) (rate(ratelimit_requests_total{result="refused"}[5m]))
            / sum by (policy) (rate(ratelimit_requests_total[5m])) > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The policy {{ $labels.policy }} answers {{ $value | humanizePercentage }} of its requests with 429"

      - alert: RateLimitStoreUnavailable
        expr: ratelimit_store_available == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot use Redis, so its limits are not shared"
