"""An HTTP server with OpenAI's interface, on one LLM."""
