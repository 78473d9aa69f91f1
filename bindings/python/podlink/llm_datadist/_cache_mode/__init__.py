"""Cache-manager mode, on podlink's own KV transfer."""
