# A language model from the hub, in 8 bits. The claim keeps its download, its conversion
# and its verified copy, so only the first start is slow.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: language-models
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: chat
spec:
  predictor:
    # This lets the image's user write to the volume.
    securityContext:
      fsGroup: 1000
      fsGroupChangePolicy: OnRootMismatch
    # A long answer needs more than the usual 30 s to finish when its pod is replaced.
    terminationGracePeriodSeconds: 120
    volumes:
      - name: language-models
        persistentVolumeClaim: {claimName: language-models}
    model:
      modelFormat:
        name: onnx
      runtime: mlserver-onnx-openvino
      protocolVersion: v2
      command:
        - mlserver-onnx-openvino
        - serve
        - HuggingFaceTB/SmolLM2-1.7B-Instruct
        - --weights=int8
        - --host=0.0.0.0
      env:
        # With both on one volume, a load shares its copy of the weights with the cache.
        - name: HOME
          value: /var/cache/models
        - name: TMPDIR
          value: /var/cache/models
        - name: MLSERVER_OPENVINO_DRAIN_SECONDS
          value: "118"
      volumeMounts:
        - name: language-models
          mountPath: /var/cache/models
      # The model takes about 2 GB, and its KV caches up to a quarter of the limit.
      resources:
        requests: {cpu: "4", memory: 6Gi}
        limits: {cpu: "4", memory: 6Gi}
      # The port opens only after the download and the conversion.
      startupProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 5
        timeoutSeconds: 2
        failureThreshold: 360
