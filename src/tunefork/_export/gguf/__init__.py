"""GGUF, for llama.cpp and Ollama. The `gguf` library is an extra, and is imported only with these modules."""
