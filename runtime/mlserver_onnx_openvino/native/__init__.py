"""Our operators for ONNX Runtime: their library, and the formats that they read.

Their source is in the folder `native` of the checkout.
"""
