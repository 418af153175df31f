# A Prometheus rule file. A counter that is above 0 at its first scrape shows no increase,
# so the rules for single events also look for series that are new.
groups:
  - name: mlserver-onnx-openvino
    rules:
      - alert: ModelOverloaded
        expr: sum by (model) (rate(openvino_refusals_total{reason=~"queue_full|timeout"}[5m])) > 0
        for: 5m
        annotations:
          summary: "{{ $labels.model }} turns requests away. Add pods or CPUs."
      - alert: ModelQueueSlow
        expr: histogram_quantile(0.99, sum by (model, le) (rate(openvino_queue_seconds_bucket[5m]))) > 1
        for: 10m
        annotations:
          summary: "Requests to {{ $labels.model }} wait for over a second."
      - alert: ModelFails
        expr: |
          sum by (model) (
            increase(openvino_refusals_total{reason="internal"}[5m]) > 0
            or (openvino_refusals_total{reason="internal"} > 0 unless openvino_refusals_total offset 5m)
          )
        annotations:
          summary: "{{ $labels.model }} answers 500. The log has the traceback."
      - alert: ModelRestarts
        expr: |
          sum by (model) (
            increase(openvino_restarts_total[15m]) > 0
            or (openvino_restarts_total > 0 unless openvino_restarts_total offset 15m)
          )
        annotations:
          summary: "The process of {{ $labels.model }} crashed or was ended. The log says why."
      - alert: ModelOffOpenVINO
        # A model that is on the CPU provider by choice, or for speed, has no fallback.
        expr: |
          max by (model, version) (
            openvino_model_provider{provider="CPUExecutionProvider"} == 1
            and ignoring (provider, scope) openvino_fallbacks_total{scope="model"} > 0
          )
        for: 5m
        annotations:
          summary: "{{ $labels.model }} has fallen back to the CPU provider. Its metadata says why."
      - alert: ModelRolloutFailed
        expr: |
          sum by (model) (
            increase(openvino_reloads_total{outcome="failed"}[15m]) > 0
            or (openvino_reloads_total{outcome="failed"} > 0 unless openvino_reloads_total offset 15m)
          )
        annotations:
          summary: "A version of {{ $labels.model }} did not load. The repository index says why."
      - alert: FirstTokenSlow
        expr: histogram_quantile(0.9, sum by (model, le) (rate(openvino_time_to_first_token_seconds_bucket[5m]))) > 30
        for: 10m
        annotations:
          summary: "Callers of {{ $labels.model }} wait over 30 s for a first token. Add pods or CPUs, or limit the prompts."
      - alert: TokensSlow
        expr: histogram_quantile(0.9, sum by (model, le) (rate(openvino_time_between_tokens_seconds_bucket[5m]))) > 1
        for: 10m
        annotations:
          summary: "{{ $labels.model }} takes over a second for a token. Add pods or CPUs, or use smaller weights."
      - alert: KVCacheFull
        expr: sum by (model) (rate(openvino_preemptions_total[5m])) > 0
        for: 10m
        annotations:
          summary: "{{ $labels.model }} keeps pausing answers for lack of cache. Add memory, or raise max_cache_bytes."
