"""Translates schemas, GBNF and regular expressions into Lark grammars."""
