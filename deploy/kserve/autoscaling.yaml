# Adds a pod for every 8 requests in flight. Needs KEDA and Prometheus.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: digits-scaled
  annotations:
    serving.kserve.io/deploymentMode: Standard
    serving.kserve.io/autoscalerClass: keda
    # With "true", KServe would have Prometheus scrape a port that only Knative opens.
    serving.kserve.io/enable-prometheus-scraping: "false"
spec:
  predictor:
    minReplicas: 1
    maxReplicas: 10
    autoScaling:
      metrics:
        - type: External
          external:
            metric:
              backend: prometheus
              serverAddress: http://prometheus.monitoring.svc:9090
              query: sum(avg_over_time(openvino_requests_in_flight{model="digits-scaled"}[1m]))
            target:
              type: Value
              value: "8"
    model:
      modelFormat:
        name: onnx
      runtime: mlserver-onnx-openvino
      protocolVersion: v2
      storageUri: s3://your-bucket/digits
