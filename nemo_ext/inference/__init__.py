"""Text generation: the vLLM and transformers engines, their replicas, and the router that sends them requests."""
