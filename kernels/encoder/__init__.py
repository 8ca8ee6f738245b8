"""The kernels of encoders, such as BERT and vision towers."""
