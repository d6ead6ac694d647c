"""Where implementations come from: one package for each kind of source.

A source's object has `specialize(signature, types, device)`, which a kernel calls on its first use
of a device and a set of types. It returns a native function or a Python callable.
"""
