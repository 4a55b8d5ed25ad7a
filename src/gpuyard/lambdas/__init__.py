"""The handlers of gpuyard's three Lambda functions. They need only the standard library and boto3."""
