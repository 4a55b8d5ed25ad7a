"""The checks of an AWS account before a deploy."""
