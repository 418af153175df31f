# Pods share the verified models on this claim, so only the first one verifies.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: verified-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: digits-cached
spec:
  predictor:
    # This lets the image's user write to the volume.
    securityContext:
      fsGroup: 1000
      fsGroupChangePolicy: OnRootMismatch
    volumes:
      - name: verified
        persistentVolumeClaim: {claimName: verified-models}
    model:
      modelFormat:
        name: onnx
      runtime: mlserver-onnx-openvino
      protocolVersion: v2
      storageUri: pvc://models/digits
      env:
        - name: MLSERVER_OPENVINO_CACHE_DIR
          value: /var/cache/verified
      volumeMounts:
        - name: verified
          mountPath: /var/cache/verified
