"""The formats of input files. Each is a subclass of `base.InputFormat` in its own module, which `registry` finds."""
