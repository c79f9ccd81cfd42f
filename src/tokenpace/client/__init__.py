"""The HTTP client of `load` and of the llama.cpp engine: sends requests on time, and turns streams into traces."""
