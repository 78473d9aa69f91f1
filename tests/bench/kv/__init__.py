"""The contenders of the KV suites."""
