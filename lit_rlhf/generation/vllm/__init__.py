"""The client of `vllm serve`. vLLM itself is never imported."""
