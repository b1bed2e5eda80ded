"""What a config would need on a cluster, worked out with no GPU and no weights."""
