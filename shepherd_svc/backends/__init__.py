"""Provider connections, local engines, routing and failover."""
