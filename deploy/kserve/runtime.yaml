apiVersion: serving.kserve.io/v1alpha1
kind: ClusterServingRuntime
metadata:
  name: mlserver-onnx-openvino
  # It has no `serving.kserve.io/server-type`. With `mlserver` there, KServe would switch
  # off the loading of models for a service that uses `storageUris`.
spec:
  annotations:
    # For Prometheus itself.
    prometheus.io/scrape: "true"
    prometheus.io/port: "8082"
    prometheus.io/path: /metrics
    # For the aggregation of metrics under Knative.
    prometheus.kserve.io/port: "8082"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - name: onnx
      version: "1"
      # Other runtimes already claim onnx, so an InferenceService names this one.
      autoSelect: false
  protocolVersions:
    - v2
    - grpc-v2
  volumes:
    - name: scratch
      emptyDir: {}
  containers:
    - name: kserve-container
      # Replace with the image that you built from deploy/Dockerfile and pushed.
      image: mlserver-onnx-openvino:0.3.0
      command: [mlserver, start, /opt/empty]
      env:
        - name: MLSERVER_MODEL_REPOSITORY_IMPLEMENTATION
          value: mlserver_onnx_openvino.VersionedRepository
        - name: MLSERVER_MODEL_IMPLEMENTATION
          value: mlserver_onnx_openvino.OpenVINOModel
        - name: MLSERVER_MODEL_NAME
          value: "{{.Name}}"
        - name: MLSERVER_MODEL_URI
          value: /mnt/models
        # A pod gets requests for a moment after SIGTERM, and is killed 30 s after it.
        - name: MLSERVER_OPENVINO_DRAIN_DELAY_SECONDS
          value: "5"
        - name: MLSERVER_OPENVINO_DRAIN_SECONDS
          value: "28"
        - name: MLSERVER_HTTP_PORT
          value: "8080"
        - name: MLSERVER_GRPC_PORT
          value: "9000"
        - name: MLSERVER_METRICS_PORT
          value: "8082"
        - name: MLSERVER_PARALLEL_WORKERS
          value: "0"
        - name: MLSERVER_DEBUG
          value: "false"
      resources:
        requests: {cpu: "2", memory: 2Gi}
        limits: {cpu: "2", memory: 2Gi}
      volumeMounts:
        - name: scratch
          mountPath: /tmp
      # The port opens long before a model is ready, so a TCP probe would not do.
      startupProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: 300
      # With `isolation: none`, a compile pauses the server for seconds.
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 10
        timeoutSeconds: 10
        failureThreshold: 3
      livenessProbe:
        httpGet: {path: /v2/health/live, port: 8080}
        periodSeconds: 20
        timeoutSeconds: 15
        failureThreshold: 6
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
        readOnlyRootFilesystem: true
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
