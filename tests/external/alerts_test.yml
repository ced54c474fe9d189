rule_files:
  - ../../examples/production/alerts.yml

tests:
  - interval: 1m
    input_series:
      - { series: 'ratelimit_requests_total{policy="login",result="admitted"}', values: 0+75x30 }
      - { series: 'ratelimit_requests_total{policy="login",result="refused"}', values: 0+25x30 }
      - { series: 'ratelimit_requests_total{policy="api",result="admitted"}', values: 0+45x30 }
      - { series: 'ratelimit_requests_total{policy="api",result="would_refuse"}', values: 0+50x30 }
      - { series: 'ratelimit_requests_total{policy="api",result="refused"}', values: 0+5x30 }
      - { series: 'ratelimit_store_available{instance="a"}', values: 1 0 1 1 0 0 0 0 }
    alert_rule_test:
      - { eval_time: 8m, alertname: ManyRequestsRefused, exp_alerts: [] }
      - eval_time: 20m
        alertname: ManyRequestsRefused
        exp_alerts:
          - exp_labels: { policy: login, severity: warning }
            exp_annotations: { summary: The policy login answers 25% of its requests with 429 }
      - { eval_time: 3m, alertname: RateLimitStoreUnavailable, exp_alerts: [] }
      - eval_time: 7m
        alertname: RateLimitStoreUnavailable
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations: { summary: "a cannot use Redis, so its limits are not shared" }
