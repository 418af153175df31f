# Apply over rest.yaml to send a tenth of the traffic to a new model. Needs Knative.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: digits
  annotations:
    serving.kserve.io/deploymentMode: Knative
spec:
  predictor:
    canaryTrafficPercent: 10
    model:
      modelFormat:
        name: onnx
      runtime: mlserver-onnx-openvino
      protocolVersion: v2
      storageUri: s3://your-bucket/digits-next
