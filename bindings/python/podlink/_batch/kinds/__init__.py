"""The types that the registry knows from the start. No library is imported for them."""
