"""One module for each operation: its signature, front end and sharding rule.

Its CPU kernel is the file of the same name in native/cpu/ops, and its GPU kernel the module of the
same name in `quant.triton`.
"""
