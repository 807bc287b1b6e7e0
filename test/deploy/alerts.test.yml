# For `promtool test rules`: each alert fires for the server named "bad" and stays silent for "good".
rule_files: [../../deploy/prometheus/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="octavo",instance="good"}', values: 1x20 }
      - { series: 'up{job="octavo",instance="bad"}', values: 0x20 }
      - { series: 'process_start_time_seconds{job="octavo",instance="good"}', values: 1x10 2x9 }
      - { series: 'process_start_time_seconds{job="octavo",instance="bad"}', values: 1+60x20 }
      - { series: 'vllm:request_success_total{model_name="good",finished_reason="stop"}', values: 0+1000x20 }
      - { series: 'vllm:request_success_total{model_name="good",finished_reason="error"}', values: 0+1x20 }
      - { series: 'vllm:request_success_total{model_name="bad",finished_reason="stop"}', values: 0+1000x20 }
      - { series: 'vllm:request_success_total{model_name="bad",finished_reason="error"}', values: 0+50x20 }
      - { series: 'octavo:requests_refused_total{model_name="good",reason="draining"}', values: 0+9x20 }
      - { series: 'octavo:requests_refused_total{model_name="bad",reason="overloaded"}', values: 0+9x20 }
      - { series: 'vllm:time_to_first_token_seconds_bucket{model_name="good",le="1.0"}', values: 0+100x20 }
      - { series: 'vllm:time_to_first_token_seconds_bucket{model_name="good",le="+Inf"}', values: 0+100x20 }
      - { series: 'vllm:time_to_first_token_seconds_bucket{model_name="bad",le="1.0"}', values: 0+90x20 }
      - { series: 'vllm:time_to_first_token_seconds_bucket{model_name="bad",le="10.0"}', values: 0+100x20 }
      - { series: 'vllm:time_to_first_token_seconds_bucket{model_name="bad",le="+Inf"}', values: 0+100x20 }
      - { series: 'vllm:num_preemptions_total{model_name="good"}', values: 0+1x20 }
      - { series: 'vllm:num_preemptions_total{model_name="bad"}', values: 0+60x20 }
    promql_expr_test:
      - expr: count by (alertname, instance, model_name) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="OctavoDown",instance="bad"}', value: 1 }
          - { labels: '{alertname="OctavoRestarting",instance="bad"}', value: 1 }
          - { labels: '{alertname="OctavoRequestsFailing",model_name="bad"}', value: 1 }
          - { labels: '{alertname="OctavoOverloaded",model_name="bad"}', value: 1 }
          - { labels: '{alertname="OctavoSlowFirstToken",model_name="bad"}', value: 1 }
          - { labels: '{alertname="OctavoCacheTooSmall",model_name="bad"}', value: 1 }
