"""vLLM and transformers behind one interface; replicas, and the routing of requests to them."""
