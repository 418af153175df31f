# The claim holds digits/1/model.onnx. Copy in digits/2/, and each pod rolls it out.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: digits-versions
spec:
  predictor:
    model:
      modelFormat:
        name: onnx
      runtime: mlserver-onnx-openvino
      protocolVersion: v2
      storageUri: pvc://models/digits
      env:
        - name: MLSERVER_MODEL_EXTRA
          value: '{"versions": {"latest": 2}}'
