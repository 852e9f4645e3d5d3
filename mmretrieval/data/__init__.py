"""Pictures and sources in, shards out."""
