"""DeepSeek V4's attention, over a sliding window and compressed KV entries (CSA and HCA)."""
