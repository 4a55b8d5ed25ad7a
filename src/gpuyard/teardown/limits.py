"""The teardown Lambda's timeout and memory. They are separate from its code, so that synthesis needs no boto3."""

TIMEOUT_SECONDS = 45
MEMORY_MIB = 1024
