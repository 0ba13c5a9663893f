"""Real sidecar processes, real `vllm serve`, and weightless engines, for tests to share."""
