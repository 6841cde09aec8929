"""The work of `export`: a run as one merged model, a GGUF file or its adapter."""
