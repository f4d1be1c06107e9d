"""llama.cpp: writing a GGUF file, and running it with llama.cpp's own programs."""
