"""A GPU made of CPU parts, so that the CUDA branches run on any machine."""
