"""The code that runs on a node. It needs only Python 3.10, the standard library and boto3."""
