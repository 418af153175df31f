# gRPC. The port's name makes KServe route HTTP/2 to it.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: digits-grpc
  annotations:
    serving.kserve.io/deploymentMode: Standard
spec:
  predictor:
    model:
      modelFormat:
        name: onnx
      runtime: mlserver-onnx-openvino
      protocolVersion: v2
      storageUri: s3://your-bucket/digits
      ports:
        - name: h2c
          containerPort: 9000
          protocol: TCP
