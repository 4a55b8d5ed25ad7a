"""The cluster's state table in DynamoDB: its records, and the lease that lets one caller at a time act."""
