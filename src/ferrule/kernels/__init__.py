"""`Kernel`, the one registry, the steps of a call, and the base class of adapters."""

from ferrule.core import native as _native

# Adds the ferrule.error.* functions, which generated code calls, to the TVM FFI registry.
_native.load_library(_native.package_library("libferrule_sources.so"))
