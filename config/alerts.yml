# Alert rules for Prometheus. The thresholds are a start; docs/monitoring.md explains each metric.
groups:
  - name: relay
    rules:
      - alert: RelayDown
        expr: up{job="relay"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot reach the relay.

      - alert: RelayStoreDown
        expr: relay_store_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The queue cannot be read or written, so new mail is refused. The log says why.

      - alert: RelayDiskNearlyFull
        expr: relay_disk_free_bytes < 4 * relay_disk_reserve_bytes
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The disk is close to limits.min_free_disk, below which new mail is refused.

      - alert: RelayNeedsAPerson
        expr: sum without (outcome) (increase(relay_recipients_total{cause=~"account|local"}[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: A route's account, a secret or a key is stopping mail. Run `relay doctor`.

      - alert: RelayNothingDelivered
        expr: |
          sum without (outcome, cause) (increase(relay_recipients_total{outcome="accepted"}[15m])) > 10
          and sum without (outcome, cause) (increase(relay_recipients_total{outcome="delivered"}[15m])) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Mail comes in and none goes out. Run `relay status`.

      - alert: RelayUrgentMailIsSlow
        expr: histogram_quantile(0.9, rate(relay_delivery_seconds_bucket{class="urgent"}[15m])) > 60
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than a tenth of urgent mail takes over a minute.

      - alert: RelayManyFailures
        expr: |
          sum without (outcome, cause) (increase(relay_recipients_total{outcome=~"failed|bounced"}[1h]))
          > 10 + 0.05 * sum without (outcome, cause) (increase(relay_recipients_total{outcome="accepted"}[1h]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of recipients fail. Run `relay queue list --state failed --group-by cause`.

      # Amazon SES reviews an account at these two rates. Gmail asks for fewer complaints than 0.1% too.
      - alert: RelayBounceRateHigh
        expr: |
          sum by (job, route, source) (increase(relay_routed_total{outcome=~"failed|bounced"}[6h]))
          / (sum by (job, route, source) (increase(relay_routed_total{outcome=~"delivered|failed"}[6h])) >= 200)
          >= 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: 5% or more of the mail by one route and address bounces. Run `relay report --since 1d --by user,cause`.

      - alert: RelayComplaintRateHigh
        expr: |
          sum by (job, route, source) (increase(relay_routed_total{outcome="complained"}[1d]))
          / (sum by (job, route, source) (increase(relay_routed_total{outcome="delivered"}[1d])) >= 1000)
          >= 0.001
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: 0.1% or more of the mail by one route and address draws a complaint. Run `relay report --since 2d --by user,tag`.

      - alert: RelayBlocked
        expr: sum without (outcome) (increase(relay_recipients_total{cause=~"reputation|sender_auth"}[30m])) > 2
        labels: {severity: warning}
        annotations:
          summary: Receivers object to our address or our sender records. Run `relay destinations list`.

      - alert: RelaySitePaused
        expr: relay_destinations_paused{scope=~"site|sender"} > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A provider or route has refused mail for half an hour. Run `relay destinations list`.

      - alert: RelayQueueNotDraining
        expr: min_over_time(relay_queue_recipients[1h]) > 1000 and relay_queue_oldest_seconds > 3600
        labels: {severity: warning}
        annotations:
          summary: Much mail has waited for an hour. Run `relay queue list --group-by domain`.

      - alert: RelayWebhookBehind
        expr: relay_webhook_lag_seconds > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.url }} is not getting its events. `relay status` has its last error."

      - alert: RelaySlowCommits
        expr: histogram_quantile(0.9, rate(relay_commit_seconds_bucket[10m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The store is slow, and clients wait for it.
