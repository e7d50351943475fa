"""Compiles regexes, GBNF, Lark and JSON Schemas to the Lark dialect that llguidance runs.

docs/constraints.md says why llguidance's own converters are not used.
"""
