"""Small helpers that know nothing of AWS: time, JSON, names and errors."""
