groups:
  - name: octavo
    rules:
      - alert: OctavoDown
        expr: up{job=~".*octavo.*"} == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      # A dead rank ends the process, often between two scrapes, so restarts are the reliable sign.
      - alert: OctavoRestarting
        expr: changes(process_start_time_seconds{job=~".*octavo.*"}[30m]) >= 3
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} keeps restarting. Its log names the rank that failed."

      - alert: OctavoRequestsFailing
        expr: |
          sum by (model_name) (rate(vllm:request_success_total{finished_reason="error"}[5m]))
            / sum by (model_name) (rate(vllm:request_success_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Over 1% of the generations of {{ $labels.model_name }} end in an error."

      - alert: OctavoOverloaded
        expr: sum by (model_name) (rate(octavo:requests_refused_total{reason="overloaded"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The queue of {{ $labels.model_name }} is full, and clients get 503. Add replicas."

      - alert: OctavoSlowFirstToken
        expr: |
          histogram_quantile(0.99, sum by (model_name, le) (rate(vllm:time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One request in a hundred to {{ $labels.model_name }} waits over 5 s for its first token."

      - alert: OctavoCacheTooSmall
        expr: sum by (model_name) (rate(vllm:num_preemptions_total[5m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model_name }} recomputes work for want of KV cache. Lower --max-num-seqs or add memory."
