"""The pool's workers, and the buffers through which they talk."""
