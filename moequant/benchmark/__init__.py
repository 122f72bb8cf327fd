"""`bench`: latency, throughput and memory."""
