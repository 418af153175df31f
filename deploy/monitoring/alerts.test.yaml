# Unit tests for the rules: promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a healthy model raises nothing
    interval: 1m
    input_series:
      - {series: 'openvino_refusals_total{model="m", reason="internal"}', values: 0x30}
      - {series: 'openvino_refusals_total{model="m", reason="queue_full"}', values: 0x30}
      - {series: 'openvino_refusals_total{model="m", reason="invalid"}', values: 0+5x30}
      - {series: 'openvino_restarts_total{model="m"}', values: 0x30}
      - {series: 'openvino_reloads_total{model="m", outcome="failed"}', values: 0x30}
      - {series: 'openvino_reloads_total{model="m", outcome="added"}', values: 1x30}
      - {series: 'openvino_queue_seconds_bucket{model="m", le="0.5"}', values: 0+9x30}
      - {series: 'openvino_queue_seconds_bucket{model="m", le="+Inf"}', values: 0+9x30}
      - {series: 'openvino_model_provider{model="m", provider="CPUExecutionProvider"}', values: 0x30}
      # A generator that its load found faster on the CPU provider.
      - {series: 'openvino_model_provider{model="g", provider="CPUExecutionProvider"}', values: 1x30}
      - {series: 'openvino_fallbacks_total{model="g", scope="model"}', values: 0x30}
      - {series: 'openvino_fallbacks_total{model="g", scope="request"}', values: 3x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 1m, exp_samples: []}
      - {expr: ALERTS, eval_time: 20m, exp_samples: []}

  - name: events between two scrapes raise an alert, which ends again
    interval: 1m
    input_series:
      - {series: 'openvino_refusals_total{model="m", reason="internal"}', values: 0x19 20x30}
      - {series: 'openvino_restarts_total{model="m"}', values: 0x19 1x30}
      - {series: 'openvino_reloads_total{model="m", outcome="failed"}', values: 0x19 1x30}
    promql_expr_test:
      - expr: sum by (alertname, model) (ALERTS{alertstate="firing"})
        eval_time: 21m
        exp_samples:
          - {labels: '{alertname="ModelFails", model="m"}', value: 1}
          - {labels: '{alertname="ModelRestarts", model="m"}', value: 1}
          - {labels: '{alertname="ModelRolloutFailed", model="m"}', value: 1}
      - {expr: ALERTS, eval_time: 40m, exp_samples: []}

  - name: so do events before a model's first scrape
    interval: 1m
    input_series:
      - {series: 'openvino_refusals_total{model="m", reason="internal"}', values: _x20 20x30}
      - {series: 'openvino_restarts_total{model="m"}', values: _x20 1x30}
      - {series: 'openvino_reloads_total{model="m", outcome="failed"}', values: _x20 1x30}
    promql_expr_test:
      - expr: sum by (alertname, model) (ALERTS{alertstate="firing"})
        eval_time: 21m
        exp_samples:
          - {labels: '{alertname="ModelFails", model="m"}', value: 1}
          - {labels: '{alertname="ModelRestarts", model="m"}', value: 1}
          - {labels: '{alertname="ModelRolloutFailed", model="m"}', value: 1}
      - {expr: ALERTS, eval_time: 40m, exp_samples: []}

  - name: lasting trouble raises its alerts only after a while
    interval: 1m
    input_series:
      - {series: 'openvino_refusals_total{model="m", reason="queue_full"}', values: 0+9x30}
      - {series: 'openvino_queue_seconds_bucket{model="m", le="1.0"}', values: 0+1x30}
      - {series: 'openvino_queue_seconds_bucket{model="m", le="2.5"}', values: 0+9x30}
      - {series: 'openvino_queue_seconds_bucket{model="m", le="+Inf"}', values: 0+9x30}
      - {series: 'openvino_model_provider{model="m", provider="CPUExecutionProvider"}', values: 1x30}
      - {series: 'openvino_fallbacks_total{model="m", scope="model"}', values: 1x30}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 3m, exp_samples: []}
      - expr: sum by (alertname, model) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="ModelOverloaded", model="m"}', value: 1}
          - {labels: '{alertname="ModelQueueSlow", model="m"}', value: 1}
          - {labels: '{alertname="ModelOffOpenVINO", model="m"}', value: 1}

  - name: a language model raises its alerts only if it is slow or short of cache
    interval: 1m
    input_series:
      - {series: 'openvino_time_to_first_token_seconds_bucket{model="m", le="30.0"}', values: 0+1x30}
      - {series: 'openvino_time_to_first_token_seconds_bucket{model="m", le="60.0"}', values: 0+9x30}
      - {series: 'openvino_time_to_first_token_seconds_bucket{model="m", le="+Inf"}', values: 0+9x30}
      - {series: 'openvino_time_between_tokens_seconds_bucket{model="m", le="1.0"}', values: 0+1x30}
      - {series: 'openvino_time_between_tokens_seconds_bucket{model="m", le="2.5"}', values: 0+9x30}
      - {series: 'openvino_time_between_tokens_seconds_bucket{model="m", le="+Inf"}', values: 0+9x30}
      - {series: 'openvino_preemptions_total{model="m"}', values: 0+1x30}
      - {series: 'openvino_time_to_first_token_seconds_bucket{model="well", le="30.0"}', values: 0+9x30}
      - {series: 'openvino_time_to_first_token_seconds_bucket{model="well", le="+Inf"}', values: 0+9x30}
      - {series: 'openvino_preemptions_total{model="well"}', values: 3x30}
    promql_expr_test:
      - expr: sum by (alertname, model) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="FirstTokenSlow", model="m"}', value: 1}
          - {labels: '{alertname="TokensSlow", model="m"}', value: 1}
          - {labels: '{alertname="KVCacheFull", model="m"}', value: 1}
